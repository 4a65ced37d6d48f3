"""Terms that are tensors of Kina, and their rearrangements, of which none is left that is idle."""

from collections.abc import Sequence
from typing import Literal as OneOf

from kina.torch.sizes import Scalar, Shape, Size, Symbolic, element, number, product, spell_list
from kina.torch.terms import Term, text

View = OneOf["reshape", "broadcast", "transpose"]


class Array(Term):
    def __init__(
        self, dtype: str, shape: Sequence[Size], template: str, *operands: Term, hint: str = ""
    ) -> None:
        super().__init__(template, *operands, hint=hint)
        self.dtype, self.shape = self.type = dtype, tuple(shape)
        self.fill: Scalar | None = None
        """The value of every element, if it is known."""
        self.limit: Size | None = None
        """If it is known to hold positions, the size of the axis that they are within."""
        self.view: tuple[View, Array] | None = None

    def before(self, kind: View) -> "Array":
        """What it is a view of, if it is one of that kind."""
        return self.view[1] if self.view and self.view[0] == kind else self


def typed(term: Term, dtype: str, shape: Sequence[Size]) -> Array:
    array = Array(dtype, shape, "$", term)
    array.inline, term.type = True, term.type or array.type
    return array


def filled(dtype: str, shape: Sequence[Size], value: Scalar, like: Array | None = None) -> Array:
    sizes = shape_term(shape, like)
    array = Array(dtype, shape, f"full({dtype}, $, $)", sizes, element(value, dtype))
    array.fill = value
    return array


def size_term(size: Size, like: Array | None) -> Term:
    """A dynamic size is read from a tensor that has it, so that it need not be passed down."""
    if like and isinstance(size, Symbolic):
        sizes = like.shape
        for count in range(1, len(sizes) + 1):
            for start in range(len(sizes) - count + 1):
                if product(sizes[start : start + count]) == size:
                    total = text(f"shape($)[{start}]", like)
                    for axis in range(start + 1, start + count):
                        total = text("$ * $", total, text(f"shape($)[{axis}]", like))
                    return total
    return number(size, "width")


def shape_term(shape: Sequence[Size], like: Array | None) -> Term:
    if like and like.fill is not None:
        like = None
    if like and shape and tuple(shape) == like.shape:
        return text("shape($)", like)
    same = 0
    while like and same < min(len(shape), len(like.shape)) and shape[same] == like.shape[same]:
        same += 1
    if like and same > 1 and any(isinstance(size, Symbolic) for size in shape[:same]):
        items = [text(f"..shape($)[:{same}]", like), *(size_term(n, like) for n in shape[same:])]
    else:
        items = [size_term(size, like) for size in shape]
    return text(f"[{', '.join('$' * len(items))}]", *items)


def _view(kind: View, x: Array, shape: Shape, template: str, *operands: Term) -> Array:
    if x.fill is not None:
        return filled(x.dtype, shape, x.fill)
    array = Array(x.dtype, shape, template, x, *operands)
    array.view, array.limit = (kind, x), x.limit
    return array


def _without_units(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def reshaped(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    x = x.before("reshape")
    if x.shape == shape:
        return x
    if _without_units(x.shape) != _without_units(shape):
        return _view("reshape", x, shape, "$.reshape($)", shape_term(shape, x))
    old, new, subscripts = list(x.shape), list(shape), list[str]()
    while old != new:
        if old[:1] == new[:1]:
            subscripts, old, new = [*subscripts, ":"], old[1:], new[1:]
        elif old[:1] == [1]:
            subscripts, old = [*subscripts, "0"], old[1:]
        else:
            subscripts, new = [*subscripts, "none"], new[1:]
    return _view("reshape", x, shape, f"$[{', '.join(subscripts)}]")


def transposed(x: Array, axes: Sequence[int]) -> Array:
    shape, rank = tuple(x.shape[axis] for axis in axes), len(axes)
    moving = [axis for axis in axes if x.shape[axis] != 1]
    if list(axes) == sorted(axes):
        return x
    if moving == sorted(moving) and x.view:
        return reshaped(x, shape)
    swaps_last = list(axes) == [*range(rank - 2), rank - 1, rank - 2]
    return _view("transpose", x, shape, f"$.transpose({'' if swaps_last else spell_list(axes)})")


def broadcast(x: Array, shape: Shape, like: Array | None = None) -> Array:
    if x.shape == shape:
        return x
    if x.fill is not None:
        return filled(x.dtype, shape, x.fill, like)
    x = x.before("broadcast")
    source = x.before("reshape")
    leading = len(x.shape) - len(source.shape)
    if x.shape == (1,) * leading + source.shape:  # `broadcast` adds such axes by itself
        x = source
    return _view("broadcast", x, shape, "$.broadcast($)", shape_term(shape, like or x))
