"""A program on the reference evaluator, with the interface of a built library."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from kina.backend.exports import read_exports
from kina.dialects.parsing import new_context
from kina.interpreter import evaluate
from kina.interpreter.nan_trap import NanTrap
from kina.runtime.arguments import is_ready
from kina.runtime.arrays import Array
from kina.runtime.function import Function
from kina.runtime.library import Library
from kina.runtime.sizes import CallSizes, check_sizes
from kina.runtime.trees import map_leaves
from kina.signature import ARGUMENT_FLAGS, RESULT_FLAGS, Export, Status
from kina.transforms.ad import ReverseADPass
from kina.transforms.batching import MapsToScansPass
from kina.transforms.destructure import DestructurePass
from kina.transforms.inline import InlinePass

_Evaluate = Callable[[list[Array]], list[Array]]


class EvaluatedLibrary(Library):
    """Its functions take and give host arrays, whatever the placements in the program."""

    def __init__(self, module: ModuleOp, name: str, trap_nan: bool) -> None:
        self._exports = {export.name: _on_host(export) for export in read_exports(module)}
        signatures = {name: str(export) for name, export in self._exports.items()}
        super(Library, self).__init__(name, signatures)  # it has no native code
        self._module, self._trap = module, NanTrap(module) if trap_nan else None
        # Inlining gives the ops of a library function the line of the user's call.
        context = new_context()
        for module_pass in InlinePass(), DestructurePass(), MapsToScansPass():
            module_pass.apply(context, module)
        if self._trap:
            self._trap.mark_written_ops(module)
        ReverseADPass().apply(context, module)

    def _profile(self) -> None:
        return None

    def _function(self, name: str) -> Function:
        export = self._exports[name]
        return Function(
            export, partial(_call, export, partial(evaluate, self._module, name, trap=self._trap))
        )


def _on_host(export: Export) -> Export:
    trees = export.parameters, export.result
    parameters, result = map_leaves(lambda x, _: replace(x, placement="host"), trees)
    return export._replace(parameters=parameters, result=result)


def _call(export: Export, run: _Evaluate, *leaves: Any) -> int:
    """Answers as compiled code does, so that `Function` converts or refuses the same arguments."""
    count = len(export.parameter_leaves)
    inputs, outs = leaves[:count], leaves[count:]
    sizes = CallSizes(export).read(inputs)
    check_sizes(export, sizes)
    types = [tensor.at(sizes) for _, tensor in export.parameter_leaves + export.result_leaves]
    flags = [ARGUMENT_FLAGS] * len(inputs) + [RESULT_FLAGS] * len(outs)
    if not all(map(is_ready, leaves, types, flags)):
        return Status.BAD_DESCRIPTOR
    if any(itertools.starmap(np.shares_memory, itertools.combinations(outs, 2))):
        return Status.OVERLAPPING_RESULTS
    for out, result in zip(outs, run(list(inputs)), strict=True):
        out[...] = result
    return Status.OK
