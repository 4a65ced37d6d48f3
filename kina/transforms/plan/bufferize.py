"""Gives every tensor a buffer of its own, and turns every rearrangement into a view.

The result is simple and slow: an update, an iteration of a loop and a return all copy. It has the
property that fusion relies on: within a block, a buffer's writes all come before its reads, but for
the copies that end a loop's body. `kina-elide-copies` then removes the copies that it safely can.
"""

import math
from collections.abc import Sequence
from typing import cast

from xdsl.context import Context
from xdsl.dialects import arith, func, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    FunctionType,
    IntegerAttr,
    ModuleOp,
    PackableType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException

from kina.dialects import plan
from kina.dialects.plan import Step, View
from kina.transforms.plan import generics
from kina.transforms.to_linalg.loops import SCATTER_ATTRIBUTE

PARAMETERS_ATTRIBUTE = "plan.parameters"
"""How many of a function's buffers are parameters. The rest are its results."""


def _tensor_type(type: Attribute) -> TensorType[Attribute]:
    return cast(TensorType[Attribute], type)


def _buffer_type(type: Attribute) -> Attribute:
    tensor_type = _tensor_type(type)
    size = math.prod(tensor_type.get_shape())
    return plan.buffer_type(tensor_type.element_type, size, tensor_type.encoding)


def _shape(value: SSAValue) -> tuple[int, ...]:
    return _tensor_type(value.type).get_shape()


class _Bufferizer:
    """Reads the ops of a function in order, and writes what they become into new blocks."""

    def __init__(self, entry: Block):
        self.views: dict[SSAValue, View] = {}
        self._entry = self._block = entry
        self._source: Operation | None = None
        self._positions: SSAValue | None = None

    def emit(self, op: Operation) -> Operation:
        if self._source is not None:
            op.location = self._source.location
        self._block.add_op(op)
        return op

    def allocate(self, element: Attribute, shape: Sequence[int], space: Attribute) -> View:
        alloc = self.emit(plan.AllocOp.of(element, math.prod(shape), space))
        return View.dense(alloc.results[0], shape)

    def positions(self) -> SSAValue:
        if self._positions is None:
            self._positions = self._at_entry(plan.PositionsOp())
        return self._positions

    def _at_entry(self, op: Operation) -> SSAValue:
        if (first := self._entry.first_op) is None:
            self._entry.add_op(op)
        else:
            self._entry.insert_op_before(op, first)
        return op.results[0]

    def _constant(self, like: SSAValue, size: int, contents: bytes) -> SSAValue:
        type, text = _tensor_type(like.type), StringAttr(contents.hex())
        types = [plan.buffer_type(type.element_type, size, type.encoding)]
        return self._at_entry(plan.ConstantOp(result_types=types, properties={"contents": text}))

    def copy(self, source: View, target: View) -> View:
        if target.size:
            self.emit(plan.CopyOp.on([source.squeezed(), target.squeezed()]))
        return target

    def duplicate(self, view: View) -> View:
        element, space = plan.element_of(view.buffer), plan.space_of(view.buffer)
        return self.copy(view, self.allocate(element, view.shape, space))

    def _like(self, value: SSAValue) -> View:
        type = _tensor_type(value.type)
        return self.allocate(type.element_type, type.get_shape(), type.encoding)

    def convert(self, source: Block, target: Block) -> list[View]:
        """Converts all but the terminator, and gives the views of that op's operands."""
        self._block = target
        *ops, terminator = source.ops
        for op in ops:
            self._source = op
            self._convert(op)
        return [self.view(value) for value in terminator.operands]

    def view(self, value: SSAValue) -> View:
        # Most fills and empties only stand for the outputs of a generic, and never get a buffer.
        if value not in self.views:
            owner = value.owner
            if isinstance(owner, linalg.FillOp):
                self.views[value] = self._splat(owner.inputs[0], value)
            elif isinstance(owner, arith.ConstantOp):
                dense = cast(DenseIntOrFPElementsAttr, owner.value)
                buffer = self._constant(value, len(dense), dense.data.data)
                self.views[value] = View.dense(buffer, _shape(value))
            else:
                return self._like(value)
        return self.views[value]

    def _splat(self, scalar: SSAValue, filled: SSAValue) -> View:
        shape = _shape(filled)
        number = cast(FloatAttr | IntegerAttr, cast(arith.ConstantOp, scalar.owner).value)
        contents = cast(PackableType[float], number.type).pack([number.value.data])
        return View(self._constant(filled, 1, contents), shape, (0,) * len(shape))

    def _convert(self, op: Operation) -> None:
        match op:
            case linalg.GenericOp():
                self.views[op.results[0]] = generics.convert(op, self)
            case linalg.CopyOp():
                source = self.view(op.inputs[0])
                dense = source if source.is_dense else self.duplicate(source)
                self.views[op.results[0]] = self.copy(dense, self._like(op.results[0]))
            case tensor.ReshapeOp():
                source, shape = self.view(op.source), _shape(op.result)
                reshaped = source.reshaped(shape) or View.dense(
                    self.duplicate(source).buffer, shape
                )
                self.views[op.result] = reshaped
            case tensor.ExtractSliceOp():
                self.views[op.result] = _window(op, self.view(op.source), _shape(op.result))
            case tensor.InsertSliceOp():
                self._insert_slice(op)
            case tensor.ExtractOp():
                source = self.view(op.tensor)
                steps = [Step(i, s, n) for i, (n, s) in zip(op.indices, source.axes, strict=True)]
                element = source._replace(shape=(), strides=(), steps=(*source.steps, *steps))
                load = self.emit(plan.LoadOp.on([element], [op.result.type]))
                op.result.replace_all_uses_with(load.results[0])
            case scf.ForOp() if SCATTER_ATTRIBUTE in op.attributes:
                self._scatter_add(op)
            case scf.ForOp():
                self._loop(op)
            case scf.IfOp():
                self._branch(op)
            case linalg.FillOp() | tensor.EmptyOp():
                pass
            case arith.ConstantOp(value=DenseIntOrFPElementsAttr()):
                pass
            case _ if op.dialect_name() in ("arith", "cf"):
                op.detach()
                self._block.add_op(op)
            case _:
                raise DiagnosticException(f"cannot bufferize {op.name}")

    def _insert_slice(self, op: tensor.InsertSliceOp) -> None:
        owner = op.dest.owner
        if isinstance(owner, tensor.EmptyOp):
            whole = self._like(op.result)
        elif isinstance(owner, tensor.InsertSliceOp) and _only_user(owner.result, op):
            whole = self.view(op.dest)
        else:
            whole = self.duplicate(self.view(op.dest))
        self.copy(self.view(op.source), _window(op, whole, _shape(op.source)))
        self.views[op.result] = whole

    def _scatter_add(self, op: scf.ForOp) -> None:
        reads = (
            each for each in op.walk() if isinstance(each, tensor.ExtractOp | tensor.ExtractSliceOp)
        )
        indices, _, updates = (read.operands[0] for read in reads)
        table = self.views[op.results[0]] = self.duplicate(self.view(op.iter_args[0]))
        self.emit(plan.ScatterAddOp.on([self.view(indices), self.view(updates), table]))

    def _loop(self, op: scf.ForOp) -> None:
        outer, (iteration, *arguments) = self._block, op.body.block.args
        state = [
            self._like(x) if isinstance(x.owner, tensor.EmptyOp) else self.duplicate(self.view(x))
            for x in op.iter_args
        ]
        self.views.update(zip(arguments, state, strict=True))
        self.views.update(zip(op.results, state, strict=True))
        body = Block(arg_types=[iteration.type])
        iteration.replace_all_uses_with(body.args[0])
        following = self.convert(op.body.block, body)
        self._source = op
        # All of the next state is read before any of it is written.
        buffers = {view.buffer for view in state}
        changes = [
            (self.duplicate(new) if new.buffer in buffers else new, old)
            for new, old in zip(following, state, strict=True)
            if new != old
        ]
        for new, old in changes:
            self.copy(new, old)
        body.add_op(scf.YieldOp())
        self._block = outer
        self.emit(scf.ForOp(op.lb, op.ub, op.step, [], body))

    def _branch(self, op: scf.IfOp) -> None:
        outer, branches = self._block, [Block(), Block()]
        results = [self._like(result) for result in op.results]
        for region, branch in zip(op.regions, branches, strict=True):
            for value, result in zip(self.convert(region.block, branch), results, strict=True):
                self.copy(value, result)
            branch.add_op(scf.YieldOp())
        self.views.update(zip(op.results, results, strict=True))
        self._block, self._source = outer, op
        self.emit(scf.IfOp(op.cond, [], Region(branches[0]), Region(branches[1])))


def _only_user(value: SSAValue, user: Operation) -> bool:
    return value.has_one_use() and cast(Operation, value.owner).parent is user.parent


def _window(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp, whole: View, shape: tuple[int, ...]
) -> View:
    """The part of `whole` that a slice op names. `shape` may lack leading axes of size 1."""
    offset, steps, dynamic = whole.offset, list(whole.steps), iter(op.offsets)
    sizes = op.static_sizes.get_values()
    for start, size, (old, stride) in zip(
        op.static_offsets.get_values(), sizes, whole.axes, strict=True
    ):
        if start != DYNAMIC_INDEX:
            offset += start * stride
        elif (step := Step(next(dynamic), stride, old - size + 1)).stride:
            steps.append(step)
    axes = list(zip(sizes, whole.strides, strict=True))[len(sizes) - len(shape) :]
    return whole.with_axes(axes)._replace(offset=offset, steps=tuple(steps))


def _bufferize(function: func.FuncOp) -> None:
    """Results become buffers that the caller passes after the parameters."""
    old = function.body.block
    outputs = function.function_type.outputs.data
    entry = Block(arg_types=[_buffer_type(type) for type in (*old.arg_types, *outputs)])
    bufferizer = _Bufferizer(entry)
    for argument, buffer in zip(old.args, entry.args, strict=False):
        bufferizer.views[argument] = View.dense(buffer, _shape(argument))
        buffer.name_hint = argument.name_hint
    results = bufferizer.convert(old, entry)
    for result, buffer in zip(results, entry.args[len(old.args) :], strict=True):
        bufferizer.copy(result, View.dense(buffer, result.shape))
    entry.add_op(func.ReturnOp())
    function.attributes[PARAMETERS_ATTRIBUTE] = IntegerAttr(len(old.args), i64)
    function.function_type = FunctionType.from_lists(entry.arg_types, [])
    function.body.detach_block(old).drop_all_references()
    function.body.add_block(entry)
    for op in list(entry.walk(reverse=True)):
        if isinstance(op, arith.ConstantOp) and not op.result.uses:
            cast(Block, op.parent).erase_op(op)


class BufferizePass(ModulePass):
    """Turn linalg on tensors into the plan dialect, with rearrangements as strides."""

    name = "kina-bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, func.FuncOp):
                _bufferize(function)
