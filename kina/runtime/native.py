"""A built library in this process, and the way to call it."""

import ctypes
import json
import os
import struct
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kina.errors import LoadError
from kina.runtime.arrays import numpy_dtype
from kina.signature import (
    DEVICE_SYMBOLS,
    ELEMENTS,
    LIBRARY_FORMAT,
    PROFILE_SYMBOL,
    PYTHON_SYMBOL,
    SIGNATURES_SYMBOL,
    Export,
    Status,
    read_exports,
)

_ELF_HEADER = struct.Struct("<4s12xHH20xQ10xHH2x")
_SHARED_OBJECT = 3
_MACHINES = {62: "x86_64", 183: "aarch64"}

_PYTHON_FUNCTIONS = ("PyLong_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread")
_NEW_BUILTIN = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_BUILTIN_NAME = ctypes.c_char_p(b"call_export")
_METH_FASTCALL = 0x80
_RAISE_INTERRUPTION = -1


class _Bridge(ctypes.Structure):
    """`kina_python` of `support/python.c`."""

    _fields_ = (
        ("call", ctypes.c_void_p),
        ("header_bytes", ctypes.c_size_t),
        ("array_type", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * len(_PYTHON_FUNCTIONS)),
        ("dtypes", ctypes.c_void_p * len(ELEMENTS)),
    )


class NativeLibrary:
    """It is closed, with its threads and memory, once it and all its functions are gone."""

    def __init__(self, binary: bytes, name: str, spare_folder: Path | None) -> None:
        _check_binary(binary, name)
        self.library = library = _open_copy(binary, name, spare_folder)
        self.exports, document = _read_signatures(library, name)
        self._last_error, self._release = (
            _address(library[document[word]]) if word in document else 0
            for word in ("last_error", "release")
        )
        self.uses_device = hasattr(library, DEVICE_SYMBOLS[0])
        self._bridge = _Bridge.in_dll(library, PYTHON_SYMBOL)
        self._bridge.header_bytes = object.__basicsize__
        self._bridge.array_type = id(np.ndarray)
        self._bridge.functions[:] = [_address(ctypes.pythonapi[each]) for each in _PYTHON_FUNCTIONS]
        # Each function holds its row: its index, then a PyMethodDef. The cycle collector ignores
        # arrays, so this one goes only when nothing, not even a `__del__`, can make a call.
        method = (_address(_BUILTIN_NAME), self._bridge.call, _METH_FASTCALL, 0)
        indices = [*range(len(self.exports)), _RAISE_INTERRUPTION]
        self._rows = np.array([(index, *method) for index in indices], np.int64)
        handle = ctypes.c_void_p(library._handle)
        close = weakref.finalize(self._rows, ctypes.CDLL(None).dlclose, handle)
        close.atexit = False  # A daemon thread may still be in a call.
        self._profile = _address(library[PROFILE_SYMBOL]) if hasattr(library, PROFILE_SYMBOL) else 0

    def profile(self) -> str | None:
        """The report on the calls since the last one, or None if the library keeps none."""
        return _text_from(self._profile) if self._profile else None

    def release(self) -> None:
        """Gives back the workspaces that no call is using."""
        ctypes.CFUNCTYPE(None)(self._release)()

    def explain(self, status: int) -> str:
        """The details of a call that gave `status`, if the library is recent enough to have any.

        If a signal stopped the call, this raises what its handler did.
        """
        if status == Status.INTERRUPTED:
            self._builtin(_RAISE_INTERRUPTION)()
        return _text_from(self._last_error) if self._last_error else ""

    def bind(self, index: int) -> Callable[..., int]:
        """A built-in function that takes the leaves of export `index`, and gives a code."""
        export = self.exports[index]
        used = {tensor.dtype for _, tensor in export.parameter_leaves + export.result_leaves}
        for number, dtype in enumerate(ELEMENTS):
            if dtype in used:
                self._bridge.dtypes[number] = id(numpy_dtype(dtype))
        return self._builtin(index)

    def _builtin(self, index: int) -> Callable[..., int]:
        row = self._rows[index]
        return _NEW_BUILTIN(row[1:].ctypes.data, row, None)


def _address(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0


def _text_from(function: int) -> str:
    return ctypes.PYFUNCTYPE(ctypes.c_char_p)(function)().decode(errors="replace")


def _check_binary(binary: bytes, name: str) -> None:
    """Refuses what the dynamic loader would run, or crash on, before saying what is wrong."""
    header = _ELF_HEADER.unpack(binary[: _ELF_HEADER.size].ljust(_ELF_HEADER.size))
    magic, kind, machine, sections_at, section_bytes, section_count = header
    if magic != b"\x7fELF" or kind != _SHARED_OBJECT:
        raise LoadError(f"{name} is not a shared library; `kinac FILE -o NAME.so` builds one")
    if sections_at + section_bytes * section_count > len(binary):
        raise LoadError(f"{name} is cut short; copy or build it again")
    if SIGNATURES_SYMBOL.encode() not in binary:
        raise LoadError(f"{name} is not a Kina library")
    built_for, here = _MACHINES.get(machine, "another processor"), os.uname().machine
    if built_for != here:
        raise LoadError(f"{name} was built for {built_for}, and this machine is {here}")


def _open_copy(binary: bytes, name: str, spare_folder: Path | None) -> ctypes.CDLL:
    """Loads a private copy, so that a rebuilt file is seen and an overwritten one does no harm."""
    failure: OSError | None = None
    for folder in None, spare_folder:  # The temporary folder may forbid running code.
        try:
            prefix = f"kina-{os.urandom(8).hex()}"
            with tempfile.NamedTemporaryFile(prefix=prefix, suffix=".so", dir=folder) as copy:
                copy.write(binary)
                copy.flush()
                return ctypes.CDLL(copy.name)
        except OSError as error:
            failure = failure or error
    raise LoadError(f"cannot load {name}: {failure}")


def _read_signatures(library: ctypes.CDLL, name: str) -> tuple[list[Export], dict[str, Any]]:
    """The exports, and the document, which also has the symbols of other functions."""
    try:
        document = json.loads(ctypes.string_at(_address(library[SIGNATURES_SYMBOL])))
        if document["format"] > LIBRARY_FORMAT:
            raise LoadError(
                f"{name} is of library format {document['format']}, and this Kina reads up to "
                f"format {LIBRARY_FORMAT}: upgrade Kina, or build the library again"
            )
        return read_exports(document), document
    except AttributeError:
        raise LoadError(f"{name} is not a Kina library") from None
    except (ValueError, KeyError, TypeError):
        raise LoadError(f"the signatures in {name} are damaged; copy or build it again") from None
