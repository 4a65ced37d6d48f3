"""Which products have rows or sums so short that they are best run without packing."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Attribute

from kina.dialects import plan
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import identity_body, replace_body
from kina.sizes import CACHE_LINE_BYTES, ceil_div
from kina.symbolic import at_most, fixed, is_fixed, typical
from kina.targets.cpu.gemm.byte_formats import byte_operands
from kina.targets.cpu.gemm.operands import Operand
from kina.targets.cpu.small.elements import has_bf16
from kina.transforms.plan.estimates import operations_of
from kina.transforms.plan.rewriting import allocate, insert_before

_MOST_COLUMNS: dict[Attribute, int] = {f32: 31, f64: 24}
"""With more, the tiles of `gemm.c` are full enough to be as fast."""
FEW_ROWS = 32
"""A kernel takes this many rows of a matrix at once, and its loop runs over the batch."""
_MOST_DEPTH = 2048
"""A longer sum is taken in parts, for accuracy and for threads."""
_MOST_STRIDED_DEPTH = 16
"""Where the vectors could run along k, a longer sum is faster as dot products."""
_MOST_SHALLOW_DEPTH, _MOST_SHALLOW_BYTES = 32, 1 << 19
"""With so short a sum, long rows repay no packing either, if the right operand fits in cache."""
_MOST_EPILOGUE_OPERATIONS, _MOST_SHALLOW_OPERATIONS = 96, 12
"""The epilogue is written out for each row in flight, and for long rows more than once."""
_MOST_SCALAR_OPERATIONS = 4
"""Of the prologue of the left operand, which is evaluated one element at a time."""


class _Oriented(NamedTuple):
    """A contraction or its transpose. Each view ends with its rows and its columns."""

    op: ContractOp
    is_transposed: bool

    def _views(self, views: Sequence[View]) -> list[View]:
        *batch, rows, columns = range(len(self.op.outputs[0].shape))
        return [v.permuted([*batch, columns, rows]) if self.is_transposed else v for v in views]

    @property
    def operands(self) -> tuple[list[View], list[View]]:
        left, right = self._views(self.op.lhs), self._views(self.op.rhs)
        return (right, left) if self.is_transposed else (left, right)

    def cost(self) -> float | None:
        """About how many instructions a matrix takes, or None if `gemm.c` should run it."""
        op, (left, right) = self.op, self.operands
        results = self._views([*op.inputs, *op.outputs])
        (m, k), n = left[0].shape[-2:], right[0].shape[-1]
        prologue = op.rhs_body if self.is_transposed else op.lhs_body
        if not is_fixed((n, k)) or operations_of(prologue.block) > _MOST_SCALAR_OPERATIONS:
            return None
        n, k, has_few_rows = fixed(n), fixed(k), at_most(m, FEW_ROWS)
        itemsize, epilogue = 8 if op.accumulator == f64 else 4, operations_of(op.epilogue.block)
        if n == 0 or not 0 < k <= _MOST_DEPTH or epilogue > _MOST_EPILOGUE_OPERATIONS:
            return None
        if not has_few_rows and not are_rows_contiguous(results[len(op.inputs) :]):
            return None
        if n > _MOST_COLUMNS[op.accumulator]:
            is_shallow = k <= _MOST_SHALLOW_DEPTH and k * n * itemsize <= _MOST_SHALLOW_BYTES
            is_plain = are_rows_contiguous([*right, *results]) and len(right) == 1
            if not is_shallow or not is_plain or epilogue > _MOST_SHALLOW_OPERATIONS:
                return None
        has_dots = n == 1 or (has_few_rows and not are_rows_contiguous(right))
        if has_dots and k > _MOST_STRIDED_DEPTH:
            return None
        if n == 1 and not has_few_rows and any(view.strides[-2] == 1 for view in left):
            return None
        vectors = ceil_div(n * itemsize, CACHE_LINE_BYTES)

        def of_a_row(views: Sequence[View]) -> int:
            return sum(vectors if are_rows_contiguous([view]) else n for view in views)

        each_row = k * max(vectors, len(left)) + of_a_row(results)
        return typical(m) * each_row + k * of_a_row(right)


def are_rows_contiguous(views: Sequence[View]) -> bool:
    return all(view.strides[-1] in (0, 1) for view in views)


def _is_plain(op: ContractOp) -> bool:
    """Whether it is a batch of matrices of floats, each with strides that are fixed."""
    return (
        op.accumulator in _MOST_COLUMNS
        and op.ranks.data[1:] == (1, 1, 1)
        and all(is_fixed(view.strides[-2:]) for view in op.views)
        and not any(has_bf16(region.block) for region in op.regions)
    )


def _cost(op: ContractOp, is_transposed: bool) -> float | None:
    cost = _Oriented(op, is_transposed).cost() if _is_plain(op) else None
    return None if cost is None or byte_operands(*Operand.both(op)) else cost


def is_small_product(op: ContractOp) -> bool:
    """As it stands."""
    return _cost(op, is_transposed=False) is not None


def is_smaller_transposed(op: ContractOp) -> bool:
    as_given, swapped = _cost(op, is_transposed=False), _cost(op, is_transposed=True)
    return swapped is not None and (as_given is None or swapped < as_given)


def store_right_operand(op: ContractOp) -> None:
    """If many rows read it, and it is computed or its rows are not contiguous, it is made once."""
    views, body = op.rhs, op.rhs_body.block
    is_ready = are_rows_contiguous(views) and operations_of(body) <= 1
    if is_ready or at_most(op.loops.rows[0], FEW_ROWS):
        return
    axes = range(len(views[0].shape))
    moving = [axis for axis in axes if axis in axes[-2:] or any(v.strides[axis] for v in views)]
    sources = [view.permuted(moving) for view in views]
    stored = allocate(op, op.accumulator, sources[0].shape, op.outputs[0])
    nest = NestOp.of(sources, [stored], op.rhs_body.clone().detach_block(0))
    insert_before(op, plan.KernelOp([nest], 0))
    strides = dict(zip(moving, stored.strides, strict=True))
    op.rhs = [stored.with_axes((n, strides.get(a, 0)) for a, n in enumerate(views[0].shape))]
    replace_body(op.rhs_body, identity_body(op.accumulator))
