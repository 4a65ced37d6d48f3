"""The tile generator's own paths, against the host; and what Triton makes of its kernels."""

import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from kit import command, i32, same
from ml_dtypes import bfloat16
from sampling import all_or_sample, long_case

import kina
from gpu.assembler import compile_tiles, covering, spilled_bytes, tile_kernels
from gpu.driver import stand_in
from gpu.emulator import Program, checked_call
from gpu.ptx.kernel import Kernel
from gpu.recording import comparable, leaves
from gpu.test_kernels import whole_numbers
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.targets.cuda.tile import product_tiles
from kina.targets.cuda.tile.compile import text_of

SOURCE = Path(__file__).with_name("tiles.kina")
NAMES = re.findall(r"^let (\w+)", SOURCE.read_text(), re.MULTILINE)
TOLERANCES = {
    "long_rows": 1e-2,
    "norm_of_many_rows": 1e-5,
    "gelu_layer": 1e-2,
    "stacked_layers": 5e-2,
    "one_token": 2e-2,
}
"""Relative to the largest value. The others are exact on small whole numbers, in any order."""
TILES = [
    *product_tiles._WITH_TMA,
    product_tiles._WIDE,
    product_tiles._SQUARE,
    *product_tiles._SMALL,
]

device, host = cache(lambda: Program(SOURCE)), cache(lambda: kina.compile(SOURCE))


def matches_the_host(program, name):
    given = whole_numbers(host()[name])
    for got, want in zip(
        *map(leaves, (program.call(name, *given), host()[name](*given))), strict=True
    ):
        assert got.dtype == want.dtype
        largest = np.abs(comparable(want)).max()
        np.testing.assert_allclose(
            comparable(got), comparable(want), 0, TOLERANCES.get(name, 0) * largest
        )


def report(name, source=SOURCE):
    with compiling(Request(source, {}, (name,), "device")) as compilation:
        return compilation.report()


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_matches_the_host(name):
    matches_the_host(device(), name)


def test_only_index_checks_are_left_to_the_simt_generator():
    entries = device().ptx.split(".visible .entry")[1:]
    assert entries and all(re.search(r"\.maxntid 1\b", entry) for entry in entries)


def use_tile(monkeypatch, tile):
    """Four multiprocessors, so that a block with TMA takes several tiles."""
    monkeypatch.setattr(product_tiles, "_candidates", lambda *_: [tile])
    monkeypatch.setattr("kina.targets.cuda.description.Gpu.multiprocessors", 4)


@pytest.mark.parametrize(
    "tile", all_or_sample(TILES, TILES[:1]), ids=lambda tile: "-".join(map(str, tile[:6]))
)
def test_every_tile_of_a_product(monkeypatch, tile):
    use_tile(monkeypatch, tile)
    program = Program(SOURCE, exports=("aligned", "aligned_split"), gpu_arch="sm_90a")
    for name in "aligned", "aligned_split":
        matches_the_host(program, name)
    descriptors = [op for k in program.tiles for op in k.walk() if "descriptor" in op.name]
    assert bool(descriptors) == tile.uses_tma


def test_tma_stores_no_row_that_ends_within_16_bytes(monkeypatch):
    monkeypatch.setattr(product_tiles, "_candidates", lambda *_: product_tiles._WITH_TMA[1:])
    source = """
    let f = fn(a: tensor<BF16, [24, 72]>, b: tensor<BF16, [20, 72]>, c: tensor<BF16, [24, 4]>) {
      concat((matmul(a, b.transpose()), c), 1)
    } in"""
    program = Program(source, gpu_arch="sm_90a")
    a, b, c = given = whole_numbers(program.library.f)
    same(
        program.call("f", *given), np.hstack([(a.astype("f") @ b.T.astype("f")).astype(c.dtype), c])
    )
    assert any(ops_named("tt.descriptor_load", kernel) for kernel in program.tiles)


def test_only_one_block_reads_the_row_of_a_table_that_has_no_other():
    source = """
    let f = fn(row: tensor<F32, [1, 32]>, i: tensor<I32, [64]>, x: tensor<F32, [64, 32]>) {
      row.scatter_add(i, x)
    } in"""
    x = np.ones((64, 32), np.float32)
    same(Program(source).call("f", x[:1], np.zeros(64, np.int32), x), 65 * x[:1])


def test_a_product_with_few_tiles_is_split_and_a_vector_is_not_padded():
    assert re.search(r"matmul 20x3000x18 in \d+", report("split_sum"))
    assert "matmul" not in report("matrix_vector")


def test_a_loop_and_its_gradient_copy_nothing_large_and_sum_columns_as_they_go():
    steps = [line for line in report("stacked_layers").splitlines() if line.split()[:1] == ["2"]]
    assert steps and not any(re.search(r"520x16 copy|x8 copy", step) for step in steps)
    assert any(
        re.search(r"130x4x16 reduce-addf .*divf|130x4x16 reduce-addf .*mulf", s) for s in steps
    )
    assert "f32" not in " ".join(step for step in steps if "matmul" in step)


def test_small_kernels_share_a_launch_and_never_race_for_a_parameter():
    assert "on the GPU: 1 launches" in report("many_small")
    a, b, c = whole_numbers(host().many_small)
    want = host().many_small(a, b, c)
    for out in (a, b), (b, a):
        got = checked_call(device().library.many_small, device().binary, (a, b, c), out + want[2:])
        same(got, want)


@pytest.mark.parametrize("name, launches", [("one_token", 2), ("two_products", 1)])
def test_a_vector_is_made_in_its_product_and_small_products_share_a_launch(name, launches):
    assert f"on the GPU: {launches} launches" in report(name)


def test_a_product_writes_its_slices_into_a_cache():
    steps = [line for line in report("into_a_cache").splitlines() if "@device" in line]
    assert "beside 2 more" in steps[1] and not any("copy" in step for step in steps)


def test_the_report_says_that_a_call_in_place_skips_a_copy():
    source = "let f = fn(x: tensor<F32, [64, 64]>, y: tensor<F32, [4]>) { (x, -y) } in"
    assert "copy (skipped when the parameter is also" in report("f", source)


def ops_named(name, kernel):
    return [op for op in kernel.walk() if op.name == name]


def test_the_gradient_of_a_long_row_is_its_only_store():
    (swept,) = (
        kernel
        for kernel in tile_kernels(SOURCE, "sm_80", ("long_rows",))
        if len(ops_named("scf.for", kernel)) == 3
    )
    loops = ops_named("scf.for", swept)
    assert [len(ops_named("tt.store", loop)) for loop in loops] == [0, 0, 1]
    assert [str(loop).count("ex2.approx") for loop in loops] == [0, 1, 1]


def test_the_hardwares_exp2_serves_within_what_the_language_allows():
    """Each long row has one term that counts, so its sum is one `exp`."""
    source = """
    let summed = fn(x: tensor<F32, [140, 8200]>) { sum(exp(x), 1) } in
    let rounded = fn(x: tensor<BF16, [140]>) { (exp(x), sigmoid(x)) } in"""
    program, x = Program(source), np.full((140, 8200), -np.inf, np.float32)
    edges = [np.nan, np.inf, -np.inf, 88.7, 88.8, -87.4, 1e30, -1e30, 0, -90]
    x[:, 4100] = own = np.concatenate([edges, np.linspace(-104, 88, 130)]).astype(np.float32)
    with np.errstate(over="ignore"):
        want = np.exp(own.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(program.call("summed", x), want, 2.0**-22, 2.0**-148)
    halves = own.astype(bfloat16)
    pairs = program.call("rounded", halves), kina.compile_source(source).rounded(halves)
    np.testing.assert_allclose(*(comparable(np.array(x)) for x in pairs), 2.0**-7, 2.0**-133)


@long_case
def test_a_loop_over_a_group_of_rows_loads_ahead(monkeypatch):
    monkeypatch.setattr("kina.targets.cuda.costs._LARGE", 0)
    source = """import nn in
    type Rows = tensor<F32, [576, 260]> in
    let f = fn(x: Rows, gain: tensor<F32, [260]>, seed: Rows) {
      let (_, dx, dg) = handle (fn(x, g) { nn.rms_norm(x, g) })(x, gain) with reverseMode(seed) in
      (dx, dg)
    } in"""
    program, on_host = Program(source), kina.compile_source(source).f
    given = whole_numbers(on_host)
    for got, want in zip(leaves(program.call("f", *given)), leaves(on_host(*given)), strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max())
    (staged,) = (k for k in program.tiles if "tt.num_stages" in text_of(k))
    assert not ops_named("gpu.barrier", staged)
    assert "cp.async" in program.tiles[staged].ptx


def test_large_temporaries_start_on_a_cache_line(monkeypatch):
    starts, launch = [], Kernel.launch

    def watched(self, operands, *sizes):
        starts.extend(start for start, size in operands if size >= 4096)
        launch(self, operands, *sizes)

    given = kina.to_device(whole_numbers(host().gelu_layer))
    monkeypatch.setattr(Kernel, "launch", watched)
    device().library.gelu_layer(*given)
    assert len(set(starts)) > 3 and not any(start % 128 for start in starts)


@pytest.mark.parametrize("name", ["moving_start", "long_scatter", "long_rows"])
def test_nothing_is_read_back_within_a_call(name):
    given = kina.to_device(whole_numbers(host()[name]))
    before = stand_in()["waits"]
    device().library[name](*given)
    assert stand_in()["waits"] - before == 1


@pytest.mark.parametrize("start", [-1, 12, 2**31 - 1])
def test_after_a_failed_check_nothing_is_written(start):
    """With 12, it is the third iteration that fails."""
    x, _ = whole_numbers(host().moving_start)
    with pytest.raises(kina.RunError) as on_host:
        host().moving_start(x, start)
    out = kina.to_device((x, i32(7)))
    for _ in range(3):  # the last is a graph
        with pytest.raises(kina.RunError) as on_device:
            device().library.moving_start(out[0], start, out=out)
        assert str(on_device.value) == str(on_host.value)
    if start != 12:
        same(kina.to_host(out[0]), x)
    matches_the_host(device(), "moving_start")


@pytest.mark.parametrize(
    "gpu_arch, instruction",
    [
        ("sm_80", "mma.sync"),
        ("sm_90a", "wgmma"),
        ("sm_100a", "tcgen05.mma"),
        ("sm_120a", "mma.sync"),
    ],
)
def test_products_use_tensor_cores_and_spill_nothing(monkeypatch, tmp_path, gpu_arch, instruction):
    has_tma = gpu_arch in ("sm_90a", "sm_100a")
    tile = product_tiles._WITH_TMA[0] if has_tma else product_tiles._SQUARE
    use_tile(monkeypatch, tile)
    (code,) = compile_tiles(tile_kernels(SOURCE, gpu_arch, ("aligned",)), gpu_arch, tmp_path)
    assert instruction in code.ptx and ("cp.async.bulk.tensor" in code.ptx) == has_tma
    assert not spilled_bytes(code, tmp_path)


@long_case
@pytest.mark.parametrize("gpu_arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_triton_compiles_each_kind_of_kernel(gpu_arch, tmp_path):
    for code in compile_tiles(covering(device().tiles), gpu_arch, tmp_path):
        assert code.cubin.startswith(b"\x7fELF") and f".target {gpu_arch}" in code.ptx


def test_triton_rounds_as_ieee_does_and_keeps_a_wide_shift_guarded():
    source = """
    let f = fn(x: tensor<F32, [1024]>, y: tensor<F32, [1024]>) { floor(sqrt(x) * y + x / y) } in
    let g = fn(x: tensor<I64, [1024]>, n: tensor<I64, [1024]>) { shift_left(x, n) } in"""
    floats, shift = (code.ptx for code in Program(source).tiles.values())
    assert all(word in floats for word in ("div.rn.f32", "sqrt.rn.f32", "mul.rn", "ld.global.v4"))
    assert not re.findall(r"\S*\.(?:ftz|approx|full)\S*|\sfma\.|\s(?:add|sub|mul)\.f\d+", floats)
    assert re.search(r"setp\.\w+\.u64", shift) and "shl.b64" in shift


def test_without_triton_a_build_says_what_to_install(tmp_path):
    script = f"""if True:
        from kina.targets.cuda import description
        from kina.tools.kinac import main
        description.triton_release = lambda: None
        for name in "long_scatter", "half_product":
            main([{str(SOURCE)!r}, "--placement=device", "--export", name, "-o", "f.so"])"""
    (line,) = command(sys.executable, "-c", script, cwd=tmp_path).stderr.splitlines()
    assert "tensor cores" in line and "kina[gpu]" in line
