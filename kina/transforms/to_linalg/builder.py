"""Builds linalg and tensor ops in place of a `kina` op."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.kina import Placement, Tensor
from kina.dialects.kina.types import upstream_shape
from kina.symbolic import Polynomial, Size, is_fixed
from kina.transforms.to_linalg.scalars import STORED
from kina.transforms.to_linalg.sizes import SizeValues

Axes = tuple[int | AffineExpr | None, ...]
"""What indexes each axis of an operand: a loop, or an expression in loops. None is position 0."""

Payload = Callable[[Builder, Sequence[SSAValue]], SSAValue]


@cache
def lowered(type: Tensor) -> TensorType[Attribute]:
    space = plan.HOST if type.placement is Placement.HOST else plan.DEVICE
    return TensorType(STORED[type.dtype], upstream_shape(type.shape), space)


@cache
def indexing_map(loops: int, axes: Axes) -> AffineMapAttr:
    indices = (
        AffineExpr.dimension(axis) if isinstance(axis, int) else axis or AffineExpr.constant(0)
        for axis in axes
    )
    return AffineMapAttr(AffineMap(loops, 0, tuple(indices)))


@cache
def iterators(loops: int, parallel: Axes) -> ArrayAttr[IteratorTypeAttr]:
    kinds = IteratorTypeAttr.reduction(), IteratorTypeAttr.parallel()
    return ArrayAttr(kinds[loop in parallel] for loop in range(loops))


@cache
def _properties(loops: int, operands: tuple[Axes, ...]) -> Mapping[str, Attribute]:
    """Those of a generic, whose last operand is its output. Most generics share them."""
    return {
        "indexing_maps": ArrayAttr(indexing_map(loops, axes) for axes in operands),
        "iterator_types": iterators(loops, operands[-1]),
        "operandSegmentSizes": DenseArrayBase.from_list(i32, [len(operands) - 1, 1]),
    }


def identity(rank: int) -> Axes:
    return tuple(range(rank))


Window = tuple[Sequence[SSAValue | Size], Sequence[Size], Sequence[int]]
"""The offsets, sizes and strides of a slice."""


def window(whole: Tensor, axis: int, start: SSAValue | Size, size: Size) -> Window:
    offsets = [start if position == axis else 0 for position in range(whole.rank)]
    sizes = [size if position == axis else old for position, old in enumerate(whole.shape)]
    return offsets, sizes, [1] * whole.rank


class LinalgBuilder(Builder):
    """An emitter whose ops carry the source location of `op`.

    Operands may still have their `kina` types, so every method is told the types that it needs.
    """

    def __init__(self, op: Operation, insert: Callable[[Operation], object], sizes: SizeValues):
        def insert_located(new: Operation) -> None:
            new.location = op.location
            insert(new)

        super().__init__(insert_located)
        self._op, self._sizes = op, sizes

    def inserting(self, insert: Callable[[Operation], object]) -> "LinalgBuilder":
        """A builder for a region of what this one makes."""
        return LinalgBuilder(self._op, insert, self._sizes)

    def index(self, size: SSAValue | Size) -> SSAValue | int:
        """With a value in place of a run-time size. Any region of the function may use it."""
        return self._sizes(size) if isinstance(size, Polynomial) else size

    def empty(self, type: Tensor) -> SSAValue:
        sizes = [self._sizes(size) for size in type.shape if isinstance(size, Polynomial)]
        return self.value("tensor.empty", sizes, lowered(type))

    def fill(self, type: Tensor, number: float) -> SSAValue:
        scalar = self.constant(number, STORED[type.dtype])
        return self.add(linalg.FillOp([scalar], [self.empty(type)], [lowered(type)])).results[0]

    def generic(
        self,
        loops: int,
        inputs: Sequence[tuple[SSAValue, Tensor, Axes]],
        output: tuple[SSAValue, Tensor, Axes],
        payload: Payload,
    ) -> SSAValue:
        """`payload` gets an element of each input, then the output's."""
        operands = [*inputs, output]
        body = Block(arg_types=[STORED[type.dtype] for _, type, _ in operands])
        body.add_op(linalg.YieldOp(payload(Builder.at_end(body), body.args)))
        generic = linalg.GenericOp.create(
            operands=[value for value, _, _ in operands],
            result_types=[lowered(output[1])],
            properties=_properties(loops, tuple(axes for _, _, axes in operands)),
            regions=[Region(body)],
        )
        return self.add(generic).results[0]

    def map(
        self, result: Tensor, inputs: Sequence[tuple[SSAValue, Tensor, Axes]], payload: Payload
    ) -> SSAValue:
        """A generic with a loop for each axis of `result`."""
        output = (self.empty(result), result, identity(result.rank))
        return self.generic(result.rank, inputs, output, payload)

    def element(self, source: SSAValue, type: Tensor, indices: Sequence[SSAValue] = ()) -> SSAValue:
        return self.value("tensor.extract", [source, *indices], STORED[type.dtype])

    def reshape(self, source: SSAValue, result: Tensor) -> SSAValue:
        if is_fixed(result.shape):
            sizes = DenseIntOrFPElementsAttr.from_list(TensorType(i64, [result.rank]), result.shape)
            shape = self.value("arith.constant", [], sizes.type, value=sizes)
        else:
            values = [self._sizes(size) for size in result.shape]
            shape = self.value("tensor.from_elements", values, TensorType(INDEX, [result.rank]))
        return self.value("tensor.reshape", [source, shape], lowered(result))

    def _slice(self, source: SSAValue, window: Window, result: Tensor) -> tensor.ExtractSliceOp:
        offsets, sizes, strides = ([self.index(each) for each in part] for part in window)
        return tensor.ExtractSliceOp(source, offsets, sizes, strides, lowered(result))

    def extract(self, source: SSAValue, window: Window, result: Tensor) -> SSAValue:
        return self.add(self._slice(source, window, result)).result

    def insert(self, part: SSAValue, into: SSAValue, window: Window, result: Tensor) -> SSAValue:
        # The two slice ops spell their windows alike, and this one has no such constructor.
        model = self._slice(into, window, result)
        properties, offsets, sizes = dict(model.properties), list(model.offsets), list(model.sizes)
        model.erase()
        del properties["operandSegmentSizes"]
        op = tensor.InsertSliceOp(
            operands=[part, into, offsets, sizes, []],
            result_types=[lowered(result)],
            properties=properties,
        )
        return self.add(op).result
