"""The pattern that finds a product, a softmax and a second product, and makes them one op."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from kina import symbolic
from kina.dialects import kina as k
from kina.symbolic import Size
from kina.transforms.attention import softmax
from kina.transforms.attention.axes import (
    Axis,
    Digit,
    Indexed,
    Role,
    batch_axes,
    common_batch,
    whole,
)
from kina.transforms.attention.scores import MOST_OPS, ScoreRegion, products_behind, smallest
from kina.transforms.editing import joint_shape
from kina.transforms.terms import Terms

HasKernel = Callable[[k.ScoredOp], bool]
"""Whether the target runs this op whole, and gains by it."""

_VIEWS = (k.BroadcastOp, k.ReshapeOp, k.TransposeOp)


class _WeightedSum(NamedTuple):
    """A softmax and the product after it. `result` is that product, or its quotient."""

    softmax: softmax.Softmax
    product: k.MatmulOp
    v: Indexed
    result: Indexed
    sizes: dict[Role, Size]


def _weighted_sums(product: k.MatmulOp) -> Iterator[_WeightedSum]:
    """The weights are the left operand, or else the right one, transposed."""
    *leading, rows, columns = product.type.shape
    batch, n = batch_axes(tuple(leading)), k.Tensor.of(product.lhs).shape[-1]
    for order, (t, e) in (1, (rows, columns)), (-1, (columns, rows)):
        sizes = {Role.QUERY: t, Role.KEY: n, Role.FEATURE: e}
        query, key, feature = (whole(*pair) for pair in sizes.items())
        left, right = (product.lhs, product.rhs)[::order]
        weights = Indexed(left, (*batch, *(query, key)[::order]))
        v = Indexed(right, (*batch, *(key, feature)[::order]))
        result = Indexed(product.result, (*batch, *(query, feature)[::order]))
        if found := softmax.of_weights(weights):
            yield _WeightedSum(found, product, v, result, sizes)
        elif (divided := _divided(result)) and (found := softmax.of_quotient(weights, divided[1])):
            yield _WeightedSum(found, product, v, divided[0], sizes)


def _divided(indexed: Indexed) -> tuple[Indexed, Indexed] | None:
    """The quotient that is the only use of `indexed`, perhaps widened, and its divisor."""
    user = indexed.value.get_user_of_unique_use()
    if isinstance(user, k.CastOp) and not user.type.dtype.is_half:
        user = user.result.get_user_of_unique_use()
    if not isinstance(user, k.MulOp | k.DivOp):
        return None
    parts = softmax.quotient(result := indexed.beside(user.result))
    return (result, parts[1]) if parts and parts[0] == indexed else None


def _ops_between(first: Operation, second: k.MatmulOp, last: Operation) -> set[Operation] | None:
    """The ops that depend on `first`, up to `last`. None if the scores are needed elsewhere."""
    found, pending = {first, last}, [first]
    while pending:
        for user in {use.operation for use in pending.pop().results[0].uses} - found:
            fuses = user is second or isinstance(user, (*_VIEWS, k.ElementwiseOp, k.ReduceOp))
            if not fuses or user.parent is not last.parent or len(found) > 2 * MOST_OPS:
                return None
            found.add(user)
            pending.append(user)
    return found


def _q_and_k(product: Indexed, sizes: dict[Role, Size]) -> tuple[Indexed, Indexed] | None:
    op = product.value.owner
    assert isinstance(op, k.MatmulOp)
    *batch, rows, columns = product.axes
    feature = whole(Role.FEATURE, k.Tensor.of(op.lhs).shape[-1])
    q_and_k = Indexed(op.lhs, (*batch, rows, feature)), Indexed(op.rhs, (*batch, feature, columns))
    positions: list[Axis] = [whole(role, sizes[role]) for role in (Role.QUERY, Role.KEY)]
    if [rows, columns] == positions:
        return q_and_k
    return (q_and_k[1], q_and_k[0]) if [columns, rows] == positions else None


def _fused(found: _WeightedSum, product: Indexed) -> list[Operation] | None:
    """The ops that take the place of `found.result`. The last one gives it."""
    first, last, scores = product.value.owner, found.result.value.owner, found.softmax.scores
    assert isinstance(first, k.MatmulOp) and isinstance(last, k.TensorOp)
    on_path, q_and_k = _ops_between(first, found.product, last), _q_and_k(product, found.sizes)
    types = [first.type, last.type, k.Tensor.of(scores.value)]
    if not on_path or not q_and_k or len({x.dtype is k.DType.F64 for x in types}) > 1:
        return None
    if first.type.size * found.sizes[Role.FEATURE] != last.type.size * found.sizes[Role.KEY]:
        return None  # the product is broadcast, and would be worked out many times
    region = ScoreRegion(scores, first.type, product, on_path)
    q, keys, v = (x.behind_casts(rounding=False) for x in (*q_and_k, found.v))
    operands = [q, keys, v, *region.inputs]
    batch = common_batch([*operands, found.result], symbolic.product(last.type.shape[:-2]))
    if batch is None or any(operand.value.owner in on_path for operand in operands):
        return None

    emit = Terms(end := k.YieldOp(), last.location)
    block = Block([end])
    query, key, e = (Digit(*pair) for pair in found.sizes.items())
    d = Digit(Role.FEATURE, k.Tensor.of(first.lhs).shape[-1])
    shape = tuple(digit.size for digit in (*batch, query, d))
    queries = q.arranged([*batch, query, d], emit).broadcast(shape)
    cache = keys.arranged([*batch, key, d], emit), v.arranged([*batch, key, e], emit)
    heads = joint_shape(x.type.shape[:-2] for x in cache)
    values = [x.broadcast((*heads, key.size, y.size)) for x, y in zip(cache, (d, e), strict=True)]
    inputs = [smallest(x, emit).arranged([*batch, query, key], emit) for x in region.inputs]
    arguments, zeros = [x.value for x in (queries, *values, *inputs)], found.softmax.zero_if_masked
    emit.insert(op := k.AttentionOp(arguments, region.block, last.type.dtype, zeros))
    is_transposed = found.result.axes[-2:] != (whole(*query[:2]), whole(*e[:2]))
    result = emit.term(op.result)
    (result.transpose() if is_transposed else result).reshape(last.type.shape)
    return [block.detach_op(op) for op in list(block.ops)[:-1]]


@dataclass
class RecogniseAttention(RewritePattern):
    """The ops that it replaces are left for dead code elimination."""

    has_kernel: HasKernel

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: k.MatmulOp, rewriter: PatternRewriter, /) -> None:
        if not op.type.dtype.is_float or any(k.Tensor.of(x).size == 0 for x in op.operands):
            return
        for found in _weighted_sums(op):
            for product in products_behind(found.softmax.scores):
                if (ops := _fused(found, product)) and self._replace(found.result, ops, rewriter):
                    return

    def _replace(self, result: Indexed, ops: list[Operation], rewriter: PatternRewriter) -> bool:
        last = result.value.owner
        assert isinstance(last, Operation)
        if not all(self.has_kernel(op) for op in ops if isinstance(op, k.ScoredOp)):
            for op in reversed(ops):
                op.erase()
            return False
        for op in (inner for outer in ops for inner in outer.walk()):
            op.location = last.location
        rewriter.replace(last, ops, ops[-1].results[:1])
        return True
