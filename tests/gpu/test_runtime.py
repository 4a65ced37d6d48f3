"""The host's side: the driver's calls and failures, DLPack, and the messages."""

import copy
import ctypes
import gc
import itertools
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from kit import command, f32, i32, normal, same

import kina
from gpu import recording
from gpu.assembler import HEADER, assemble
from gpu.emulator import CC, Program, emulating, stand_in
from kina.backend.native import C_FILES, INCLUDES

SOURCE = """
type X = tensor<F32, [2, 3]> in
let axpy = fn(a: tensor<F32, []>, x: X, y: X) { a.broadcast([2, 3]) * x + y } in
let every_call = fn(x: tensor<F32, [2, 3], @host>, y: X, i: tensor<I32, []>) {
  ((x.to(@device).gather(i) * constant(F32, [1, 2, 3])).to(@host), y)
} in
let on_host = fn(x: tensor<F32, [3], @host>) { -x } in
let pair = fn(x: X) { (x + 1, x + 2) } in
let trees = fn(p: {a: X, b: (tensor<I32, []>, X)}, s: tensor<F32, []>) {
  let (n, y) = p.b in
  {u: p.a * s.broadcast([2, 3]), v: (y, n + 1)}
} in
let huge = fn(x: tensor<F32, []>) {
  let y = x.broadcast([100000, 100000]) + iota(F32, [100000, 100000], 0) in
  sum(matmul(y, y))
} in
"""
program = cache(lambda: Program(SOURCE, tiles=False))


@pytest.fixture
def m():
    return program().library


@pytest.fixture
def x(m):
    return normal(2, 3, dtype="f")


def test_trees_move_both_ways(m):
    tree = {
        "a": (normal(2, 3).T, np.float32(1), 2.5),
        "b": np.ones((0, 2), bool),
        "c": np.arange(3).astype(ml_dtypes.bfloat16),
        "d": np.arange(3, dtype=">i4"),
    }
    moved = kina.to_device(tree)
    assert repr(moved["a"][0]) == "<kina.DeviceArray tensor<F64, [3, 2], @device>>"
    assert (moved["c"].shape, moved["c"].dtype, moved["a"][2]) == ((3,), ml_dtypes.bfloat16, 2.5)
    assert kina.to_device(moved)["c"] is moved["c"]
    for back in kina.to_host(moved), kina.to_host(copy.deepcopy(moved)):
        same({**back, "a": back["a"][:2]}, {**tree, "a": tree["a"][:2], "d": i32([0, 1, 2])})
    for bad, words in (
        ({"w": np.ones(2, np.int16)}, "`tree.w`.*no such dtype"),
        (("x",), "`tree.0`.*str"),
    ):
        with pytest.raises(kina.ArgumentError, match=words):
            kina.to_device(bad)


def test_a_wrong_argument_names_the_fix(m, x):
    y = kina.to_device(x)
    out = kina.to_device(x)
    for call, words in [
        (
            lambda: m.axpy(2, x, y),
            r"axpy: `x` needs tensor<F32, \[2, 3\], @device>, .*`kina.to_device`",
        ),
        (lambda: m.axpy(2, y, y, out=x), "`out` needs .*`kina.to_device`"),
        (
            lambda: m.axpy(2, y, kina.to_device(x.T)),
            r"`y` .* but got tensor<F32, \[3, 2\], @device>",
        ),
        (lambda: m.axpy(2, y, kina.to_device(x.astype("d"))), "`y` .* but got tensor<F64"),
        (lambda: m.on_host(y), "`x` is on the GPU; move it with `kina.to_host`"),
        (lambda: np.asarray(y), "`kina.to_host`"),
        (lambda: m.pair(y, out=(out, out)), "overlap"),
    ]:
        with pytest.raises(kina.ArgumentError, match=words):
            call()


def test_trees_with_numbers_in_any_container(m, x):
    y, want = kina.to_device(x), {"u": 3 * x, "v": (x, i32(8))}
    for p in {"a": y, "b": (7, y)}, {"b": [kina.to_device(i32(7)), y], "a": y}:
        same(kina.to_host(m.trees(p, 3)), want)
    for p, words in [
        ({"a": y, "c": (7, y)}, "lacks 'b'"),
        ({"a": y, "b": (7, y, y)}, "tuple of 2"),
        ({"a": y, "b": (7.5, y)}, "`p.b.0` needs tensor<I32"),
        ({"a": y, "b": (i32(7), y)}, "`kina.to_device`"),
        ({"a": 1.0, "b": (7, y)}, "`p.a` needs"),
    ]:
        with pytest.raises(kina.ArgumentError, match=words):
            m.trees(p, 3)


def test_a_host_result_may_be_strided(m, x):
    wide, y = np.zeros(6, np.float32), kina.to_device(x)
    m.every_call(x, y, 1, out=(wide[::2], y))
    same(wide[::2], x[1] * f32([1, 2, 3]))


def fields_of(capsule):
    """A DLTensor's data, device, dtype, shape and strides, at the offsets that `dlpack.h` has."""
    name = re.search(r'"(\w+)"', repr(capsule))[1].encode()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    layout = "u8, 2i4, i4, 2u1, u2, u8, u8, u8"
    memory = (ctypes.c_char * 48).from_address(start + (32 if b"versioned" in name else 0))
    names = ["data", "device", "rank", "dtype", "lanes", "shape", "strides", "offset"]
    return np.frombuffer(memory, np.dtype(layout)).view(
        list(zip(names, layout.split(", "), strict=True))
    )


class Foreign:
    """Another library's CUDA tensor, which lies where `array` does but for `changes`."""

    def __init__(self, array, is_old=False, **changes):
        self.array, self.is_old, self.changes, self.streams = array, is_old, changes, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, **options):
        if self.is_old and options:
            raise TypeError("an unexpected keyword")
        self.streams.append(stream)
        capsule = self.array.__dlpack__(**options)
        for name, value in self.changes.items():
            fields_of(capsule)[name] = value
        return capsule


def test_a_tensor_that_cannot_say_that_it_is_writable_is_only_read(m, x):
    old = Foreign(kina.to_device(x), is_old=True)
    same(kina.to_host(m.axpy(2, old, old)), 2 * x + x)
    with pytest.raises(kina.ArgumentError, match=r"`out` cannot be written .* before 1\.0"):
        m.axpy(2, old, old, out=old)


def test_a_result_is_never_written_to_a_copy(m, x):
    class Copying(Foreign):
        def __dlpack__(self, **options):
            assert options["copy"] is False
            return super().__dlpack__(**options | {"copy": True})

    y = kina.to_device(x)
    with pytest.raises(kina.ArgumentError, match="gave a copy"):
        m.axpy(2, y, y, out=Copying(y))


def test_dlpack_copies_to_the_cpu_when_asked(m, x):
    y = kina.to_device(x)
    same(np.from_dlpack(y, device="cpu"), x)
    with pytest.raises(BufferError, match="on the GPU"):
        np.from_dlpack(y, device="cpu", copy=False)


def test_a_foreign_tensor_is_used_in_place_and_told_the_stream(m, x):
    theirs = Foreign(kina.to_device(x))
    assert m.axpy(2, theirs, theirs, out=theirs) is theirs
    assert theirs.streams == [1, 1, 1]  # the legacy default stream
    same(kina.to_host(theirs.array), 2 * x + x)


def test_a_foreign_tensor_may_start_at_an_offset_and_must_be_dense(m, x):
    shape, strides = (np.array(numbers, np.int64) for numbers in ([2, 3], [1, 2]))
    wider = kina.to_device(np.concatenate([x, -x]))
    same(kina.to_host(Foreign(wider, shape=shape.ctypes.data, offset=24)), -x)
    # It is aligned only to its elements, as a parameter and as a result.
    half = Foreign(wider, shape=shape.ctypes.data, offset=24)
    m.axpy(2, half, half, out=half)
    same(kina.to_host(wider), np.concatenate([x, -2 * x - x]))
    for changes, words in [
        ({"strides": strides.ctypes.data}, r"\.contiguous\(\)"),
        ({"device": (2, 1)}, "on GPU 1"),
        ({"dtype": (5, 64)}, "no dtype"),
    ]:
        with pytest.raises(kina.ArgumentError, match=words):
            m.pair(Foreign(kina.to_device(x), **changes))


@pytest.mark.parametrize(
    "dtype, code", [("f", 2), ("e", 2), ("l", 0), ("I", 1), ("?", 6), (ml_dtypes.bfloat16, 4)]
)
def test_a_capsule_describes_the_memory_and_keeps_it(m, dtype, code):
    array = kina.to_device(np.ones((5, 7), dtype))
    capsule, again = array.__dlpack__(max_version=(1, 0), stream=12345), array.__dlpack__()
    assert "dltensor_versioned" in repr(capsule) and array.__dlpack_device__() == (2, 0)
    (fields,) = fields_of(capsule).copy()
    assert (*fields["device"], fields["rank"], *fields["dtype"]) == (
        2,
        0,
        2,
        code,
        8 * array.dtype.itemsize,
    )
    assert (ctypes.c_int64 * 2).from_address(int(fields["shape"]))[:] == [5, 7]
    assert (
        fields["data"]
        == fields_of(again)["data"]
        != fields_of(array.__dlpack__(copy=True)).copy()["data"]
    )

    def address_of_a_new_one():
        new = kina.to_device(np.ones((5, 7), dtype)).__dlpack__()
        return fields_of(new)["data"][0]

    del array, again
    assert address_of_a_new_one() != fields["data"]
    del capsule
    assert address_of_a_new_one() == fields["data"]


def test_every_driver_call_is_checked_and_a_failure_does_no_lasting_harm(x):
    y, i, failed = *kina.to_device((x, i32(1))), set()
    out = (np.zeros(3, np.float32), kina.to_device(0 * x))
    for calls in itertools.count():
        library = program().load()
        gc.collect(0)
        try:
            with stand_in().having("calls_until_failure", calls):
                library.every_call(x, y, i, out=out)
                for _ in range(3):
                    library.axpy(2, y, y, out=out[1])
                assert stand_in()["calls_until_failure"] >= 0, "a failure went unnoticed"
            break
        except kina.RunError as error:
            failed.add(re.search(r"(cu\w+) gave CUDA_ERROR_UNKNOWN", str(error))[1])
        same(kina.to_host(library.every_call(x, y, i)), (x[1] * f32([1, 2, 3]), x))
        for _ in range(3):
            same(kina.to_host(library.axpy(3, y, y, out=out[1])), 3 * x + x)
        assert stand_in()["pushes"] == 0
    declared = set(re.findall(r"F\((cu\w+)", C_FILES["device_driver.h"].read_text()))
    for_giving_back = {name for name in declared if re.search("Free|Unload|Release|Destroy", name)}
    elsewhere = {"cuGetErrorName", "cuCtxSynchronize", "cuMemcpyDtoD_v2", "cuFuncSetAttribute"}
    assert declared - failed - for_giving_back == elsewhere


def test_a_repeated_call_is_one_graph_whatever_its_numbers(x):
    library, (y, out) = program().load(), kina.to_device((x, x))
    submissions = []
    for number in range(4):
        before = stand_in()["submissions"], stand_in()["waits"]
        library.axpy(number, y, y, out=out)
        submissions.append(stand_in()["submissions"] - before[0])
        assert stand_in()["waits"] - before[1] == 1
        same(kina.to_host(out), number * x + x)
    assert submissions == [2, 1, 1, 1]


def test_graphs_are_kept_for_a_bounded_number_of_addresses(x):
    gc.collect()
    library, before = program().load(), stand_in()["graphs"]
    arrays = [kina.to_device(x + n) for n in range(50)]
    for y in arrays:
        for _ in range(3):
            library.axpy(1, y, y, out=y)
    assert stand_in()["graphs"] - before == 32
    same(kina.to_host(tuple(arrays)), tuple(8 * (x + n) for n in range(50)))
    del library
    gc.collect()
    assert stand_in()["graphs"] == before


def in_a_new_process(tmp_path, script, **environment):
    (tmp_path / "lib.so").write_bytes(program().binary)
    start = "import ctypes, os, numpy as np, kina\nx = np.ones((2, 3), 'f')\nif True:"
    environment["LD_LIBRARY_PATH"] = str(stand_in().folder)
    done = command(sys.executable, "-c", start + script, cwd=tmp_path, env=environment)
    return done.stdout.splitlines()


def test_a_library_starts_again_after_the_gpu_is_reset(tmp_path):
    script = """
        m, old = kina.load("lib.so"), kina.to_device(x)
        for _ in range(3): m.axpy(2, old, old, out=old)
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0)
        for _ in range(3): print(kina.to_host(m.axpy(2, *kina.to_device((x, x)))).sum())
        for use in kina.to_host, m.pair:
            try: use(old)
            except kina.ArgumentError as error: print(error)"""
    *sums, first, second = in_a_new_process(tmp_path, script)
    assert sums == ["18.0"] * 3 and "GPU was reset" in first and "GPU was reset" in second


def test_a_process_picks_its_gpu_and_refuses_memory_of_another(tmp_path):
    script = """
        y = kina.to_device(x)
        total = kina.to_host(kina.load("lib.so").pair(y))[0].sum()
        print(kina.gpu_count(), y.__dlpack_device__(), total)
        for os.environ["KINA_GPU"] in "0", "2", "-1", "one":
            try: kina.load("lib.so").pair(y)
            except kina.RunError as error: print(error)"""
    first, other, *wrong = in_a_new_process(tmp_path, script, KINA_GPU="1")
    assert first == "2 (2, 1) 12.0" and "on GPU 1, and this process uses GPU 0" in other
    assert len(wrong) == 3 and all("must be a number below 2" in line for line in wrong)


def test_native_asks_another_process_for_the_gpu(tmp_path):
    script = """
        from kina.targets.cuda.description import find_gpu
        print(find_gpu("native").architecture, "libcuda" in open("/proc/self/maps").read())
        os.environ["KINA_GPU"] = "7"
        print(find_gpu(None).architecture)
        try: find_gpu("native")
        except kina.CompileError as error: print(error)"""
    found, default, error, _ = in_a_new_process(tmp_path, script)
    assert (found, default) == ("sm_90a False", "sm_80") and "found no GPU" in error


def test_code_for_one_gpu_is_refused_by_a_later_one(x):
    library = Program(SOURCE, exports=("pair",), gpu_arch="sm_90a").library
    with stand_in().having("architecture", 100), pytest.raises(kina.RunError, match="sm_90a"):
        library.pair(kina.to_device(x))
    same(kina.to_host(library.pair(kina.to_device(x))), (x + 1, x + 2))


def test_a_library_keeps_one_arena_and_gives_everything_back(x):
    y, i, out = kina.to_device((x, i32(1), x))
    gc.collect()

    def held():
        return [stand_in()[name] for name in ("allocations", "modules", "retains")]

    before, library = held(), program().load()
    assert held() == before  # loading alone does nothing
    for _ in range(3):
        library.every_call(x, y, i, out=(np.zeros(3, np.float32), out))
        library.axpy(kina.to_device(f32(2)), y, y, out=out)
    assert np.subtract(held(), before).tolist() in ([4, 1, 1], [5, 1, 1])  # the scalar may be new
    allocations = stand_in()["allocations"]
    del library
    gc.collect()
    assert held() == [allocations - 4, *before[1:]]


def test_running_out_of_memory(m, x):
    with pytest.raises(kina.RunError, match="huge: out of memory: cuMemAlloc") as caught:
        m.huge(1.0)
    assert caught.value.code == 3
    with pytest.raises(kina.RunError, match="out of memory"):
        kina.DeviceArray(kina.TensorType("F32", (2**40,)))
    same(program().call("axpy", 2, x, x), 2 * x + x)


def test_threads_share_a_library(m, x):
    with ThreadPoolExecutor(4) as threads:
        results = list(
            threads.map(lambda n: program().call("every_call", n * x, x, 0)[0], range(40))
        )
    same(np.stack(results), np.stack([n * x[0] * f32([1, 2, 3]) for n in range(40)]))


@pytest.mark.parametrize(
    "architecture, words", [(0, "CUDA_ERROR_NO_DEVICE"), (75, "is sm_75, .* sm_80")]
)
def test_no_suitable_gpu(x, architecture, words):
    y, library = kina.to_device(x), program().load()
    with stand_in().having("architecture", architecture):
        with pytest.raises(kina.RunError, match=f"pair: no device was found: .*{words}") as caught:
            library.pair(y)
        same(library.on_host(x[0]), -x[0])
    assert caught.value.code == 4


def test_with_no_driver_python_says_so(tmp_path):
    (tmp_path / "lib.so").write_bytes(program().binary)
    script = """if True:
        import numpy as np, kina, sys
        m, x = kina.load("lib.so"), np.ones(3, "f")
        print(m.on_host(x), "xdsl" in sys.modules)
        for call in lambda: kina.to_device(x), lambda: m.huge(1.0):
            try: call()
            except kina.RunError as error: print(error.code, error)"""
    lines = command(
        sys.executable, "-c", script, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}
    ).stdout.splitlines()
    assert lines[0] == "[-1. -1. -1.] False" and len(lines) == 3
    assert all(
        re.match("4 .*no device was found: .*needs an NVIDIA GPU", line) for line in lines[1:]
    )


def test_from_c(tmp_path):
    (tmp_path / "libtest.so").write_bytes(program().binary)
    (tmp_path / "libtest.h").write_text(program().header)
    caller, folders = Path(__file__).with_name("caller.c"), f"{tmp_path}:{stand_in().folder}"
    command(*CC, caller, "-I.", *INCLUDES, "-L.", "-ltest", stand_in().path, cwd=tmp_path)
    command(tmp_path / "a.out", env={"LD_LIBRARY_PATH": folders})


def test_compile_takes_a_placement_and_a_host_library_has_no_device_code():
    source = f"let f = fn(x: tensor<F32, [3]>) {{ -x }} in // {uuid.uuid4()}"  # never cached
    with emulating():
        device = kina.compile_source(source, placement="device", profile=True)
    same(recording.call(device.f, [f32([1, 2, 3])]), f32([-1, -2, -3]))
    assert "@device 3 negf" in kina.profile(device)
    with pytest.raises(kina.ArgumentError, match="placement"):
        kina.compile_source(source, placement="gpu")


def test_a_host_build_has_nothing_of_the_device(tmp_path):
    (tmp_path / "f.kina").write_text("let f = fn(x: tensor<F32, [3]>) { -x } in")
    script = """if True:
        import sys
        from kina.tools.kinac import main
        assert main(["f.kina", "-o", "f.so"]) == 0
        print([name for name in sys.modules if ".gpu." in name or name.endswith("s.gpu")])"""
    assert command(sys.executable, "-c", script, cwd=tmp_path).stdout == "[]\n"
    binary = (tmp_path / "f.so").read_bytes()
    assert not [
        word for word in (b"libcuda", b"dlopen", b"kina_device", b".entry") if word in binary
    ]


def test_math_needs_no_library_of_nvidias():
    source = "let f = fn(x: tensor<F64, [3]>) { pow(tan(x), erf(x)) % atan2(log(x), x) } in"
    assert (
        ".extern"
        not in command("kinac", "-", "--placement=device", "--emit=ptx", input=source).stdout
    )


def test_recorded_calls_replay_and_a_wrong_result_is_reported(x, tmp_path, monkeypatch):
    monkeypatch.setenv(recording.FOLDER_VARIABLE, str(tmp_path))
    program().call("pair", x)
    with pytest.raises(kina.RunError):
        program().call("every_call", x, x, 2)
    recording.keep(program().binary, "pair", [x], (x + 1, np.nextafter(x + 2, 9)))
    agreed, skipped, failures = recording.replay(tmp_path)
    assert (agreed, skipped, len(failures)) == (2, 0, 1)


def test_the_driver_interface_agrees_with_nvidias_header(tmp_path):
    """Each name is the one that `cuda.h` maps its plain name to, and has the same type."""
    names = re.findall(r"F\((cu\w+)", (C_FILES["device_driver.h"]).read_text())
    checks = f"""
        #include <cuda.h>
        #include "device_driver.h"
        #define TYPE(name, ...) _Static_assert( \\
          __builtin_types_compatible_p(__typeof__(name), unsigned(__VA_ARGS__)), #name);
        #define VALUE(name, value) _Static_assert(name == value, #name);
        DRIVER_FUNCTIONS(TYPE) DRIVER_CONSTANTS(VALUE)
        void *plain[] = {{{", ".join(name.removesuffix("_v2") for name in names)}}};"""
    (tmp_path / "check.c").write_text(checks)
    compile_it = (*CC, f"-I{HEADER.parent}", *INCLUDES, tmp_path / "check.c")
    command(*compile_it, "-fsyntax-only")
    expanded = command(*compile_it, "-E", "-P").stdout
    assert re.findall(r"cu\w+", expanded.rpartition("plain[]")[2]) == names


def test_kernels_with_wide_indices_assemble(tmp_path):
    assert not any(assemble(program().ptx, "sm_80", tmp_path).values())
