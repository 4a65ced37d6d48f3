"""The host's side: the driver's calls and their failures."""

import gc
import itertools
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from kit import command, f32, i32, normal, same

import kina
from gpu import recording
from gpu.assembler import HEADER, assemble
from gpu.driver import CC, stand_in
from gpu.emulator import emulating
from gpu.small_library import in_a_new_process, program
from kina.backend.native import C_FILES, INCLUDES


@pytest.fixture
def m():
    return program().library


@pytest.fixture
def x(m):
    return normal(2, 3, dtype="f")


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
    elsewhere.add("cuDriverGetVersion")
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
        parts = ".gpu.", "cuda.simt", "cuda.tile", "cuda.pipeline"
        print([n for n in sys.modules if n.endswith("s.gpu") or any(p in n for p in parts)])"""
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
