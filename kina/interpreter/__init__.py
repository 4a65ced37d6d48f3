"""A slow reference evaluator for the `kina` dialect, which shares nothing with the lowering."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import (
    Interpreter,
    InterpreterFunctions,
    PythonValues,
    ReturnedValues,
    impl,
    impl_terminator,
    register_impls,
)

from kina import symbolic
from kina.dialects import kina as k
from kina.dialects.kina.module import describe_location, run_time_sizes
from kina.errors import RunError
from kina.interpreter.nan_trap import NanTrap
from kina.interpreter.printing import short_view
from kina.interpreter.tensors import Sizes, compute, shape_at
from kina.runtime.arrays import Array, numpy_dtype
from kina.signature import STATUS_TEXT, Status

__all__ = ["evaluate"]


def evaluate(
    module: ModuleOp, name: str, leaves: Sequence[Array], *, trap: NanTrap | None = None
) -> list[Array]:
    """The results of the function `name` of a module that has no handlers left.

    Run-time sizes are read from `leaves`, and the caller has checked what is required of them.
    An index out of range raises `RunError`. With a `trap`, so does the first op to give a NaN.
    """
    interpreter = Interpreter(module, listeners=(trap,) if trap else ())
    function = interpreter.get_op_for_symbol(name)
    assert isinstance(function, func.FuncOp)
    sources = run_time_sizes(function).sources
    sizes = {size: leaves[leaf].shape[axis] for size, (leaf, axis) in sources.items()}
    for functions in _ControlFunctions(sizes), _TensorFunctions(sizes):
        interpreter.register_implementations(functions)
    try:
        with np.errstate(all="ignore"):
            return [np.array(result, order="C") for result in _call(interpreter, name, (*leaves,))]
    except RunError as error:
        # A fresh error leaves behind the dump of the module that xDSL attaches.
        raise RunError(str(error), error.code) from None


def _call(interpreter: Interpreter, name: str, arguments: PythonValues) -> PythonValues:
    return interpreter.run_ssacfg_region(interpreter.get_op_for_symbol(name).regions[0], arguments)


@dataclass
class _Functions(InterpreterFunctions):
    sizes: Sizes


@register_impls
class _ControlFunctions(_Functions):
    @impl(func.CallOp)
    def call(self, interpreter: Interpreter, op: func.CallOp, args: PythonValues) -> PythonValues:
        return _call(interpreter, op.callee.root_reference.data, args)

    @impl_terminator(func.ReturnOp)
    def end_function(self, interpreter: Interpreter, op: func.ReturnOp, args: PythonValues):
        return ReturnedValues(args), ()

    @impl_terminator(k.YieldOp)
    def end_region(self, interpreter: Interpreter, op: k.YieldOp, args: PythonValues):
        return ReturnedValues(args), ()

    @impl(k.DestructureOp)
    def rename(self, interpreter: Interpreter, op: k.DestructureOp, args: PythonValues):
        return args

    @impl(k.CheckIndexOp)
    def check(self, interpreter: Interpreter, op: k.CheckIndexOp, args: PythonValues):
        index, limit = np.asarray(args[0], np.int64), symbolic.evaluate(op.limit.data, self.sizes)
        if (outside := index[(index < 0) | (index >= limit)]).size:
            code, where = Status.INDEX_OUT_OF_RANGE, describe_location(op.location)
            cause = f"{outside[0]} is not in [0, {limit}), at {where}"
            raise RunError(f"{STATUS_TEXT[code]}: {cause}", int(code))
        return args

    @impl(k.PrintOp)
    def show(self, interpreter: Interpreter, op: k.PrintOp, args: PythonValues) -> PythonValues:
        x, label = np.asarray(args[0]), op.label.data
        label = str(list(x.shape)).join(k.around_shape(label, k.Tensor.of(op.x).shape) or [label])
        print(f"{label} = {short_view(x)}", file=sys.stderr)
        return ()

    @impl(k.IfOp)
    def branch(self, interpreter: Interpreter, op: k.IfOp, args: PythonValues) -> PythonValues:
        return interpreter.run_ssacfg_region(op.on_true if args[0] else op.on_false, ())

    @impl(k.CheckpointOp)
    def checkpoint(self, interpreter: Interpreter, op: k.CheckpointOp, args: PythonValues):
        return interpreter.run_ssacfg_region(op.body, ())

    @impl(k.WhileOp)
    def repeat(self, interpreter: Interpreter, op: k.WhileOp, args: PythonValues) -> PythonValues:
        while interpreter.run_ssacfg_region(op.condition, args)[0]:
            args = interpreter.run_ssacfg_region(op.body, args)
        return args

    @impl(k.ScanOp)
    def scan(self, interpreter: Interpreter, op: k.ScanOp, args: PythonValues) -> PythonValues:
        carried, iterations = op.carried.data, range(symbolic.evaluate(op.length.data, self.sizes))
        carry, items = args[:carried], args[carried:]
        types = map(k.Tensor.of, op.results[carried:])
        stacks = [np.empty(shape_at(x, self.sizes), numpy_dtype(x.dtype.name)) for x in types]
        for iteration in iterations if op.reverse is None else reversed(iterations):
            ends = interpreter.run_ssacfg_region(
                op.body, (*carry, *(x[iteration, ...] for x in items))
            )
            carry = ends[:carried]
            for stack, row in zip(stacks, ends[carried:], strict=True):
                stack[iteration] = row
        return *carry, *stacks


def _run_tensor_op(
    self: _Functions, interpreter: Interpreter, op: k.TensorOp, args: PythonValues
) -> PythonValues:
    return (compute(op, args, self.sizes),)


# xDSL wants a method for each op, and all of these have the same one.
_METHODS = {
    op.name: impl(op)(_run_tensor_op) for op in k.Kina.operations if issubclass(op, k.TensorOp)
}
_TensorFunctions = register_impls(type("_TensorFunctions", (_Functions,), _METHODS))
