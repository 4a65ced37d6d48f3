"""Built-ins that combine many elements into one."""

from collections.abc import Callable, Sequence
from functools import partial

from kina import limits
from kina.dialects import kina as k
from kina.dialects.kina import DType
from kina.dialects.kina.types import BOOL, FLOATS, MULTIPLIABLE, NUMERIC
from kina.frontend.builtins.compose import (
    applied,
    concatenated,
    converted,
    promoted,
    reduced,
    reshaped,
    sliced,
    transposed,
    widened,
    with_axis_as,
)
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.block import Region
from kina.frontend.elaborate.describe import blame, quoted, require_same, show
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Size, minimum, product

_UNROLLED_LEVELS = 4


def axes_of(x: Arg, axis: Arg | None) -> list[int]:
    rank = expect.tensor(x).type.rank
    if axis is None:
        return list(range(rank))
    listed = expect.items(axis) if isinstance(axis.value, v.List | v.Tuple) else [axis]
    axes = sorted(expect.axis(item, x, rank) for item in listed)
    if len(set(axes)) < len(axes):
        raise blame(axis, Code.AXIS, f"{show(axis.value)} repeats an axis", "name each once", x)
    return axes


def _require_elements(site: Site, x: Arg, axes: Sequence[int]) -> None:
    def empty(axis: int) -> Failure:
        message = f"`{site.name}` has no value over axis {axis}, which is empty"
        return blame(x, Code.EMPTY_REDUCTION, message, "guard it with `if size(x) > 0`")

    for axis in axes:
        site.require(partial(empty, axis), expect.tensor(x).type.shape[axis] - 1)


def _kept(site: Site, result: Var, of: Var, axes: Sequence[int], keepdims: Arg | None) -> Var:
    if keepdims is None or not expect.boolean(keepdims):
        return result
    return reshaped(site, result, [1 if i in axes else n for i, n in enumerate(of.type.shape)])


def _reduction(op: type[k.ReduceOp]) -> Callable[..., Value]:
    def run(site: Site, x: Arg, axis: Arg | None = None, keepdims: Arg | None = None) -> Value:
        is_pair = v.is_number(x.value) or (axis and isinstance(axis.value, Var | float))
        if op is not k.SumOp and axis and is_pair:
            message = f"`{site.name}` reduces a tensor along an axis"
            help = f"to compare two values, write `{site.name}imum(a, b)`"
            raise Failure.at(site.span, Code.WRONG_KIND, message, help)
        var, axes = site.tensor(x, NUMERIC), axes_of(x, axis)
        if not op.TAKES_EMPTY:
            _require_elements(site, x, axes)
        if op is k.SumOp:
            var = promoted(site, var)
        return _kept(site, reduced(site, op, var, axes), var, axes, keepdims)

    return run


def mean(site: Site, x: Arg, axis: Arg | None = None, keepdims: Arg | None = None) -> Value:
    var, axes = site.tensor(x, FLOATS), axes_of(x, axis)
    dtype = var.type.dtype
    # A half type could overflow in the sum, and holds few counts exactly.
    total = reduced(site, k.SumOp, widened(site, var), axes)
    count = product(var.type.shape[axis] for axis in axes)
    result = converted(site, applied(site, k.DivOp, total, count), dtype)
    return _kept(site, result, var, axes, keepdims)


def prod(site: Site, x: Arg, axis: Arg | None = None, keepdims: Arg | None = None) -> Value:
    """A tree of multiplications, whose derivatives divide by nothing and so are right at zeros.

    Neighbours are paired, so each partial product is that of a run of the factors.
    """
    var, axes = promoted(site, site.tensor(x, NUMERIC)), axes_of(x, axis)
    shape, count = var.type.without(axes).shape, product(var.type.shape[i] for i in axes)
    if count == 0:
        return _kept(site, site.full(var.type.with_shape(shape), 1), var, axes, keepdims)
    along, others = min(axes, default=0), [i for i in range(var.type.rank) if i not in axes]
    grouped = transposed(site, widened(site, var), [*others[:along], *axes, *others[along:]])
    factors = reshaped(site, grouped, [product(shape[:along]), count, product(shape[along:])])
    if isinstance(count, int):
        total = _unrolled_tree(site, factors, count)
    else:
        total = _looped_tree(site, factors, count)
    result = converted(site, reshaped(site, total, shape), var.type.dtype)
    return _kept(site, result, var, axes, keepdims)


def _paired(site: Site, factors: Var, count: Size) -> Var:
    """The products of the first `count` pairs along axis 1."""
    pairs = with_axis_as(site, sliced(site, factors, 1, 0, 2 * count), 1, [count, 2])
    left, right = (with_axis_as(site, sliced(site, pairs, 2, n, 1), 2, []) for n in (0, 1))
    return applied(site, k.MulOp, left, right)


def _unrolled_tree(site: Site, factors: Var, count: int) -> Var:
    unpaired: list[Var] = []
    while count > 1:
        if count % 2:
            unpaired.append(sliced(site, factors, 1, count - 1, 1))
        count //= 2
        factors = _paired(site, factors, count)
    for factor in reversed(unpaired):
        factors = applied(site, k.MulOp, factors, factor)
    return factors


def _looped_tree(site: Site, factors: Var, count: Size) -> Var:
    """For a run-time count. A loop's carry cannot shrink, so the widest levels are unrolled."""

    def padded(x: Var, length: Size) -> Var:
        ones = site.full(x.type.with_size(1, length - x.type.shape[1]), 1)
        return concatenated(site, [x, ones], 1)

    pairs = count // (2 << _UNROLLED_LEVELS) + 1
    factors = padded(factors, pairs * (2 << _UNROLLED_LEVELS))
    for level in range(_UNROLLED_LEVELS, 0, -1):
        factors = _paired(site, factors, pairs * (1 << level))
    carry = Var(factors.type, site.span)
    with site.ctx.new_block() as body:
        following = padded(_paired(site, carry, pairs), 2 * pairs)
    levels = minimum(pairs, limits.TENSOR_BYTES.bit_length() - _UNROLLED_LEVELS)
    region = Region([carry], body, [following])
    (last,) = site.ctx.emit_regions(
        site.span, k.ScanOp, [factors], region, length=levels, carried=1
    )
    return sliced(site, last, 1, 0, 1)


def _logical(op: type[k.ReduceOp], of_nothing: bool) -> Callable[..., Value]:
    def run(site: Site, x: Arg, axis: Arg | None = None, keepdims: Arg | None = None) -> Value:
        var, axes = site.tensor(x, BOOL), axes_of(x, axis)
        if var.type.size == 0:
            result = site.full(var.type.without(axes), of_nothing)
        elif not all(site.ctx.facts.holds(var.type.shape[axis] - 1) for axis in axes):
            # An axis may be empty, so count the elements that would decide it.
            deciding = applied(site, k.NotOp, var) if of_nothing else var
            count = reduced(site, k.SumOp, converted(site, deciding, DType.I64), axes)
            result = applied(site, k.EqOp if of_nothing else k.NeOp, count, 0)
        else:
            extreme = reduced(site, op, converted(site, var, DType.I32), axes)
            result = converted(site, extreme, DType.Bool)
        return _kept(site, result, var, axes, keepdims)

    return run


def require_positions_fit(site: Site, x: Arg, axis: int) -> None:
    def too_long() -> Failure:
        message = f"the positions along axis {axis} do not fit the I32 that `{site.name}` uses"
        return blame(x, Code.TENSOR_SIZE, message, "split the axis with `reshape`")

    site.require(too_long, DType.I32.integers.stop - expect.tensor(x).type.shape[axis])


def argmax(site: Site, x: Arg, axis: Arg, keepdims: Arg | None = None) -> Value:
    var = site.tensor(x, NUMERIC)
    along = expect.axis(axis, x, var.type.rank)
    _require_elements(site, x, [along])
    require_positions_fit(site, x, along)
    return _kept(site, site.emit(k.ArgmaxOp, var, axis=along), var, [along], keepdims)


def argmin(site: Site, x: Arg, axis: Arg, keepdims: Arg | None = None) -> Value:
    var = site.tensor(x, NUMERIC)
    opposite = applied(site, k.NegOp, var)
    if var.type.dtype.is_integer:  # `-x` wraps at one end, and `-x - 1` reverses every value
        opposite = applied(site, k.SubOp, opposite, 1)
    return argmax(site, Arg(opposite, x.span), axis, keepdims)


def matmul(site: Site, a: Arg, b: Arg) -> Value:
    left, right = site.tensor(a, MULTIPLIABLE), site.tensor(b, MULTIPLIABLE)
    _require_product_shapes(a, b)
    like = Var(left.type.with_shape(right.type.shape), left.origin)
    require_same(b, Arg(like, a.span), "the operands of `matmul`")
    if right.type.rank > 2:
        return site.emit(k.MatmulOp, left, right)
    *rows, inner = left.type.shape
    matrix = reshaped(site, left, [product(rows), inner])
    return with_axis_as(site, site.emit(k.MatmulOp, matrix, right), 0, rows)


def _require_product_shapes(a: Arg, b: Arg) -> None:
    left, right = expect.tensor(a).type.shape, expect.tensor(b).type.shape
    help = "`matmul` takes `[..b, m, k]` by `[..b, k, n]`, or `[..b, k]` by `[k, n]`"
    if not left or len(right) < 2:
        reason = "an operand has too few axes"
        if len(right) == 1:
            help += f": make a column with `{quoted(b.span)}.reshape([{right[0]}, 1])`"
    elif len(right) > 2 and (len(left) != len(right) or left[:-2] != right[:-2]):
        reason = f"the batch axes differ, {list(left[:-2])} against {list(right[:-2])}"
        help += ": `broadcast` the batch axes"
    elif left[-1] != right[-2]:
        reason = f"axis -1 of the left is {left[-1]}, but axis -2 of the right is {right[-2]}"
        if left[-1] == right[-1]:
            help = f"the last axes agree: write `{quoted(b.span)}.transpose()`"
    else:
        return
    raise blame(a, Code.MATMUL, f"cannot multiply {list(left)} by {list(right)}: {reason}", help, b)


BUILTINS = {
    "sum": _reduction(k.SumOp),
    "max": _reduction(k.MaxOp),
    "min": _reduction(k.MinOp),
    "mean": mean,
    "prod": prod,
    "any": _logical(k.MaxOp, of_nothing=False),
    "all": _logical(k.MinOp, of_nothing=True),
    "argmax": argmax,
    "argmin": argmin,
    "matmul": matmul,
}
