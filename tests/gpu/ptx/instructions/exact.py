"""Calls the functions of `exact.c`."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from kina.backend.toolchain import find_c_compiler


@cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "exact.so"), Path(__file__).with_suffix(".c")
        compiler = find_c_compiler(os.uname().machine)
        subprocess.run(
            [*compiler, "-O2", "-shared", "-fPIC", source, "-lm", "-o", path], check=True
        )
        return ctypes.CDLL(path)


def _call(name, *operands):
    result = np.empty_like(operands[0])
    arrays = [result, *map(np.ascontiguousarray, operands)]
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in arrays)
    _library()[f"{name}_{result.dtype.type.__name__}"](ctypes.c_long(len(result)), *pointers)
    return result


def fma(a, b, c):
    return _call("fma", a, b, c)


def high_product(a, b):
    """The upper 64 bits."""
    return _call("high_product", a, b)
