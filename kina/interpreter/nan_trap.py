"""Stops an evaluation at its first NaN, and says where in the source that came from."""

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp, UnitAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.interpreter import Interpreter, PythonValues
from xdsl.ir import Attribute, Operation

from kina.dialects import kina as k
from kina.dialects.kina.module import describe_location, is_in_library
from kina.errors import RunError

_IS_WRITTEN = "kina.written"
"""Marks the ops of the source. Copies keep it, and the ops of a derivative never get it."""


class NanTrap(Interpreter.Listener):
    def __init__(self, module: ModuleOp) -> None:
        """`module` comes straight from the frontend. The trap serves it after the passes."""
        functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
        self._library_calls: dict[int, tuple[Attribute, str]] = {}
        """By the identity of a call's location, which the ops inlined there and their derivatives
        share. An equal one would not do, since `nn.silu(x) * 2` has two ops at one column."""
        for op in module.walk():
            if isinstance(op, CallOp):
                self._note_call(op, functions[op.callee.root_reference.data])

    def mark_written_ops(self, root: Operation) -> None:
        """Call this between inlining and differentiation. A custom rule counts as a derivative."""
        if isinstance(root, k.TensorOp):
            root.attributes[_IS_WRITTEN] = UnitAttr()
        for region in [root.body] if isinstance(root, k.CustomOp) else root.regions:
            for op in region.block.ops:
                self.mark_written_ops(op)

    def _note_call(self, call: CallOp, callee: FuncOp) -> None:
        at, inside = call.location, callee.location
        if is_in_library(inside, at):
            assert isinstance(at, FileLineColLoc) and isinstance(inside, FileLineColLoc)
            call.location = FileLineColLoc(at.filename, at.line, at.column)
            library, function = inside.filename.data[1:-1], callee.sym_name.data.partition(".")[0]
            self._library_calls[id(call.location)] = call.location, f"{library}.{function}"

    def will_interpret_op(self, op: Operation, args: PythonValues) -> None:
        # Every result so far has been checked, so a NaN here can only have been passed in.
        if isinstance(op, k.TensorOp) and any(np.isnan(operand).any() for operand in args):
            raise self._error(op, "reads a NaN from an input")

    def did_interpret_op(self, op: Operation, results: PythonValues) -> None:
        if isinstance(op, k.TensorOp) and np.isnan(results[0]).any():
            raise self._error(op, "makes a NaN")

    def _error(self, op: Operation, fault: str) -> RunError:
        _, call = self._library_calls.get(id(op.location), (None, ""))
        if _IS_WRITTEN in op.attributes:
            context = f", in `{call}`" if call else ""
        else:
            context = f", in the derivative of `{call}`" if call else ", in a derivative"
        name = op.name.removeprefix("kina.")
        return RunError(f"{describe_location(op.location)}: `{name}` {fault}{context}")
