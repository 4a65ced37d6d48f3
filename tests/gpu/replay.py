"""Makes recorded calls again, through whichever driver there is. It needs only NumPy."""

import copy
import itertools
from collections import Counter

import numpy as np

import kina
from gpu.recording import calls_of, comparable, leaves, placed
from kina.runtime.arrays import numpy_dtype
from kina.runtime.cuda.arrays import memory_of
from kina.runtime.cuda.driver import driver

_RUNS = ("as launches", "as a new graph", "as a kept graph")
"""How a library runs a call the first, second and third time that it has the same addresses."""


def _fill(target, contents):
    """Writes bytes over an array on either side."""
    if isinstance(target, np.ndarray):
        target.reshape(-1).view(np.uint8)[:] = np.frombuffer(contents, np.uint8)
    elif contents:
        _, memory = memory_of(target, "target")
        driver().call("cuMemcpyHtoD_v2", memory.address, contents, len(contents))
        driver().call("cuCtxSynchronize")


def _new_out(types, numbers, given):
    """The leaves take the numbers in the order of `leaves`, and `given` has some of them."""
    if isinstance(types, dict):
        return {key: _new_out(types[key], numbers, given) for key in sorted(types)}
    if isinstance(types, tuple):
        return tuple(_new_out(each, numbers, given) for each in types)
    if (number := next(numbers)) in given:
        return given[number]
    is_on_host = types.placement == "host"
    return (
        np.empty(types.shape, numpy_dtype(types.dtype)) if is_on_host else kina.DeviceArray(types)
    )


def _outcomes(function, call):
    """That of each run. None starts with the answer in `out`, so one that does nothing differs."""
    arguments = placed(copy.deepcopy(call.arguments), tuple(function.parameters.values()), {})
    given = {result: leaves(arguments)[argument] for result, argument in call.overwritten.items()}
    out = _new_out(function.result, itertools.count(), given)
    for _ in _RUNS:
        if not isinstance(call.outcome, int):
            for target, want in zip(leaves(out), leaves(call.outcome), strict=True):
                _fill(target, _unlike(want).tobytes())
        for number in call.overwritten.values():
            _fill(leaves(arguments)[number], leaves(call.arguments)[number].tobytes())
        try:
            yield copy.deepcopy(kina.to_host(function(*arguments, out=out)))
        except kina.RunError as error:
            if not isinstance(call.outcome, int) or error.code != call.outcome:
                raise
            yield error.code


def _unlike(array):
    """Values that no tolerance takes for those of `array`."""
    if array.dtype.kind in "iub":
        return np.invert(array)
    return np.where(np.isnan(array), 0, np.nan).astype(array.dtype)


def _compare(got, want, tolerance):
    for a, b in zip(map(comparable, leaves(got)), map(comparable, leaves(want)), strict=True):
        if tolerance and b.dtype.kind == "f":
            largest = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, 0, tolerance * largest)
        else:
            np.testing.assert_array_equal(a, b)


def _check(function, call):
    first, *later = outcomes = list(_outcomes(function, call))
    if isinstance(call.outcome, int):
        for run, outcome in zip(_RUNS, outcomes, strict=True):
            assert isinstance(outcome, int), f"{run}, it did not give the error {call.outcome}"
        return
    _compare(first, call.outcome, call.tolerance)
    for run, outcome in zip(_RUNS[1:], later, strict=True):
        pairs = zip(leaves(outcome), leaves(first), strict=True)
        assert all(a.tobytes() == b.tobytes() for a, b in pairs), f"{run}, it gave other bits"


def replay(path):
    """Prints each difference in a library's calls, and counts the calls by their verdicts."""
    library, counts = kina.load(path), Counter()
    for call in calls_of(path):
        try:
            if call:
                _check(library[call.name], call)
            counts["agree" if call else "skipped"] += 1
        except (AssertionError, kina.RunError) as error:
            if "was built with --gpu-arch" in str(error):  # a case for another GPU
                counts["skipped"] += 1
            else:
                print(f"DIFFERS: {path.name}: {call.test}: {call.name}: {error}", flush=True)
                counts["differ"] += 1
    return counts
