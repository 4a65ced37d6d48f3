"""Builds each random program with some of its parameters bound, and compares it with itself."""

from collections import Counter

import numpy as np

import kina
from fuzz import differential
from kina.runtime.native import NativeLibrary


def _bound_names(program):
    """About two thirds of its parameters, so that much work depends on those alone."""
    rng, names = np.random.default_rng(program.seed), [str(x.value) for x in program.inputs]
    return tuple(name for name in names if rng.random() < 0.65) or tuple(names[:1])


class _Rebinding:
    """Calls as the unbound export does. It binds copies, and spoils them before the call."""

    def __init__(self, bindable, unbound):
        self._bindable, self._names = bindable, list(unbound.parameters)
        self.result = unbound.result

    def __call__(self, *arguments, out=None):
        rest = dict(zip(self._names, arguments, strict=True))
        copies = {name: rest.pop(name).copy() for name in self._bindable.parameters}
        bound = self._bindable.bind(**copies)
        for copy in copies.values():
            copy[...] = 1
        return bound(*rest.values(), out=out)


def _compare(program, name, module, functions, counts):
    unbound, bound = (differential.call(f, 3, program.arguments()) for f in functions)
    assert (unbound is None) == (bound is None), "an index check depends on the binding"
    if bound is None:
        counts["programs with an index out of range"] += 1
    elif all(a.tobytes() == b.tobytes() for a, b in zip(unbound, bound, strict=True)):
        counts["bound calls with the same bits"] += 1
    else:  # sums may be taken in another order
        differential.compare_with_reference(program, name, module, bound, Counter())
        counts["bound calls within the bounds"] += 1


def check(batch, counts, **target):
    """The failures among the programs."""
    bound = tuple((f"p{n}", _bound_names(program)) for n, program in enumerate(batch))
    module, unbound_binary = differential.build(batch, **target)
    binaries = unbound_binary, differential.build(batch, bound, **target)[1]
    unbound, split = (kina.Library(NativeLibrary(x, "fuzz", None), "fuzz") for x in binaries)
    failures = []
    for program, (name, names) in zip(batch, bound, strict=True):
        functions = unbound[name], _Rebinding(split[name], unbound[name])
        try:
            _compare(program.at(dict(program.marked)), name, module, functions, counts)
        except (AssertionError, kina.KinaError) as error:
            failures.append(differential.Failure(program, f"with {names} bound: {error}"))
    return failures
