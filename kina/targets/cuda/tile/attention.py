"""The tile kernels of attention: one forward, one for `dq`, and one for `dk` and `dv`.

A block owns some queries, or some keys, and loops over the other axis a tile of scores at a time.
It skips what the mask hides, and leaves the mask out where it hides nothing. Since queries and keys
each have a kernel for their gradients, nothing needs an atomic.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import f16, f32, i32, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from kina.dialects import kina as k
from kina.dialects import plan
from kina.dialects.plan import View
from kina.dialects.plan.scalars import yielded
from kina.sizes import ceil_div, clamp, next_power_of_two
from kina.symbolic import all_fixed, fixed
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.tile.approximations import LOG2_E, float_constant
from kina.targets.cuda.tile.builder import Carry, TileBuilder, element_of, shape_of, tile_type
from kina.targets.cuda.tile.memory import LONGEST_AXIS, Memory, Positions, positions
from kina.targets.cuda.tile.scalars import evaluate
from kina.transforms.plan.masks import Mask

_SMALLEST_TILE = 16
"""Of any axis of a `tt.dot`."""


def has_kernel(op: k.ScoredOp, gpu: Gpu) -> bool:
    """The gradient of a bias, F64 and very wide heads are left to plain ops."""
    if not gpu.has_tiles or not isinstance(op, k.AttentionOp | k.AttentionGradientOp):
        return False
    q, key, v, result = map(k.Tensor.of, (op.q, op.k, op.v, op.result))
    dtypes = {each.dtype for each in (q, key, v, result)}
    is_half = len(dtypes) == 1 and q.dtype.itemsize == 2
    needs_more = isinstance(op, k.AttentionGradientOp) and bool(op.wrt.data)
    fits = max(fixed(q.shape[-1]), fixed(v.shape[-1])) <= (256 if is_half else 128)
    fits &= max(fixed(q.size), fixed(v.size)) < LONGEST_AXIS
    return fits and not needs_more and k.DType.F64 not in dtypes


class _Tile(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int


class _Step(NamedTuple):
    """One tile of scores, whose first axis is that of what the block owns."""

    b: TileBuilder
    first: SSAValue
    """On the other axis."""
    is_inner: bool
    """Whether all of it exists, and the mask hides none."""


def _exp(b: TileBuilder, x: SSAValue, log2_of_factor: SSAValue | float = 0) -> SSAValue:
    power = b("math.fma", x, LOG2_E, log2_of_factor) if log2_of_factor else b("mulf", x, LOG2_E)
    return b.instruction("ex2.approx.ftz.f32", power)


def _unscaled(scores: SSAValue) -> tuple[SSAValue, float]:
    """Takes off a last factor that is a small power of two, which can be applied later exactly."""
    if isinstance(op := scores.owner, Operation) and op.name == "arith.mulf":
        factor = float_constant(op.operands[1])
        if factor and factor < 1 and math.frexp(factor)[0] == 0.5:
            return op.operands[0], factor
    return scores, 1


def _largest(b: TileBuilder, scores: SSAValue) -> SSAValue:
    x, factor = _unscaled(scores)
    return b("mulf", b.reduce("maximumf", x, 1), factor)


def _minus(b: TileBuilder, scores: SSAValue, shift: SSAValue) -> SSAValue:
    x, factor = _unscaled(scores)
    return b("subf", x, shift) if factor == 1 else b("math.fma", x, factor, b("negf", shift))


def _weights(b: TileBuilder, scores: SSAValue, saved: tuple[SSAValue, SSAValue]) -> SSAValue:
    return _exp(b, _minus(b, scores, saved[0]), saved[1])


def _without_factor(pullback: Region) -> tuple[Block, float]:
    """A copy that lacks its last constant factor, which can multiply the finished sums instead."""
    body = pullback.clone().detach_block(0)
    (result,) = yielded(body)
    if isinstance(op := result.owner, arith.MulfOp | arith.DivfOp):
        number = float_constant(op.rhs)
        if number and math.isfinite(number):
            result.replace_all_uses_with(op.lhs)
            return body, number if isinstance(op, arith.MulfOp) else 1 / number
    return body, 1


def _as(b: TileBuilder, x: SSAValue, type: Attribute) -> SSAValue:
    return x if element_of(x) == type else b.convert("extf" if type == f32 else "truncf", x, type)


def _zeros(b: TileBuilder, rows: int, columns: int) -> SSAValue:
    return b.constant(0, tile_type(f32, (rows, columns)))


def _padded_features(view: View) -> int:
    return max(next_power_of_two(fixed(view.shape[-1])), _SMALLEST_TILE)


class _Scored(ABC):
    """What the three kernels share. `_heads` is the head, and the one within its group."""

    owns_keys = False

    def __init__(self, op: plan.ScoredOp, gpu: Gpu):
        self._op, self._mask = op, Mask(op)
        *heads, queries, keys = all_fixed(op.score_shape)
        shared = [axis for axis, size in enumerate(heads) if op.k.shape[axis] != size]
        self._order = [*(axis for axis in range(len(heads)) if axis not in shared), *shared]
        self._group = [heads[axis] for axis in shared]
        self._own, self._other = (keys, queries) if self.owns_keys else (queries, keys)
        types = {plan.element_of(view.buffer) for view in (op.q, op.k, op.v, op.result)}
        self._type = types.pop() if len(types) == 1 else f32
        self._features = _padded_features(op.q), _padded_features(op.v)

        tile = self._choose_tile(max(self._features), gpu)
        own, other = (
            clamp(next_power_of_two(size), _SMALLEST_TILE, most)
            for size, most in zip((self._own, self._other), tile, strict=False)
        )
        self._tile, self.warps, self.stages = tile._replace(own=own, other=other), *tile[2:]
        self._blocks_of_a_head = ceil_div(self._own, own)
        count = math.prod(all_fixed(op.k.shape[:-2]) if self.owns_keys else heads)
        self.blocks = count * self._blocks_of_a_head

    def _choose_tile(self, features: int, gpu: Gpu) -> _Tile:
        if self._type == f32:  # there are no tensor cores for it
            return _Tile(32, 16 if features > 64 else 32, 8 if features > 32 else 4, 2)
        if features > 128:
            return _Tile(32, 32, 8, 2)
        return self._tile_on_tensor_cores(features, gpu)

    @abstractmethod
    def _tile_on_tensor_cores(self, features: int, gpu: Gpu) -> _Tile:
        """The fastest of those timed on an H200, with 64 features."""

    @abstractmethod
    def _emit(self, b: TileBuilder, first: SSAValue) -> None:
        """The work on what starts at `first`."""

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        self._memory, count = memory, self._blocks_of_a_head
        head, place = b("divsi", block, count), b("remsi", block, count)
        if self.owns_keys:
            self._select_head(head, b.constant(0))
        else:
            group = math.prod(self._group)
            self._select_head(b("divsi", head, group), b("remsi", head, group))
            place = b("subi", count - 1, place)  # under a causal mask, the longest start first
        self._emit(b, b("muli", place, self._tile.own))

    def _select_head(self, head: SSAValue, within: SSAValue) -> None:
        rank = len(self._order) - len(self._group)
        self._heads = Positions(rank, head), Positions(len(self._group), within)

    def _by_heads(self, view: View) -> View:
        return view.permuted([*self._order, *range(len(self._order), len(view.shape))])

    def _own_positions(self, b: TileBuilder, first: SSAValue) -> Positions:
        return positions(b, [self._own], first, self._tile.own, 0)

    def _other_positions(self, step: _Step, axis: int) -> Positions:
        found = positions(step.b, [self._other], step.first, self._tile.other, axis)
        return found._replace(mask=None) if step.is_inner else found

    def _with_features(self, b: TileBuilder, view: View, rows: Positions) -> list[Positions]:
        return [*self._heads, rows, positions(b, view.shape[-1:], 0, _padded_features(view), 1)]

    def _load_rows(self, b: TileBuilder, view: View, rows: Positions) -> SSAValue:
        """As an operand of a product, with zeros beyond the view."""
        at = self._with_features(b, view, rows)
        shape = shape_of(rows.numbers)[0], _padded_features(view)
        x = _as(b, self._memory.load(b, self._by_heads(view), at), self._type)
        return x if shape_of(x) == shape else b.broadcast(b.select(at[-1].mask, x, 0), shape)

    def _store_rows(self, b: TileBuilder, view: View, rows: Positions, x: SSAValue) -> None:
        at, type = self._with_features(b, view, rows), plan.element_of(view.buffer)
        self._memory.store(b, self._by_heads(view), at, _as(b, x, type))

    def _load_each(self, b: TileBuilder, view: View, queries: Positions) -> SSAValue:
        return self._memory.load(b, self._by_heads(view), [*self._heads, queries])

    def _store_each(self, b: TileBuilder, view: View, queries: Positions, x: SSAValue) -> None:
        self._memory.store(b, self._by_heads(view), [*self._heads, queries], x)

    def _products(self, b: TileBuilder, own: SSAValue, other: SSAValue) -> SSAValue:
        return b.dot(own, b.transpose(other), _zeros(b, *self._tile[:2]))

    def _region(
        self, step: _Step, own: Positions, products: SSAValue
    ) -> Callable[[Block, Sequence[SSAValue], float], SSAValue]:
        """Runs a region on this tile, with more arguments and a value for what does not exist."""
        b, other = step.b, self._other_positions(step, 1)
        at = [other, own] if self.owns_keys else [own, other]
        views = map(self._by_heads, self._op.inputs)
        inputs = [self._memory.load(b, view, [*self._heads, *at]) for view in views]
        arguments, assumed = [products, *(b.opaque(each.numbers) for each in at), *inputs], {}
        if step.is_inner:
            seen = self._mask.seen
            conditions = evaluate(b, self._op.scores.block, arguments, results=list(seen))
            assumed = dict(zip(conditions, seen.values(), strict=True))

        def run(body: Block, more: Sequence[SSAValue], beyond: float) -> SSAValue:
            (x,) = evaluate(b, body, [*arguments, *more], assumed=assumed)
            return b.broadcast(b.select(other.mask, x, beyond), self._tile[:2])

        return run

    def _loop_over_tiles(
        self, b: TileBuilder, first: SSAValue, visit: Callable[[_Step, Carry], Carry], carry: Carry
    ) -> Carry:
        """Visits each tile of the other axis that may have a score that is not masked."""
        size = self._tile.other
        if self._mask.seen:
            start, inner_start, inner_stop, stop = self._visible_tiles(b, first)
        else:
            start = inner_start = 0
            inner_stop, stop = self._other // size, ceil_div(self._other, size)

        def inner(b: TileBuilder, number: SSAValue, carry: Carry) -> Carry:
            return visit(_Step(b, b("muli", number, size), True), carry)

        def edge(b: TileBuilder, count: SSAValue, carry: Carry) -> Carry:
            """The tiles on both sides of the inner ones share a loop, to keep the code short."""
            number = b("addi", count, start)
            beyond = b("addi", number, b("subi", inner_stop, inner_start))
            number = b.select(b.compare("slt", number, inner_start), number, beyond)
            return visit(_Step(b, b("muli", number, size), False), carry)

        if inner_stop != inner_start and (self._other >= size):
            carry = b.repeat(inner_start, inner_stop, 1, inner, carry)
        if isinstance(stop, int) and isinstance(inner_stop, int):
            return b.repeat(0, 1, 1, edge, carry) if stop > inner_stop else carry
        edges = b("subi", b("subi", stop, start), b("subi", inner_stop, inner_start))
        return b.repeat(0, edges, 1, edge, carry)

    def _visible_tiles(self, b: TileBuilder, first: SSAValue) -> list[SSAValue]:
        """As `Ranges`, in whole tiles."""
        last = b("minsi", b("addi", first, self._tile.own - 1), self._own - 1)
        views = {n: self._by_heads(self._op.inputs[n]) for n in self._mask.scalars}
        scalars = {n: self._memory.load(b, view, self._heads) for n, view in views.items()}
        solve = self._mask.queries if self.owns_keys else self._mask.keys
        ranges = solve(b, b.resize(first, i64), b.resize(last, i64), scalars)
        bounded = (b("minsi", b("maxsi", each, 0), self._other) for each in ranges)
        start, seen_start, seen_stop, stop = (b.resize(each, i32) for each in bounded)

        def tiles(position: SSAValue, rounding_up: bool) -> SSAValue:
            return b(
                "divsi", b("addi", position, (self._tile.other - 1) * rounding_up), self._tile.other
            )

        start, stop = tiles(start, False), tiles(stop, True)
        inner_start = b("minsi", tiles(seen_start, True), stop)
        return [start, inner_start, b("maxsi", tiles(seen_stop, False), inner_start), stop]

    def _saved(self, b: TileBuilder, queries: Positions) -> tuple[SSAValue, SSAValue]:
        """The peak of each query, and the logarithm of one over its total."""
        total = self._load_each(b, self._op.total, queries)
        logarithm = b("negf", b.instruction("lg2.approx.ftz.f32", total))
        return self._load_each(b, self._op.peak, queries), logarithm


class Attention(_Scored):
    def _tile_on_tensor_cores(self, features: int, gpu: Gpu) -> _Tile:
        # With few queries, as in decoding, a block mostly waits for keys.
        return (
            _Tile(16, 128 * 64 // max(features, 64), 4, 3)
            if self._own <= 16
            else _Tile(64, 32, 4, 3)
        )

    def _emit(self, b: TileBuilder, first: SSAValue) -> None:
        op, queries, rows = self._op, self._own_positions(b, first), self._tile.own
        q = self._load_rows(b, op.q, queries)
        # Weights that add up to less than 1 cannot overflow the sum of huge values. F16 has none.
        halvings = 0 if plan.element_of(op.v.buffer) == f16 else self._other.bit_length()

        def visit(step: _Step, carry: Carry) -> Carry:
            b, keys, (sums, old_peak, total) = step.b, self._other_positions(step, 0), carry
            products = self._products(b, q, self._load_rows(b, op.k, keys))
            scores = self._region(step, queries, products)(op.scores.block, (), -math.inf)
            peak = b("maximumf", old_peak, _largest(b, scores))
            shift = b.select(b.compare("oeq", peak, -math.inf), 0, peak)
            weights = _exp(b, _minus(b, scores, shift), -halvings)
            shrink = _exp(b, b("subf", old_peak, shift))
            total = b("math.fma", total, shrink, b.reduce("addf", weights, 1))
            v = self._load_rows(b, op.v, keys)
            return [b.dot(_as(b, weights, self._type), v, b("mulf", sums, shrink)), peak, total]

        lowest = b.constant(-math.inf, tile_type(f32, (rows, 1)))
        start = [_zeros(b, rows, self._features[1]), lowest, _zeros(b, rows, 1)]
        sums, peak, total = self._loop_over_tiles(b, first, visit, start)
        if "zero_if_masked" in op.properties:
            is_empty = b.compare("oeq", total, 0)
            sums, peak = b.select(is_empty, 0, sums), b.select(is_empty, 0, peak)
            total = b.select(is_empty, 2.0**-halvings, total)
        self._store_rows(b, op.result, queries, b("mulf", sums, b("divf", 1, total)))
        self._store_each(b, op.peak, queries, peak)
        self._store_each(b, op.total, queries, b("mulf", total, 2.0**halvings))


class QueryGradient(_Scored):
    _op: plan.QueryGradientOp

    def _tile_on_tensor_cores(self, features: int, gpu: Gpu) -> _Tile:
        return _Tile(64, 64 if features <= 64 else 32, 4, 3)

    def _emit(self, b: TileBuilder, first: SSAValue) -> None:
        op, queries = self._op, self._own_positions(b, first)
        q, result, cotangent = (
            self._load_rows(b, x, queries) for x in (op.q, op.result, op.cotangent)
        )
        delta = b.reduce("addf", b("mulf", _as(b, result, f32), _as(b, cotangent, f32)), 1)
        self._store_each(b, op.delta, queries, delta)
        saved, (pullback, factor) = self._saved(b, queries), _without_factor(op.pullback)

        def visit(step: _Step, carry: Carry) -> Carry:
            b, keys = step.b, self._other_positions(step, 0)
            key, v = self._load_rows(b, op.k, keys), self._load_rows(b, op.v, keys)
            region = self._region(step, queries, self._products(b, q, key))
            weights = _weights(b, region(op.scores.block, (), -math.inf), saved)
            of_scores = b("mulf", weights, b("subf", self._products(b, cotangent, v), delta))
            of_products = region(pullback, [of_scores], 0)
            return [b.dot(_as(b, of_products, self._type), key, carry[0])]

        (dq,) = self._loop_over_tiles(
            b, first, visit, [_zeros(b, self._tile.own, self._features[0])]
        )
        self._store_rows(b, op.dq, queries, b("mulf", dq, factor))


class KeyGradient(_Scored):
    _op: plan.KeyGradientOp
    owns_keys = True

    def _tile_on_tensor_cores(self, features: int, gpu: Gpu) -> _Tile:
        return _Tile(64, 32, 4 if features <= 64 else 8, 3)

    def _emit(self, b: TileBuilder, first: SSAValue) -> None:
        op, keys, (head, no_other) = self._op, self._own_positions(b, first), self._heads
        key, v = self._load_rows(b, op.k, keys), self._load_rows(b, op.v, keys)
        pullback, factor = _without_factor(op.pullback)

        def visit(step: _Step, carry: Carry) -> Carry:
            b, (dk, dv) = step.b, carry
            rows, queries = self._other_positions(step, 0), self._other_positions(step, 1)
            q, cotangent = self._load_rows(b, op.q, rows), self._load_rows(b, op.cotangent, rows)
            region = self._region(step, keys, self._products(b, key, q))
            weights = _weights(b, region(op.scores.block, (), -math.inf), self._saved(b, queries))
            weights = b.select(queries.mask, weights, 0)
            of_weights = self._products(b, v, cotangent)
            dv = b.dot(_as(b, weights, self._type), cotangent, dv)
            of_scores = b(
                "mulf", weights, b("subf", of_weights, self._load_each(b, op.delta, queries))
            )
            return [b.dot(_as(b, region(pullback, [of_scores], 0), self._type), q, dk), dv]

        def one_head(b: TileBuilder, within: SSAValue, carry: Carry) -> Carry:
            self._select_head(head.numbers, within)
            return self._loop_over_tiles(b, first, visit, carry)

        start = [_zeros(b, self._tile.own, features) for features in self._features]
        dk, dv = b.repeat(0, math.prod(self._group), 1, one_head, start)
        self._select_head(head.numbers, no_other.numbers)
        self._store_rows(b, op.dk, keys, b("mulf", dk, factor))
        self._store_rows(b, op.dv, keys, dv)
