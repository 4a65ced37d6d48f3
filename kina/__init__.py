"""Kina: a small, pure, statically typed tensor language.

Importing it and loading a library need neither xDSL nor LLVM.
"""

from kina.compiler.cached import compile, compile_source
from kina.compiler.jit import jit
from kina.errors import ArgumentError, CompileError, KinaError, LoadError, RunError
from kina.runtime.cuda.arrays import DeviceArray, to_device, to_host
from kina.runtime.function import Function
from kina.runtime.library import Library, load, profile
from kina.runtime.saving import load_tree, save_tree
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
    "jit",
    "load",
    "load_tree",
    "load_weights",
    "profile",
    "save_tree",
    "to_device",
    "to_host",
]
