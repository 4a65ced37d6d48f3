"""The state of bufferization: the view of each tensor, and where new ops go."""

from collections.abc import Sequence
from typing import TypeVar, cast

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    PackableType,
    StringAttr,
    TensorType,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import DiagnosticException

from kina.dialects import plan
from kina.dialects.builder import constant_of
from kina.dialects.kina import Shape
from kina.dialects.plan import View
from kina.symbolic import Size, product
from kina.transforms.to_linalg.marks import filled_in, marked_shapes

OpT = TypeVar("OpT", bound=Operation)


def tensor_type(type: Attribute) -> TensorType[Attribute]:
    return cast(TensorType[Attribute], type)


def size_in(index: SSAValue) -> Size:
    """The ops that work out run-time sizes come first, so they have been converted."""
    if isinstance(index.owner, plan.SizeOp):
        return index.owner.size.data
    if (number := constant_of(index)) is None:
        raise DiagnosticException("cannot bufferize a size that depends on more than the shapes")
    return int(number)


def fill_value(value: SSAValue) -> FloatAttr | IntegerAttr | None:
    """The constant in every element of `value`, if it is a `linalg.fill` of one."""
    if isinstance(fill := value.owner, linalg.FillOp):
        scalar = fill.inputs[0].owner
        if isinstance(scalar, arith.ConstantOp):
            return cast(FloatAttr | IntegerAttr, scalar.value)
    return None


class Buffers:
    def __init__(self, entry: Block):
        self.views: dict[SSAValue, View] = {}
        self._entry = self.block = entry
        self.source: Operation | None = None
        """The op that is being converted, whose location the new ones take."""
        self._positions: SSAValue | None = None

    def emit(self, op: OpT) -> OpT:
        if self.source is not None:
            op.location = self.source.location
        self.block.add_op(op)
        return op

    def allocate(self, element: Attribute, shape: Sequence[Size], space: Attribute) -> View:
        alloc = self.emit(plan.AllocOp.of(element, product(shape), space))
        return View.dense(alloc.buffer, shape)

    def shape_of(self, value: SSAValue) -> Shape:
        shape = tensor_type(value.type).get_shape()
        if DYNAMIC_INDEX not in shape:
            return shape
        if value in self.views:
            return self.views[value].shape
        result = cast(OpResult, value)
        match op := result.op:
            case tensor.EmptyOp():
                return filled_in(shape, map(size_in, op.dynamic_sizes))
            case tensor.ReshapeOp() if isinstance(op.shape.owner, tensor.FromElementsOp):
                return tuple(map(size_in, op.shape.owner.elements))
            case tensor.InsertSliceOp():
                return self.shape_of(op.dest)
            case linalg.GenericOp() | linalg.FillOp() | linalg.CopyOp():
                return self.shape_of(op.operands[-1])
            case _:
                return marked_shapes(op, op.result_types)[result.index]

    def operands_of(self, call: Operation) -> list[View]:
        """Those that are tensors. The definition of a composite may take sizes too."""
        return [self.view(x) for x in call.operands if isinstance(x.type, TensorType)]

    def like(self, value: SSAValue) -> View:
        """A new buffer for a tensor of that type."""
        type = tensor_type(value.type)
        return self.allocate(type.element_type, self.shape_of(value), type.encoding)

    def copy(self, source: View, target: View) -> View:
        if target.size:
            self.emit(plan.CopyOp.on(source.squeezed(), target.squeezed()))
        return target

    def duplicate(self, view: View) -> View:
        element, space = plan.element_of(view.buffer), plan.space_of(view.buffer)
        return self.copy(view, self.allocate(element, view.shape, space))

    def reshaped(self, view: View, shape: Sequence[Size]) -> View:
        return view.reshaped(shape) or View.dense(self.duplicate(view).buffer, shape)

    def positions(self) -> SSAValue:
        if self._positions is None:
            self._positions = self._at_entry(plan.PositionsOp())
        return self._positions

    def view(self, value: SSAValue) -> View:
        # Most fills and empties only stand for the outputs of a generic, and never get a buffer.
        if value not in self.views:
            owner, shape = value.owner, self.shape_of(value)
            if (number := fill_value(value)) is not None:
                contents = cast(PackableType[float], number.type).pack([number.value.data])
                splat = View(self._constant(value, 1, contents), shape, (0,) * len(shape))
                self.views[value] = splat
            elif isinstance(owner, arith.ConstantOp):
                dense = cast(DenseIntOrFPElementsAttr, owner.value)
                buffer = self._constant(value, len(dense), dense.data.data)
                self.views[value] = View.dense(buffer, shape)
            else:
                return self.like(value)
        return self.views[value]

    def _constant(self, like: SSAValue, size: int, contents: bytes) -> SSAValue:
        type, text = tensor_type(like.type), StringAttr(contents.hex())
        types = [plan.buffer_type(type.element_type, size, type.encoding)]
        return self._at_entry(plan.ConstantOp(result_types=types, properties={"contents": text}))

    def _at_entry(self, op: Operation) -> SSAValue:
        Rewriter.insert_op(op, InsertPoint.at_start(self._entry))
        return op.results[0]
