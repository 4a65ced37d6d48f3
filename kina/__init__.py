"""Kina: a small, pure, statically typed tensor language.

Importing it and loading a library need neither xDSL nor LLVM.
"""

import importlib
from typing import TYPE_CHECKING

from kina.errors import ArgumentError, CompileError, KinaError, LoadError, RunError

if TYPE_CHECKING:
    from kina.compiler.cached import compile, compile_source
    from kina.compiler.jit import jit
    from kina.runtime.cuda.arrays import DeviceArray, to_device, to_host
    from kina.runtime.cuda.driver import gpu_count
    from kina.runtime.function import Function
    from kina.runtime.library import Library, load, profile
    from kina.runtime.saving import load_tree, save_tree
    from kina.runtime.saving_weights import save_weights
    from kina.runtime.weights import load_weights
    from kina.signature import TensorType

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceArray",
    "Function",
    "KinaError",
    "Library",
    "LoadError",
    "RunError",
    "TensorType",
    "compile",
    "compile_source",
    "gpu_count",
    "jit",
    "load",
    "load_tree",
    "load_weights",
    "profile",
    "save_tree",
    "save_weights",
    "to_device",
    "to_host",
]

# Each is imported on first use, so that a command can handle Ctrl-C before NumPy loads.
_MODULES = {
    "compiler.cached": ("compile", "compile_source"),
    "compiler.jit": ("jit",),
    "notebook": ("load_ipython_extension",),
    "runtime.cuda.arrays": ("DeviceArray", "to_device", "to_host"),
    "runtime.cuda.driver": ("gpu_count",),
    "runtime.function": ("Function",),
    "runtime.library": ("Library", "load", "profile"),
    "runtime.saving": ("load_tree", "save_tree"),
    "runtime.saving_weights": ("save_weights",),
    "runtime.weights": ("load_weights",),
    "signature": ("TensorType",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"kina.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'kina' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
