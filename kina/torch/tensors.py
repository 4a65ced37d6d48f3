"""PyTorch's tensors while they are translated.

A permutation is not written when it is met. It stays pending until an op needs another order, so a
model whose channels come first runs with them last from one convolution to the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kina.torch import arrays
from kina.torch.arrays import Array
from kina.torch.sizes import Scalar, Shape, Size, element, number, product, spell_list
from kina.torch.terms import Term, Variable, call_template, lambda_of

Order: TypeAlias = tuple[int, ...]

HALF_TYPES = ("F16", "BF16")


def is_floating(dtype: str) -> bool:
    return "F" in dtype


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True, eq=False)
class Tensor:
    array: Array
    order: Order
    """Axis `i` of the array is axis `order[i]` of the tensor."""

    @staticmethod
    def of(array: Array) -> "Tensor":
        return Tensor(array, tuple(range(len(array.shape))))

    @property
    def dtype(self) -> str:
        return self.array.dtype

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape[self.order.index(axis)] for axis in range(self.rank))

    def place(self, axis: int) -> int:
        """Where an axis is in the array."""
        return self.order.index(axis % self.rank)

    def in_order(self, order: Sequence[int] | None = None) -> Array:
        """The array with its axes in that order, by default PyTorch's."""
        axes = range(self.rank) if order is None else order
        return arrays.transposed(self.array, [self.order.index(axis) for axis in axes])

    def permute(self, axes: Sequence[int]) -> "Tensor":
        axes = [axis % self.rank for axis in axes]
        return Tensor(self.array, tuple(axes.index(axis) for axis in self.order))

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        if tuple(shape) == self.shape:
            return self
        order = _order_after_reshape(self, tuple(shape))
        if order is None:
            return Tensor.of(arrays.reshaped(self.in_order(), tuple(shape)))
        return Tensor(arrays.reshaped(self.array, tuple(shape[axis] for axis in order)), order)

    def with_rank(self, rank: int) -> "Tensor":
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def along(self, axis: int, rank: int) -> "Tensor":
        """A vector, shaped to broadcast along one axis of a tensor."""
        return self.reshape([self.shape[0] if i == axis % rank else 1 for i in range(rank)])

    def broadcast(self, shape: Sequence[Size]) -> "Tensor":
        x = self.with_rank(len(shape))
        return Tensor(arrays.broadcast(x.array, tuple(shape[axis] for axis in x.order)), x.order)

    def apply(self, template: str, *operands: Term, dtype: str = "") -> "Tensor":
        """An op that keeps the shape. The first `$` is the array."""
        array = Array(dtype or self.dtype, self.array.shape, template, self.array, *operands)
        return Tensor(array, self.order)

    def resized(self, axis: int, sizes: Sequence[Size], template: str, *rest: Term) -> "Tensor":
        """An op that puts `sizes` in the place of one axis."""
        axis, place, old = axis % self.rank, self.place(axis), self.array.shape
        shape = (*old[:place], *sizes, *old[place + 1 :])
        order = [a if a < axis else a + len(sizes) - 1 for a in self.order]
        order[place : place + 1] = range(axis, axis + len(sizes))
        return Tensor(Array(self.dtype, shape, template, self.array, *rest), tuple(order))

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> "Tensor":
        size, before = self.shape[axis], ":, " * self.place(axis)
        if start == 0 and step == 1 and count == size:
            return self
        first = [arrays.size_term(start, self.array)] if start != 0 else []
        stop = start + ((count - 1) * step + 1 if count != 0 else 0)
        last = [arrays.size_term(stop, self.array)] if stop != size else []
        bounds = f"{'$' * len(first)}:{'$' * len(last)}{f':{step}' if step != 1 else ''}"
        sliced = self.resized(axis, [count], f"$[{before}{bounds}]", *first, *last)
        sliced.array.limit = self.array.limit
        return sliced

    def pad(self, axis: int, before: Size, after: Size, value: Scalar = 0) -> "Tensor":
        if before == after == 0:
            return self
        amounts = [number(before, "before"), number(after, "after")]
        if value != 0 or self.dtype == "Bool":
            amounts.append(element(value, self.dtype))
        template = f"$.pad({self.place(axis)}, {', '.join('$' * len(amounts))})"
        return self.resized(axis, [self.shape[axis] + before + after], template, *amounts)

    def windows(self, axis: int, size: int, stride: int, dilation: int = 1) -> "Tensor":
        count = (self.shape[axis] - dilation * (size - 1) - 1) // stride + 1
        options = number(size, "window"), number(stride, "stride"), number(dilation, "dilation")
        template = f"$.windows({self.place(axis)}, $, $, $)"
        return self.resized(axis, [count, size], template, *options)

    def reduce(self, function: str, axes: Sequence[int], dtype: str = "") -> "Tensor":
        """Keeps each axis, with size 1."""
        if not self.rank:
            return self.with_rank(1).reduce(function, [0], dtype).reshape([])
        places, old = sorted(self.place(axis) for axis in axes), self.array.shape
        if not places:
            return self
        which = spell_list(places) if len(places) > 1 else str(places[0])
        shape = [size for place, size in enumerate(old) if place not in places]
        array = Array(dtype or self.dtype, shape, f"{function}($, {which})", self.array)
        kept = tuple(1 if place in places else size for place, size in enumerate(old))
        return Tensor(arrays.reshaped(array, kept), self.order)

    def cast(self, dtype: str) -> "Tensor":
        if dtype == self.dtype:
            return self
        fill = self.array.fill
        if fill is not None and fill in (0, 1):
            return Tensor(arrays.filled(dtype, self.array.shape, fill), self.order)
        if dtype == "Bool":
            return self.differs(0)
        if dtype in ("U8", "I8") and is_floating(self.dtype):  # they wrap, and do not saturate
            return self.cast("I64").cast(dtype)
        cast = self.apply(f"$.cast({dtype})", dtype=dtype)
        cast.array.limit = self.array.limit if dtype in ("I32", "I64") else None
        return cast

    def wide(self) -> "Tensor":
        """PyTorch works on half types in F32, and rounds once for each op."""
        return self.cast("F32") if self.dtype in HALF_TYPES else self

    def __add__(self, other: "Operand") -> "Tensor":
        return elementwise("$ + $", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return elementwise("$ - $", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return elementwise("$ * $", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return elementwise("$ / $", self, other)

    def __rtruediv__(self, other: Scalar) -> "Tensor":
        return elementwise("$ / $", other, self)

    def __and__(self, other: "Tensor") -> "Tensor":
        return elementwise("$ && $", self, other)

    def __lt__(self, other: "Operand") -> "Tensor":
        return elementwise("$ < $", self, other, dtype="Bool")

    def __le__(self, other: "Operand") -> "Tensor":
        return elementwise("$ <= $", self, other, dtype="Bool")

    def __gt__(self, other: "Operand") -> "Tensor":
        return elementwise("$ > $", self, other, dtype="Bool")

    def __ge__(self, other: "Operand") -> "Tensor":
        return elementwise("$ >= $", self, other, dtype="Bool")

    def equals(self, other: "Operand") -> "Tensor":
        return elementwise("$ == $", self, other, dtype="Bool")

    def differs(self, other: "Operand") -> "Tensor":
        return elementwise("$ != $", self, other, dtype="Bool")


Operand: TypeAlias = Tensor | Scalar


def _order_after_reshape(x: Tensor, shape: Shape) -> Order | None:
    """The pending order of the result, if the axes that merge are neighbours in the array."""
    stored = [axis for axis in x.order if x.shape[axis] != 1]
    if 0 in shape:
        return None
    if stored == sorted(stored):
        return tuple(range(len(shape)))
    old, new = sorted(stored), [axis for axis, size in enumerate(shape) if size != 1]
    groups: dict[int, list[int]] = {}
    while old:
        counts = (
            (i, j)
            for i in range(1, len(old) + 1)
            for j in range(1, len(new) + 1)
            if product(x.shape[a] for a in old[:i]) == product(shape[a] for a in new[:j])
        )
        i, j = next(counts, (len(old), len(new)))
        start = stored.index(old[0])
        if stored[start : start + i] != old[:i]:
            return None
        groups[start], old, new = new[:j], old[i:], new[j:]
    order = [axis for start in sorted(groups) for axis in groups[start]]
    for axis, size in enumerate(shape):
        if size == 1:  # where it would be with the channels last
            earlier = [order.index(a) + 1 for a in range(axis) if a != 1]
            order.insert(len(order) if axis == 1 else max(earlier, default=0), axis)
    return tuple(order)


def full(dtype: str, shape: Sequence[Size], value: Scalar) -> Tensor:
    return Tensor.of(arrays.filled(dtype, shape, value))


def iota(count: Size, dtype: str = "I64") -> Tensor:
    array = Array(dtype, [count], f"iota({dtype}, [$], 0)", number(count, "count"))
    array.limit = None if is_floating(dtype) else count
    return Tensor.of(array)


def call(
    function: str, like: Tensor, shape: Sequence[Size], order: Sequence[int], *operands: Term
) -> Tensor:
    """A function whose result has the dtype of `like`, and its axes in `order`."""
    sizes = [shape[axis] for axis in order]
    array = Array(like.dtype, sizes, call_template(function, operands), *operands)
    return Tensor(array, tuple(order))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def common_order(tensors: Sequence[Tensor]) -> Order:
    """That of the largest, and of equals one with its channels last."""

    def weight(x: Tensor) -> tuple[bool, int, bool]:
        source = x.array.before("broadcast")
        is_image = x.rank > 2 and x.order == channels_last(x.rank)
        return source.fill is None, sum(size != 1 for size in source.shape), is_image

    return max(tensors, key=weight).order


def elementwise(template: str, *operands: Operand, dtype: str = "", masks: int = 0) -> Tensor:
    """Broadcasts as PyTorch does. All but the first `masks` operands have one dtype."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = common_shape([x.shape for x in tensors])
    lifted = {x: x.with_rank(len(shape)) for x in tensors}
    order = common_order(list(lifted.values()))
    sizes = tuple(shape[axis] for axis in order)
    ordered = {x: lifted[x].in_order(order) for x in tensors}
    whole = [a for a in ordered.values() if a.shape == sizes and a.before("broadcast") is a]
    like = next((array for array in whole if array.fill is None), None)
    lead = min(tensors[masks:], key=lambda x: x.array.fill is not None)

    def term(position: int, x: Operand) -> Term:
        if not isinstance(x, Tensor):
            return element(x, lead.dtype)
        if x.array.fill is not None and x is not lead and position >= masks:
            return element(x.array.fill, lead.dtype)
        return arrays.broadcast(ordered[x], sizes, like)

    terms = [term(position, x) for position, x in enumerate(operands)]
    return Tensor(Array(dtype or lead.dtype, sizes, template, *terms), order)


def where(mask: Tensor, a: Operand, b: Operand) -> Tensor:
    return elementwise("where($, $, $)", mask, a, b, masks=1)


def pullback(function: Callable[[Tensor], Tensor], x: Tensor, cotangent: Tensor) -> Tensor:
    """The gradient of `x`, which Kina derives from a rule for the forward op."""
    variable = Variable("x")
    y = function(Tensor(arrays.typed(variable, x.dtype, x.array.shape), x.order))
    operands = lambda_of([variable], y.array), x.array, cotangent.cast(y.dtype).in_order(y.order)
    return call("pullback", x, x.shape, x.order, *operands)
