"""The GPU that a library is built for."""

import importlib.metadata
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from subprocess import DEVNULL

from kina.backend.cache import key_of, remembered
from kina.errors import CompileError

ARCHITECTURES = {
    "sm_75": 63,
    "sm_80": 70,
    "sm_86": 71,
    "sm_89": 78,
    "sm_90": 78,
    "sm_90a": 78,
    "sm_100": 86,
    "sm_100a": 86,
    "sm_120": 87,
    "sm_120a": 87,
}
"""Each, with its oldest version of PTX. Later GPUs run the code too, unless the name ends in a."""

NATIVE = "native"
DEFAULT_ARCHITECTURE = "sm_80"
TILES_VARIABLE = "KINA_GPU_TILES"
TRITON_RELEASES = ((3, 6), (3, 9))
"""The oldest and the newest whose text Kina is known to write."""

_OLDEST_FOR_TILES = 80
_ASK_THE_DRIVER = """
from kina.runtime.cuda.driver import compute_capability, cuda_release
print(compute_capability(), cuda_release())"""
_ASK_FOR_PTXAS = """
from triton.backends.nvidia.compiler import get_ptxas
print(get_ptxas({capability}).version.partition(".")[0])"""


@dataclass(frozen=True)
class Gpu:
    architecture: str = DEFAULT_ARCHITECTURE
    has_tiles: bool = True
    """Whether the tile generator may be used."""

    @property
    def capability(self) -> int:
        return int(self.architecture.removeprefix("sm_").removesuffix("a"))

    @property
    def is_specific(self) -> bool:
        return self.architecture.endswith("a")

    @property
    def tile_capability(self) -> int:
        """From sm_90 on, Triton's code suits only one GPU, so portable code is that of sm_80."""
        return self.capability if self.is_specific else _OLDEST_FOR_TILES

    @property
    def is_large(self) -> bool:
        """Whether it is sure to have 227 KB of shared memory for a block, and to gain by TMA."""
        return self.architecture in ("sm_90a", "sm_100a")

    @property
    def shared_bytes(self) -> int:
        """The most that a block may take, on every GPU that runs the code."""
        return (227 if self.is_large else 99) << 10

    @property
    def multiprocessors(self) -> int:
        """Of the usual GPU of this kind. Only speed depends on it being right."""
        return {80: 108, 100: 148, 120: 170}.get(self.capability, 132)


@cache
def triton_release() -> tuple[int, int] | None:
    """That of the installed Triton, if Kina supports it."""
    try:
        major, minor, *_ = importlib.metadata.version("triton").split(".")
    except importlib.metadata.PackageNotFoundError:
        return None
    oldest, newest = TRITON_RELEASES
    return release if oldest <= (release := (int(major), int(minor))) <= newest else None


def wants_tiles(architecture: str) -> bool:
    is_off = os.environ.get(TILES_VARIABLE) == "0"
    return not is_off and Gpu(architecture).capability >= _OLDEST_FOR_TILES


def _has_tiles(architecture: str) -> bool:
    return wants_tiles(architecture) and triton_release() is not None


def find_gpu(architecture: str | None) -> Gpu:
    """`architecture` is a value of `--gpu-arch`. None is `native` where there is a GPU."""
    if architecture in (None, NATIVE):
        choice_of_gpu = map(os.environ.get, ("KINA_GPU", "CUDA_VISIBLE_DEVICES"))
        found = _native_architecture(_has_tiles(DEFAULT_ARCHITECTURE), *choice_of_gpu)
        if not found and architecture == NATIVE:
            raise CompileError(
                "error: `--gpu-arch native` found no GPU of sm_75 or later on this machine\n"
                "help: name the GPU that will run the library, as in `--gpu-arch sm_90a`"
            )
        architecture = found or DEFAULT_ARCHITECTURE
    assert architecture is not None
    return Gpu(architecture, _has_tiles(architecture))


def child_environment() -> dict[str, str]:
    """That of a Python that imports what this one would, and that may run Triton.

    A user's settings for Triton are for other programs, and could change how kernels round.
    """
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    return kept | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _output_of(script: str) -> bytes:
    command = [sys.executable, "-P", "-c", script]
    return subprocess.check_output(command, env=child_environment(), stdin=DEVNULL, stderr=DEVNULL)


def _cuda_release_of_cubins(capability: int) -> int:
    """A driver loads no cubin from a `ptxas` of a later major version than its own."""
    script = _ASK_FOR_PTXAS.format(capability=capability)
    key = key_of(script, importlib.metadata.version("triton"))
    try:
        return int(remembered(key, lambda: _output_of(script)))
    except subprocess.CalledProcessError:
        raise CompileError(
            "error: Triton is installed, but it or its `ptxas` does not start\n"
            f"help: install it again; with {TILES_VARIABLE}=0 a build does without it"
        ) from None


@cache
def _native_architecture(has_tiles: bool, *_choice_of_gpu: str | None) -> str | None:
    """Another process asks, since one that has opened the driver cannot fork and use the GPU."""
    try:
        capability, cuda_release = map(int, _output_of(_ASK_THE_DRIVER).split()[-2:])
    except subprocess.CalledProcessError:
        return None
    if (specific := f"sm_{capability}a") in ARCHITECTURES and (
        not has_tiles or _cuda_release_of_cubins(capability) <= cuda_release
    ):
        return specific
    portable = [name for name in ARCHITECTURES if not Gpu(name).is_specific]
    return next((name for name in reversed(portable) if Gpu(name).capability <= capability), None)
