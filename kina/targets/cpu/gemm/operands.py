"""The operands of a contraction, and which narrow instructions their regions allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import bf16, f16, f32, i8
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.builder import constant_of
from kina.dialects.plan import ContractOp, View
from kina.dialects.plan.scalars import is_identity, yielded
from kina.symbolic import Size, at_most, fixed, is_fixed, product
from kina.targets.cpu.gemm.tables import Storage
from kina.targets.cpu.gemm.tabulate import Array, tabulate
from kina.transforms.editing import reachable

_MOST_PATTERN = 256
"""Steps of k over which the unpacking of a byte may vary, which bounds the size of a table."""


_HALVES: dict[Attribute, Storage] = {bf16: Storage.BF16, f16: Storage.F16}


class Operand(NamedTuple):
    """A or B, with its elementwise work. The axes are the batch's, its rows or columns, and k."""

    views: list[View]
    body: Block
    batch_rank: int
    index_rank: int

    @staticmethod
    def both(op: ContractOp) -> "tuple[Operand, Operand]":
        batch, rows, columns, reduction = op.ranks.data
        split = batch + reduction
        order = [*range(batch), *range(split, split + columns), *range(batch, split)]
        rhs = [view.permuted(order) for view in op.rhs]
        return Operand(op.lhs, op.lhs_body.block, batch, rows), Operand(
            rhs, op.rhs_body.block, batch, columns
        )

    @property
    def first_k_axis(self) -> int:
        return self.batch_rank + self.index_rank

    @property
    def extent(self) -> Size:
        """The count of its rows or columns."""
        return product(self.views[0].shape[self.batch_rank : self.first_k_axis])

    @property
    def value(self) -> SSAValue:
        return yielded(self.body)[0]

    def matrix(self, view: View) -> View | None:
        """One of its views with one axis of indices and one of k, if strides can say so."""
        shape = view.shape
        return view.reshaped(
            [*shape[: self.batch_rank], self.extent, product(shape[self.first_k_axis :])]
        )

    def plain(self) -> View | None:
        """The matrix, if the operand is just one."""
        return self.matrix(self.views[0]) if is_identity(self.body) else None

    def stored(self) -> tuple[View, Storage]:
        """The matrix that kernels could read in place, and what it holds."""
        if matrix := self.plain():
            return matrix, Storage.ACCUMULATOR_TYPE
        if half := widened_half(self, self.value):
            matrix = self.matrix(half[0])
            if matrix and matrix.strides[-1] == 1:
                return matrix, half[1]
        view = self.views[0]
        return view.with_axes([(1, 0)] * (self.batch_rank + 2)), Storage.NOTHING


def result_matrix(op: ContractOp, view: View) -> View | None:
    """An output with one axis of rows and one of columns, if strides can say so."""
    return view.reshaped([*op.loops.batch, *op.loops.sizes[1:3]])


def widened_half(operand: Operand, value: SSAValue) -> tuple[View, Storage] | None:
    """The view whose half type `value` holds in F32."""
    op = value.owner
    if isinstance(op, arith.ExtFOp) and isinstance(op.input, BlockArgument) and value.type == f32:
        storage = _HALVES.get(op.input.type)
        return (operand.views[op.input.index], storage) if storage else None
    return None


def _sources(value: SSAValue) -> set[BlockArgument]:
    seen = reachable([value], lambda x: x.owner.operands if isinstance(x.owner, Operation) else ())
    return {each for each in seen if isinstance(each, BlockArgument)}


def over_bytes(operand: Operand, value: SSAValue) -> tuple[View, Array] | None:
    """If `value` is made of one byte and of iotas along k: the byte's view, and a table.

    The table has the axes of k, with size 1 where they change nothing, and then one of 256 bytes.
    """
    arguments: dict[SSAValue, Array] = {}
    stored: list[View] = []
    for argument in _sources(value):
        view = operand.views[argument.index]
        axes, outer = view.axes[operand.first_k_axis :], view.strides[: operand.first_k_axis]
        is_small = has_fixed_offsets(axes) and at_most(
            product(size for size, stride in axes if stride), _MOST_PATTERN
        )
        if (
            is_small
            and not any(outer)
            and not view.dynamic
            and (known := _contents(view)) is not None
        ):
            arguments[argument] = known[(0,) * operand.first_k_axis][..., None]
        elif argument.type == i8:
            arguments[argument] = np.arange(256).reshape([*(1 for _ in axes), -1])
            stored.append(view)
    table = tabulate(value, arguments) if len(stored) == 1 else None
    return None if table is None else (stored[0], table)


def has_fixed_offsets(axes: Sequence[tuple[Size, Size]]) -> bool:
    return all(is_fixed((size, stride)) for size, stride in axes if stride)


def offsets_of(axes: Sequence[tuple[Size, Size]]) -> Array:
    """The offset of each element. An axis whose stride is 0 gets size 1."""
    steps = (np.arange(fixed(size) if stride else 1) * fixed(stride) for size, stride in axes)
    return sum(np.ix_(*steps), start=np.zeros([1] * len(axes), np.int64))


def _contents(view: View) -> Array | None:
    """The elements of a view of iotas or of constant integers."""
    if not isinstance(view.offset, int):
        return None
    positions = view.offset + offsets_of(view.axes)
    if plan.is_positions(view.buffer):
        return positions
    if (
        isinstance(op := view.buffer.owner, plan.ConstantOp)
        and str(plan.element_of(op.buffer))[0] == "i"
    ):
        data = bytes.fromhex(op.contents.data)
        return np.frombuffer(data, f"<i{plan.itemsize(view.buffer)}")[positions]
    return None


def is_exact_in_bf16(operand: Operand, value: SSAValue | None = None) -> bool:
    """Whether the low half of every element is 0, but for what falls below 2⁻¹²⁶."""
    value = value or operand.value
    match op := value.owner:
        case arith.ExtFOp():
            return op.input.type == bf16
        case arith.NegfOp() | arith.MaximumfOp() | arith.MinimumfOp():
            return all(is_exact_in_bf16(operand, x) for x in op.operands)
        case arith.SelectOp():
            return is_exact_in_bf16(operand, op.lhs) and is_exact_in_bf16(operand, op.rhs)
        case arith.MulfOp():
            for factor, other in (op.lhs, op.rhs), (op.rhs, op.lhs):
                if (number := constant_of(factor)) and abs(math.frexp(number)[0]) == 0.5:
                    return is_exact_in_bf16(operand, other)
        case _:
            pass
    found = over_bytes(operand, value)
    table = found[1] if found else tabulate(value, {})
    return table is not None and not (table.view(np.uint32) & 0xFFFF).any()


def is_exact_in_i16(operand: Operand) -> bool:
    found = over_bytes(operand, operand.value)
    return found is not None and bool((found[1] == found[1].astype(np.int16)).all())
