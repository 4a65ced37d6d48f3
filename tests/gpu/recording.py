"""Makes calls with NumPy arrays, and keeps those of the tests for `replay.py`.

A recording has a file `N-GROUP.so` for each library, and beside it `N-GROUP.calls`, with a pickle
for each call. Large arrays are stored once, under their hashes.
"""

import hashlib
import io
import os
import pickle
import re
from typing import NamedTuple

import numpy as np

import kina
from gpu import settings

FORMAT = 3
ARRAY_FOLDER, SIMT_FOLDER = "arrays", "stand_in"
_LARGE_BYTES = 2048


class Call(NamedTuple):
    test: str
    name: str
    arguments: tuple
    overwritten: dict[int, int]
    """For each leaf of the result that is written over a leaf of the arguments, which."""
    outcome: object
    """The results, or the code of the error."""
    tolerance: float
    """Relative to the largest finite value. It is 0 where a GPU must give the same values."""


def leaves(tree):
    if isinstance(tree, dict):
        return leaves(tuple(tree[key] for key in sorted(tree)))
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple) else [tree]


def comparable(array):
    return array if array.dtype.kind in "iub" else array.astype(np.float64)


def _identity(array):
    return array.ctypes.data, array.dtype, array.shape


def placed(tree, types, moved):
    """Arrays that share memory here share it on the GPU too."""
    if isinstance(types, dict):
        return {key: placed(tree[key], type, moved) for key, type in types.items()}
    if isinstance(types, tuple):
        return tuple(placed(*pair, moved) for pair in zip(tree, types, strict=True))
    if types.placement == "host" or not isinstance(tree, np.ndarray):
        return tree
    if (key := _identity(tree)) not in moved:
        moved[key] = kina.to_device(tree)
    return moved[key]


def call(function, arguments, out=None):
    """Calls a function of any placements with NumPy arrays, and gives NumPy arrays."""
    moved = {}
    arguments = placed(tuple(arguments), tuple(function.parameters.values()), moved)
    out = None if out is None else placed(out, function.result, moved)
    return kina.to_host(function(*arguments, out=out))


def _digest(contents):
    return hashlib.sha256(contents).hexdigest()[:16]


def _pickled(value, folder):
    class Pickler(pickle.Pickler):
        def persistent_id(self, array):
            if not isinstance(array, np.ndarray) or array.nbytes < _LARGE_BYTES:
                return None
            (folder / ARRAY_FOLDER).mkdir(exist_ok=True)
            contents = array.tobytes()
            (folder / ARRAY_FOLDER / (name := _digest(contents))).write_bytes(contents)
            return name, array.dtype, array.shape

    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _unpickled(payload, folder):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference):
            name, dtype, shape = reference
            return np.fromfile(folder / ARRAY_FOLDER / name, np.uint8).view(dtype).reshape(shape)

    return Unpickler(io.BytesIO(payload)).load()


_LIBRARIES, _KEPT = {}, set()


def _file_of_calls(binary, folder, group):
    """Libraries are numbered in the order in which the tests use them."""
    if (key := (folder, binary)) not in _LIBRARIES:
        _LIBRARIES[key] = folder / f"{len(_LIBRARIES):03}-{group}.so"
        _LIBRARIES[key].write_bytes(binary)
    return _LIBRARIES[key].with_suffix(".calls")


def _overwritten(arguments, out):
    def arrays(tree):
        return ((n, x) for n, x in enumerate(leaves(tree)) if isinstance(x, np.ndarray) and x.size)

    numbers = {_identity(x): n for n, x in arrays(arguments)}
    return {n: numbers[_identity(x)] for n, x in arrays(out) if _identity(x) in numbers}


def prepare(binary, name, arguments, out=None):
    """Before a call, which may overwrite its arguments: gives what will keep its outcome."""
    if not (folder := settings.recording_folder()):
        return lambda *_: None
    group, test = re.search(r"test_(\w+)\.py::(.*) ", os.environ["PYTEST_CURRENT_TEST"]).groups()
    arguments = tuple(arguments)
    request = _pickled((name, arguments, _overwritten(arguments, out)), folder)

    def keep(outcome, tolerance=0):
        path = _file_of_calls(binary, folder, group)
        if (key := (path, _digest(request))) not in _KEPT:
            _KEPT.add(key)
            with path.open("ab") as file:
                pickle.dump((FORMAT, test, request, _pickled(outcome, folder), tolerance), file)

    return keep


def calls_of(library):
    """Each that was kept for the file `library`, or None for one of BF16 without ml_dtypes."""
    folder = library.parent
    with library.with_suffix(".calls").open("rb") as file:
        while file.peek(1):
            version, *fields = pickle.load(file)
            assert version == FORMAT, f"{folder} is of format {version}; build it again"
            test, request, outcome, tolerance = fields
            try:
                request, outcome = (_unpickled(each, folder) for each in (request, outcome))
            except ModuleNotFoundError:
                yield None
            else:
                yield Call(test, *request, outcome, tolerance)
