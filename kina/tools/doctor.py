"""`kinac --doctor`: says what a build would use, and proves that it works."""

import sys
from importlib.metadata import PackageNotFoundError, version

import numpy as np

import kina
from kina.backend import cache
from kina.backend.toolchain import check_c_compiler, find_c_compiler, find_toolchain
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.errors import KinaError
from kina.runtime.library import Library
from kina.runtime.native import NativeLibrary
from kina.targets.cpu import processors

_TRIAL = "let x = tensor<F32, [8, 8]> in matmul(x, x) + 1"


def examine(cpu: str) -> None:
    """Prints each finding as it is made, so that an error follows the last thing that was right."""
    _say("Kina", f"{kina.__version__}, on Python {sys.version.split()[0]}")
    for package in "xdsl", "numpy", "ml_dtypes", "safetensors":
        try:
            _say(package, version(package))
        except PackageNotFoundError:
            _say(package, "not installed (optional)")
    _say("cache", cache.usable_folder() or "no folder can be written, so builds are not kept")
    toolchain = find_toolchain()
    for name, path in toolchain.tools.items():
        _say(name, path)
    _say("LLVM", toolchain.check_version())
    architecture = processors.architecture_of(cpu)
    compiler = " ".join(find_c_compiler(architecture))
    _say("C compiler", f"{compiler}, {check_c_compiler(architecture)}")
    target = processors.find_processor(cpu, toolchain)
    _say("target", f"{processors.instruction_set(target)}, tuned for {target.cpu}")
    with compiling(Request(_TRIAL, {}, cpu=cpu)) as compilation:
        binary = compilation.build("shared", "trial").binary
    if cpu != "native":
        _say("trial", "built")
        return
    library = Library(NativeLibrary(binary, "the trial", cache.usable_folder()), "the trial")
    if not np.all(library.main(np.ones((8, 8), np.float32)) == 9):
        raise KinaError("the trial program built, but gave a wrong result")
    _say("trial", "built and ran")


def _say(subject: str, finding: object) -> None:
    print(f"{subject:15} {finding}", flush=True)
