"""Keeps the calls that the tests make, and makes them again on a real GPU. It needs only NumPy."""

import copy
import hashlib
import os
import pickle
from pathlib import Path

import numpy as np

import kina

FOLDER_VARIABLE = "KINA_TEST_RECORDING"
ARCHITECTURE_VARIABLE = "KINA_TEST_GPU_ARCH"
FORMAT = 2
PORTABLE_CPU = "x86-64-v3" if os.uname().machine == "x86_64" else "native"


def is_on():
    return FOLDER_VARIABLE in os.environ


def cpu():
    """A library that is kept will run on another machine."""
    return PORTABLE_CPU if is_on() else "native"


def gpu_arch():
    """That of tile kernels, where a test names none."""
    return os.environ.get(ARCHITECTURE_VARIABLE, "sm_80")


def leaves(tree):
    if isinstance(tree, dict):
        return leaves(tuple(tree[key] for key in sorted(tree)))
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple) else [tree]


def comparable(array):
    return array if array.dtype.kind in "iub" else array.astype(np.float64)


def _placed(tree, types, moved):
    """Arrays that share memory here share it on the GPU too."""
    if isinstance(types, dict):
        return {key: _placed(tree[key], type, moved) for key, type in types.items()}
    if isinstance(types, tuple):
        return tuple(_placed(*pair, moved) for pair in zip(tree, types, strict=True))
    if types.placement == "host" or not isinstance(tree, np.ndarray):
        return tree
    key = tree.ctypes.data, types
    if key not in moved:
        moved[key] = kina.to_device(tree)
    return moved[key]


def call(function, arguments, out=None):
    """Calls a function of any placements with NumPy arrays, and gives NumPy arrays."""
    moved = {}
    arguments = _placed(tuple(arguments), tuple(function.parameters.values()), moved)
    out = None if out is None else _placed(out, function.result, moved)
    return kina.to_host(function(*arguments, out=out))


def _call_again_as_a_graph(function, arguments):
    """The second call with the same addresses is captured, and the third replayed."""
    arguments = _placed(tuple(arguments), tuple(function.parameters.values()), {})
    out = function(*arguments)
    first = copy.deepcopy(kina.to_host(out))
    for _ in range(2):
        again = kina.to_host(function(*arguments, out=out))
        pairs = zip(leaves(first), leaves(again), strict=True)
        assert all(a.tobytes() == b.tobytes() for a, b in pairs), "the bits differ between runs"
    return first


def keep(binary, name, arguments, outcome, tolerance=0):
    """`outcome` is the results, or the code of the error. `tolerance` is for `_compare`."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        library = Path(folder, f"case_{hashlib.sha256(binary).hexdigest()[:16]}.so")
        if not library.exists():
            library.write_bytes(binary)
        # Each is a pickle of its own, so that one with BF16 can be skipped without ml_dtypes.
        with library.with_suffix(".calls").open("ab") as file:
            pickle.dump((FORMAT, name, pickle.dumps((arguments, outcome, tolerance))), file)


def _compare(got, want, tolerance):
    """Only tensor cores, Triton's order of a sum and rough math may differ from the stand-in.

    `tolerance` is 0 for a call that had none, and else is relative to the largest finite value.
    """
    if isinstance(got, int) or isinstance(want, int):
        assert type(got) is type(want) and got == want, f"got {got}, and expected {want}"
        return
    for a, b in zip(map(comparable, leaves(got)), map(comparable, leaves(want)), strict=True):
        if tolerance and b.dtype.kind == "f":
            largest = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, 0, tolerance * largest)
        else:
            np.testing.assert_array_equal(a, b)


def replay(folder):
    """The numbers of calls that agreed and that were skipped, and a line on each that failed."""
    agreed, skipped, failures = 0, 0, []
    for path in sorted(Path(folder).glob("case_*.so")):
        library = kina.load(path)
        with path.with_suffix(".calls").open("rb") as file:
            while file.peek(1):
                version, name, payload = pickle.load(file)
                assert version == FORMAT, f"{folder} is of format {version}; build it again"
                try:
                    arguments, want, tolerance = pickle.loads(payload)
                except ModuleNotFoundError:
                    skipped += 1
                    continue
                try:
                    got = _call_again_as_a_graph(library[name], arguments)
                except AssertionError as error:
                    failures.append(f"{path.name}: {name}: {error}")
                    continue
                except kina.RunError as error:
                    if "was built with --gpu-arch" in str(error):  # a case for another GPU
                        skipped += 1
                        continue
                    if error.code != (want if isinstance(want, int) else None):
                        failures.append(f"{path.name}: {error}")
                        continue
                    got = error.code
                try:
                    _compare(got, want, tolerance)
                    agreed += 1
                except AssertionError as error:
                    failures.append(f"{path.name}: {name}: {error}")
    return agreed, skipped, failures
