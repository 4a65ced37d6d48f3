"""Steps that use subscripts and the functions along an axis."""

from fuzz.scope import FLOATS, LARGEST, bulk
from fuzz.sizes import is_fixed, maximum, minimum
from fuzz.steps import NUMBERS, resized, together


def _with_axis(s, dtypes=None):
    """A value that has elements along some axis, and that axis."""
    x = s.some(dtypes) if dtypes else s.some()
    return x, s.pick(range(x.rank)[::-1]) if x.rank and x.size else None


def _count(size, start, stop, step):
    """`len(range(size)[start:stop:step])`, for run-time sizes too."""
    first, last = (0, size) if step > 0 else (size - 1, -1)
    low, high = (first, last) if step > 0 else (last, first)

    def place(bound, default):
        if bound is None:
            return default
        return minimum(maximum(bound + size if bound < 0 else bound, low), high)

    span = (place(stop, last) - place(start, first)) * (1 if step > 0 else -1)
    return maximum((span + abs(step) - 1) // abs(step), 0)


def subscript(s):
    x = s.some()
    written, shape = [], []
    for size in x.shape:
        kind = s.pick(["all", "range", "range", "number", "none"])
        if kind == "number" and size:
            written.append(s.pick([0, -1, size // 2]))
        elif kind == "range":
            start, stop = s.pick([None, size // 3, -size]), s.pick([None, size // 2, -size // 4])
            step = s.pick([1, -1, 2, -3])
            written.append(f"{'' if start is None else start}:{stop or ''}:{step}")
            shape.append(_count(size, start, stop or None, step))
        else:
            is_widened = kind == "none" and x.rank < 3
            written.append("none, :" if is_widened else ":")
            shape += [1, size] if is_widened else [size]
    if written:
        # The compiler may spell a run-time count in another way.
        spelling = "" if is_fixed(shape) else f".reshape({shape})"
        s.let(f"{x}[{', '.join(map(str, written))}]{spelling}", x.but(shape=shape))


def gather_along(s):
    x, axis = _with_axis(s)
    if axis is not None:
        count = s.pick([2, 1, x.shape[axis]])
        index = s.index([count], x.shape[axis])
        s.let(f"gather({x}, {index}, {axis})", x.but(shape=resized(x.shape, axis, count)))


def flip(s):
    x, axis = _with_axis(s)
    if axis is not None:
        s.let(f"flip({x}, {axis})", x)


def cumsum(s):
    x, axis = _with_axis(s, NUMBERS)
    if axis is not None:
        s.let(f"{s.pick(['cumsum', 'cumsum', 'cumprod'])}({x}, {axis})", x.but(x.total_dtype))


def roll(s):
    x, axis = _with_axis(s)
    if axis is not None:
        s.let(f"roll({x}, {s.index([], 9) if s.chance(2) else s.pick([1, -2, 7])}, {axis})", x)


def scatter(s):
    x = s.some()
    if x.rank and x.size:
        count = s.pick([2, 1, x.shape[0]])
        updates = s.need(x.but(shape=resized(x.shape, 0, count)))
        s.let(f"scatter({x}, {s.index([count], x.shape[0])}, {updates})", x)


def eye_or_linspace(s):
    x = s.some(FLOATS)
    if x.rank and x.size:
        n = x.shape[-1]
        is_square = x.shape[-2:] == (n, n)
        made = f"eye({x.dtype}, {n}" if is_square else f"linspace({x.dtype}, -1, 2.5, {n}"
        s.let(f"{x} + {made}, placement({x})).broadcast(shape({x}))", x)


def sort(s):
    x, axis = _with_axis(s, NUMBERS)
    if axis is not None:
        name, descending = s.pick(["sort", "argsort"]), s.pick(["false", "true"])
        count = s.pick([x.shape[axis], min(3, x.shape[axis])])
        like = x.but("I32" if name == "argsort" else None, resized(x.shape, axis, count))
        s.let(f"{name}({x}, {axis}, {descending}).slice({axis}, 0, {count})", like)


def pad(s):
    x, axis = _with_axis(s, NUMBERS)
    if axis is not None:
        before, after = s.pick([1, 0, 3]), s.pick([0, 1, 2])
        shape = resized(x.shape, axis, before + x.shape[axis] + after)
        if bulk(shape) <= LARGEST:
            mode = s.pick(["", "", "edge", "reflect", "wrap"])
            fill = f'mode = "{mode}"' if mode else s.number(x.dtype)
            s.let(f"pad({x}, {axis}, {before}, {after}, {fill})", x.but(shape=shape))


def windows(s):
    x, axis = _with_axis(s)
    if axis is None or x.rank > 3 or 3 * x.size > LARGEST:
        return
    size, stride, dilation = s.pick([2, 3, 1]), s.pick([1, 2, 3]), s.pick([1, 1, 2])
    if (spare := x.shape[axis] - (size - 1) * dilation - 1) >= 0:
        shape = (*x.shape[:axis], spare // stride + 1, size, *x.shape[axis + 1 :])
        s.let(f"windows({x}, {axis}, {size}, {stride}, {dilation})", x.but(shape=shape))


def convolution(s):
    """A product that reads windows, as `nn.conv2d` writes one."""
    x = s.some(FLOATS)
    if x.rank not in (2, 3) or not x.size or 3 * x.size > LARGEST:
        return
    *batch, length, channels = x.shape
    size, stride, filters = s.pick([3, 2]), s.pick([1, 2]), s.pick([4, 1, 17])
    count = (length - size) // stride + 1
    if count > 0 and bulk([*batch, count, filters]) + size * channels * filters <= LARGEST:
        weights = s.need(x.but(shape=[size * channels, filters]))
        patches = f"windows({x}, -2, {size}, {stride}).reshape({[*batch, count, size * channels]})"
        s.let(f"{patches}.matmul({weights})", x.but(shape=[*batch, count, filters]))


def stack(s):
    x = s.some()
    if x.rank < 4 and 2 * bulk(x.shape) <= LARGEST:
        axis = s.pick(range(x.rank + 1))
        shape = (*x.shape[:axis], 2, *x.shape[axis:])
        s.let(f"stack({together([x, s.need(x)])}, {axis})", x.but(shape=shape))


def other_reduction(s):
    name = s.pick(["argmin", "prod", "any", "all"])
    x, axis = _with_axis(s, ("Bool",) if name in ("any", "all") else NUMBERS)
    if axis is not None:
        shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        like = x.but("I32" if name == "argmin" else x.total_dtype, shape)
        if name == "prod" and not is_fixed([x.shape[axis]]):
            s.define(name := "looped_prod", "prod")  # see `Program.at`
        s.let(f"{name}({x}, {axis})", like)


def einsum(s):
    x = s.some((*FLOATS, "I32"))
    if not x.rank:
        return
    sizes = dict(zip("abcdefgh", x.shape, strict=False))
    left, summed = "".join(sizes), s.pick(list(sizes))
    shared = "".join(letter for letter in left if letter != summed and s.chance(3))
    sizes["n"] = s.new_size([max(bulk(x.shape), 1)])
    right, result = s.pick([f"{shared}{summed}n", f"n{summed}{shared}"]), left.replace(summed, "n")
    y = s.need(x.but(shape=[sizes[letter] for letter in right]))
    like = x.but(shape=[sizes[letter] for letter in result])
    s.let(f'einsum("{left},{right}->{result}", {x}, {y})', like)


ALL = [
    *(subscript, subscript, gather_along, flip, cumsum, sort, pad, windows, convolution, stack),
    *(other_reduction, einsum, roll, scatter, eye_or_linspace),
]
