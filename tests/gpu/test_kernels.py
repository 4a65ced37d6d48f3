"""Each kind of kernel against the host, and the stand-in's power to find a wrong one."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from kit import f32, i32, same

import kina
from gpu.assembler import assemble
from gpu.driver import stand_in
from gpu.emulator import Program, checked_call, same_bits
from kina.runtime.arrays import numpy_dtype

SOURCE = Path(__file__).with_name("kernels.kina")
NAMES = re.findall(r"^let (\w+)", SOURCE.read_text(), re.MULTILINE)
ROUNDED = {"softmax", "wide_softmax", "norm_derivatives", "recurrence", "sine", "power"}
"""The others are exact on small whole numbers, in whatever order they sum."""

host = cache(lambda: kina.compile(SOURCE))
both_generators = pytest.mark.parametrize("tiles", [False, True], ids=["simt", "tiles"])


_built = cache(lambda tiles: Program(SOURCE, tiles=tiles))


def device(tiles=False):
    return _built(tiles)


def whole_numbers(function):
    """Small ones for each parameter. Those that could be indices are not negative."""
    rng = np.random.default_rng(0)
    return [
        np.array(
            rng.integers(0 if type.dtype in ("I32", "I64") else -6, 7, type.shape),
            numpy_dtype(type.dtype),
        )
        for type in function.parameters.values()
    ]


def arguments(name):
    return whole_numbers(host()[name])


@both_generators
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_matches_the_host(name, tiles):
    got, want = device(tiles).call(name, *arguments(name)), host()[name](*arguments(name))
    same(got, want, *([2e-5, 1e-5 if "softmax" not in name else 0] if name in ROUNDED else []))


def test_a_wide_shift_keeps_its_guard():
    """PTX's shift reads only the low half of its count."""
    source = "let f = fn(x: tensor<I64, [9]>, n: tensor<I64, [9]>) { shift_left(x, n) } in"
    ptx = Program(source, tiles=False).ptx
    assert re.search(r"setp\.\w+\.u64", ptx) and "shl.b64" in ptx
    assert ptx.count("ld.global") == 2  # each `i64` is read whole


def test_kernels_may_count_in_64_bits(monkeypatch):
    monkeypatch.setattr("kina.targets.cuda.simt.threads._REACH_OF_32_BITS", 0)
    names = ("columns", "epilogue", "scatter", "look_up")
    program = Program(SOURCE, exports=names, tiles=False)
    for name in names:
        same(program.call(name, *arguments(name)), host()[name](*arguments(name)))


def test_a_long_list_of_parameters_asks_for_newer_ptx(monkeypatch):
    """A kernel that truly has over 512 is too slow to build here."""
    assert ".version 7.0" in device().ptx
    monkeypatch.setattr("kina.targets.cuda.simt.ptx._USUAL_PARAMETERS", 3)
    assert ".version 8.1" in Program(SOURCE, exports=("broadcasts",), tiles=False).ptx


def test_scatter_add_is_one_launch_with_the_bits_of_the_host():
    rng, (_, indices, _) = np.random.default_rng(1), arguments("scatter")
    table, rows = (rng.standard_normal((n, 45), np.float32) for n in (7, 300))
    before = stand_in()["launches"]
    same_bits(device().call("scatter", table, indices, rows), host().scatter(table, indices, rows))
    assert stand_in()["launches"] - before == 3  # the others check the indices


@pytest.mark.parametrize("index", [-1, 15, 2**31 - 1])
@both_generators
def test_an_index_out_of_range_is_the_error_of_the_host(index, tiles):
    table, indices, rows = arguments("scatter")
    indices[200] = index
    calls = {
        "scatter": (table, indices, rows),
        "look_up": (table, indices),
        "window": (table, i32(index)),
    }
    for name, given in calls.items():
        with pytest.raises(kina.RunError) as on_host:
            host()[name](*given)
        with pytest.raises(kina.RunError) as on_device:
            device(tiles).call(name, *given)
        assert (str(on_device.value), on_device.value.code) == (str(on_host.value), 2)


@both_generators
def test_results_may_overwrite_parameters(tiles):
    a, b = arguments("swap")
    for out in (a, b), (b, a):
        same(checked_call(device(tiles).library.swap, device(tiles).binary, (a, b), out), (b.T, a))
    (x,) = arguments("softmax")
    same_bits(
        checked_call(device(tiles).library.softmax, device(tiles).binary, [x], x),
        device(tiles).call("softmax", x),
    )


def any_floats(rng):
    return rng.integers(0, 2**32, (64, 64), np.uint32).view(np.float32)


def ulps(got, want):
    rounded = want.astype(np.float32)
    special = ~np.isfinite(rounded)
    np.testing.assert_array_equal(got[special], rounded[special])
    return (abs(got - want) / np.spacing(abs(rounded)))[~special].max()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@both_generators
def test_sines_powers_and_remainders_are_within_an_ulp(tiles):
    rng = np.random.default_rng(2)
    near_zeros = f32(rng.integers(1, 10**5, (64, 64)) * (np.pi / 2))
    near_zeros[0, 0] = 16367173 * 2.0**72  # the F32 that is closest to a multiple of pi/2
    for x in any_floats(rng), near_zeros:
        for got, exact in zip(device(tiles).call("sine", x), (np.sin, np.cos), strict=True):
            assert ulps(got, exact(x.astype(np.float64))) < 1
    near_one, normal = (
        f32(1 + rng.standard_normal((64, 64)) * 1e-3),
        f32(rng.standard_normal((64, 64))),
    )
    pairs = [
        (any_floats(rng), any_floats(rng)),
        (abs(any_floats(rng)), normal),
        (near_one, normal * 4e4),
        (normal, np.round(normal.T * 9)),
    ]
    for x, y in pairs:
        power, remainder = device(tiles).call("power", x, y)
        assert ulps(power, np.float_power(x, y)) < 1
        same(remainder, np.fmod(x, y))


def test_the_ptx_rounds_as_ieee_does_and_keeps_subnormals():
    assert "div.rn.f32" in device().ptx and "sqrt.rn.f32" in device().ptx
    assert not re.findall(r"\S*\.(?:ftz|approx|full)\S*|\s(?:add|sub|mul)\.f\d+", device().ptx)


@pytest.mark.parametrize("name", ["small_tiles", "softmax", "columns", "moments"])
def test_taking_a_barrier_out_is_caught(name):
    function, given = device().library[name], kina.to_device(arguments(name))
    with stand_in().having("barriers_met", 0):
        function(*given)
        count = stand_in()["barriers_met"]
    assert count >= 2
    for number in range(count):
        with stand_in().having("removed_barrier", number), pytest.raises(kina.RunError):
            function(*given)
        assert "a race" in stand_in().fault


def test_an_access_out_of_bounds_is_caught(monkeypatch):
    monkeypatch.setattr(
        "kina.targets.cuda.simt.rows.guarded", lambda e, _, body, otherwise=(): body(e)
    )
    with pytest.raises(AssertionError, match="out of bounds"):
        Program("let f = fn(x: tensor<F32, [300]>) { -x } in", tiles=False).call(
            "f", np.zeros(300, np.float32)
        )


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_assembles_with_no_spills(architecture, tmp_path):
    assert not any(assemble(device().ptx, architecture, tmp_path).values())
