"""Making code that the driver can load, and what is said when that fails."""

import re

import numpy as np
import pytest
from kit import same

import kina
from gpu.assembler import compile_tiles, tile_kernels
from gpu.driver import stand_in
from gpu.emulator import Program
from gpu.small_library import SOURCE, in_a_new_process

X = np.ones((2, 3), np.float32)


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


def test_code_for_one_gpu_is_refused_by_a_later_one():
    library = Program(SOURCE, exports=("pair",), gpu_arch="sm_90a").library
    with stand_in().having("architecture", 100), pytest.raises(kina.RunError, match="sm_90a"):
        library.pair(kina.to_device(X))
    same(kina.to_host(library.pair(kina.to_device(X))), (X + 1, X + 2))


def test_native_falls_back_to_ptx_for_a_driver_older_than_tritons_ptxas(tmp_path):
    """A kernel says which `ptxas` it had, by the newest version of PTX that that one knows."""
    code, *_ = Program(SOURCE, exports=("pair",), gpu_arch="sm_90a").tiles.values()
    release = {"8": 12, "9": 13}[re.search(r"\.version (\d+)", code.ptx)[1]]
    script = """
        from kina.targets.cuda import description
        for os.environ["STAND_IN_VERSION"] in os.environ["VERSIONS"].split():
            description._native_architecture.cache_clear()
            print(description.find_gpu("native").architecture)"""
    versions = f"{1000 * release} {1000 * (release - 1) + 90}"
    assert in_a_new_process(tmp_path, script, VERSIONS=versions) == ["sm_90a", "sm_90"]


@pytest.mark.parametrize(
    "gpu_arch, error, words",
    [
        ("sm_90a", 200, "INVALID_IMAGE.: update the driver, or build with --gpu-arch sm_90\\b"),
        ("sm_80", 222, "PTX_VERSION.: update the driver, or build with KINA_GPU_TILES=0"),
    ],
)
def test_a_refusal_to_load_says_what_to_do(gpu_arch, error, words):
    pair = Program(SOURCE, exports=("pair",), gpu_arch=gpu_arch).library.pair
    refusal = pytest.raises(kina.RunError, match=words)
    with stand_in().having("error_of_loads", error), refusal as caught:
        pair(kina.to_device(X))
    assert caught.value.code == 4
    same(kina.to_host(pair(kina.to_device(X))), (X + 1, X + 2))


def test_a_worker_of_triton_that_dies_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("""if True:
        import os, signal
        def __getattr__(name):
            if name == "backends":
                os.kill(os.getpid(), signal.SIGKILL)
            raise AttributeError(name)""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KINA_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(kina.CompileError, match=r"compile a kernel:\none of its .* was killed"):
        compile_tiles(tile_kernels(SOURCE, "sm_80", ("pair", "axpy")), "sm_80", tmp_path)
