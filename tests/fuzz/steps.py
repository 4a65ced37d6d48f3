"""The steps that a random program is made of. Each adds a few `let`s to a scope, or none."""

import re

from fuzz.scope import DTYPES, FLOATS, INTEGERS, LARGEST, Value, bulk

NUMBERS = (*FLOATS, *INTEGERS)
MOST_ITERATIONS = 9
_DEEPEST = 3

# Most of these keep an operand in its function's domain, so that later steps have work to do.
_FLOAT_FORMS = [
    *(f"{name}(x)" for name in ("tanh", "sigmoid", "sin", "cos", "erf", "exp", "expm1")),
    *(
        f"{name}(x)"
        for name in ("floor", "ceil", "round", "tan", "stop_gradient", "sqrt", "log", "rsqrt")
    ),
    *(f"{name}(abs(x) + 0.5)" for name in ("sqrt", "rsqrt", "log", "log1p")),
    *("pow(x, 2)", "pow(x, 3)", "pow(abs(x) + 1, y)", "pow(x, y)", "x / (y * y + 1)"),
    *("x % (abs(y) + 1)", "atan2(x, y)", "where(isnan(x), y, x)", "where(isfinite(x), x, N)"),
    *(f"{name}(x)" for name in ("asin", "acos", "atan", "sinh", "cosh", "erfc")),
    *("log2(abs(x) + 0.5)", "lgamma(abs(x) + 1.5)"),
    *("where(x > 0, sqrt(x), y)", "where(x <= 0, N, log(x) * y)"),
]
_NUMBER_FORMS = [
    *("x + y", "x * y", "x - y") * 3,
    *("-x", "abs(x)", "sign(x)", "x / y", "x % y", "maximum(x, y)", "minimum(x, y)"),
    *("x + N", "x * N", "N - x", "x / N", "maximum(x, N)", "where(x > N, x, y)"),
    "clip(x, y, N)",
]
_INTEGER_FORMS = [
    f"{name}(x, y)" for name in ("bit_and", "bit_or", "bit_xor", "shift_left", "shift_right")
]
_BOOL_FORMS = ["!x", "x && y", "x || y", "x == y", "x != y", "where(x, y, !y)"]


_NESTING = set()


def nests(step):
    """Marks a step that holds more steps."""
    _NESTING.add(step)
    return step


def listed(values):
    return ", ".join(map(str, values))


def together(values):
    return f"({listed(values)})" if len(values) > 1 else str(values[0])


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def elementwise(s):
    x = s.some()
    special = _FLOAT_FORMS if x.dtype in FLOATS else _INTEGER_FORMS * 2
    form = s.pick(_BOOL_FORMS if x.dtype == "Bool" else _NUMBER_FORMS + special)
    for hole, fill in ("x", lambda: x), ("y", lambda: s.need(x)), ("N", lambda: s.number(x.dtype)):
        if re.search(rf"\b{hole}\b", form):
            form = re.sub(rf"\b{hole}\b", str(fill()), form)
    s.let(form, x)


def add(s):
    x = s.some(NUMBERS)
    s.let(f"{x} {s.pick('+-*')} {s.need(x)}", x)


def compare(s):
    x = s.some(NUMBERS)
    mask = s.let(f"{x} {s.pick(['<', '<=', '>', '>=', '==', '!='])} {s.need(x)}", x.but("Bool"))
    if not s.chance(3):
        s.let(f"where({mask}, {s.need(x)}, {s.need(x)})", x)


def cast(s):
    x, dtype = s.some(), s.pick(DTYPES)
    s.let(f"{x}.cast({dtype})", x.but(dtype))


def transpose(s):
    x = s.some()
    left = list(range(x.rank))[::-1]
    order = [left.pop(s.pick(range(len(left)))) for _ in range(x.rank)]
    s.let(f"{x}.transpose({order})", x.but(shape=[x.shape[axis] for axis in order]))


def reshape(s):
    x = s.some()
    shape, rest = [], x.size
    for _ in range(s.pick([1, 0, 2])):
        sizes = [*x.shape, 1, 2, 3, 4, 8, 16]
        shape.append(s.pick([size for size in sizes if size and rest % size == 0]))
        rest //= shape[-1]
    shape.insert(s.pick(range(len(shape) + 1)), rest)
    s.let(f"{x}.reshape({shape})", x.but(shape=shape))


def broadcast(s):
    x = s.some()
    shape = list(x.shape)
    for axis in (axis for axis in range(x.rank) if shape[axis] == 1):
        shape[axis] = s.new_size(shape)
    if x.rank < 4 and (shape == list(x.shape) or s.chance(3)):
        shape.insert(0, s.new_size(shape))
    s.let(f"{x}.broadcast({shape})", x.but(shape=shape))


def _window(s, x):
    """An axis of `x`, a start that may be a tensor, and a size."""
    axis = s.pick(range(x.rank))
    length = x.shape[axis]
    size = s.pick([min(1, length), length // 2, max(length - 1, 0), length * 2 // 3, length])
    spare = length - size
    start = s.index((), spare + 1) if s.chance(3) else s.pick([0, spare, spare // 2])
    return axis, start, size


def take_slice(s):
    if (x := s.some()).rank:
        axis, start, size = _window(s, x)
        s.let(f"{x}.slice({axis}, {start}, {size})", x.but(shape=resized(x.shape, axis, size)))


def update_slice(s):
    if (x := s.some()).rank:
        axis, start, size = _window(s, x)
        part = x.but(shape=resized(x.shape, axis, size))
        if s.chance(3):  # from another window of the same tensor
            other = s.pick([0, x.shape[axis] - size, start])
            part = s.let(f"{x}.slice({axis}, {other}, {size})", part)
            part = s.let(f"{part} + {part}", part) if x.dtype != "Bool" and s.chance(2) else part
        else:
            part = s.need(part)
        s.let(f"{x}.update_slice({axis}, {start}, {part})", x)


def concat(s):
    x = s.some()
    if x.rank and 3 * bulk(x.shape) <= 2 * LARGEST:
        axis = s.pick(range(x.rank))
        length = x.shape[axis]
        if s.chance(3):  # a rotation, which keeps the type
            cut = s.pick([min(1, length), length // 2])
            parts = [f"{x}.slice({axis}, {cut}, {length - cut})", f"{x}.slice({axis}, 0, {cut})"]
        else:
            sizes = [s.pick([length, 1, length // 2]) for _ in range(s.pick([1, 2]))]
            parts = [s.need(x.but(shape=resized(x.shape, axis, size))) for size in sizes]
            parts.insert(s.pick(range(len(parts) + 1)), x)
            length += sum(sizes)
        s.let(f"concat({together(parts)}, {axis})", x.but(shape=resized(x.shape, axis, length)))


def rows(s):
    table = s.some(NUMBERS)
    if table.rank and table.shape[0]:
        count, *row = table.shape
        shape = []
        for _ in range(s.pick([1, 0, 1, 2] if table.rank < 3 else [1, 0])):
            shape.append(s.pick([count, 2]) if not shape else s.new_size([*shape, *row]))
        index, picked = s.index(shape, count), table.but(shape=[*shape, *row])
        if s.chance(2):
            s.let(f"scatter_add({table}, {index}, {s.need(picked)})", table)
        else:
            s.let(f"gather({table}, {index})", picked)


def take_along_axis(s):
    x = s.some()
    if x.rank and x.size:
        axis = s.pick(range(x.rank))
        size = s.pick([1, x.shape[axis], s.new_size(resized(x.shape, axis, 1))])
        shape = resized(x.shape, axis, size)
        s.let(f"take_along_axis({x}, {s.index(shape, x.shape[axis])}, {axis})", x.but(shape=shape))


def reduce(s):
    x = s.some(NUMBERS)
    if not x.rank:
        return
    names = ["sum"] * 3 + ["max", "min", "argmax"] * bool(x.size) + ["mean"] * (x.dtype in FLOATS)
    name, keep = s.pick(names), s.chance(2)
    count = 1 if name == "argmax" else s.pick([1, 1, 2, 3])
    axes = sorted({s.pick(range(x.rank)[::-1]) for _ in range(count)})
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keep or a not in axes]
    text = f"{name}({x}, {axes[0] if count == 1 else axes}, keepdims = {str(keep).lower()})"
    y = s.let(text, x.but({"argmax": "I32", "sum": x.total_dtype}.get(name), shape))
    if keep and y.dtype == x.dtype and s.chance(2):
        s.let(f"{x} - {y}.broadcast({list(x.shape)})", x)


def matmul(s):
    x = s.some((*FLOATS, "I32"))
    if not x.rank:
        return
    *batch, k = x.shape
    if x.rank > 1 and s.chance(3):
        *batch, k, n = x.shape
        m = s.new_size([*batch, max(k, n)])
        left = s.need(x.but(shape=[*batch, m, k]))
        s.let(f"matmul({left}, {x})", x.but(shape=[*batch, m, n]))
    else:
        shared = batch[:-1] if s.chance(2) else []
        room = [max(bulk(batch), bulk([*shared, k]))]
        n = k if room[0] * k <= LARGEST and s.chance(3) else s.new_size(room)
        right = s.need(x.but(shape=[*shared, k, n]))
        s.let(f"matmul({x}, {right})", x.but(shape=[*batch, n]))


def like_newest(s, like):
    """A value of that type, which depends on the newest if that can be arranged."""
    last = s.visible()[-1]
    if last[1:] == like[1:] and not s.chance(4):
        return last
    other = s.need(like)
    if "Bool" in (last.dtype, like.dtype) or s.chance(2):
        return other
    return s.let(f"{other} + sum({last}).cast({like.dtype}).broadcast({list(like.shape)})", like)


@nests
def loop(s):
    first = s.some()
    starts = [first]
    starts += [s.some() if s.chance(3) else s.need(first) for _ in range(s.pick([0, 1, 1, 2]))]
    walkable = [x for x in s.visible() if x.rank and x.shape[0] <= MOST_ITERATIONS]
    if walkable and s.chance(2):
        items = s.pick(walkable[::-1])
    else:
        iterations = s.maybe_marked(s.pick([2, 3, 1, 4, 2, 3, 5, 0]))
        if s.chance(2) and iterations * bulk(first.shape) <= LARGEST:
            items = s.need(first.but(shape=(iterations, *first.shape)))
        else:
            items = s.let(f"iota(I32, [{iterations}], 0)", Value("", "I32", (iterations,)))
    iterations, body = items.shape[0], s.inner()
    item = body.parameter(items.but(shape=items.shape[1:]))
    carries = [body.parameter(x) for x in starts][::-1]
    grow(body, s.pick([1, 2, 3, 0]))
    ends = together([like_newest(body, x) for x in carries])
    stackable = [x for x in body.values if x.rank < 4 and iterations * bulk(x.shape) <= LARGEST]
    header, starts = f"fn({together(carries)}, {item})", starts[::-1]
    if stackable and s.chance(2):
        y = s.pick(stackable[::-1])
        text = f"scan({header} {body.block(f'({ends}, {y})')}, {together(starts)}, {items})"
        flat = f"(fn(({together(carries)}, ys)) {{ ({listed(carries)}, ys) }})({text})"
        s.bind(flat, *starts, y.but(shape=(iterations, *y.shape)))
    else:
        s.bind(f"fold({header} {body.block(ends)}, {together(starts)}, {items})", *starts)


@nests
def branch(s):
    sides, likes = [], []
    for _ in range(2):
        side = s.inner()
        grow(side, s.pick([1, 0, 2]))
        likes = likes or [side.some() for _ in range(s.pick([1, 2]))]
        results = together([like_newest(side, like) for like in likes])
        sides.append(f"(fn() {side.block(results)})()")
    x = s.pick(s.visible()[::-1])
    condition = s.input("Bool", ()) if x.dtype == "Bool" or s.chance(2) else f"sum({x}) > 1"
    s.bind(f"if {condition} then {sides[0]} else {sides[1]}", *likes)


def differentiable(s, arguments, length, modes):
    """The name of a new function of floats like `arguments`, and the type of its result."""
    body = s.inner()
    body.modes |= set(modes)
    parameters = [body.parameter(x) for x in arguments]
    grow(body, length)
    y, name = body.some(FLOATS), next(s.writer.names)
    s.define(name, f"fn({listed(parameters)}) {body.block(y)}")
    return name, y


@nests
def handle(s):
    arguments = [s.some(FLOATS) for _ in range(s.pick([1, 1, 2]))]
    seed = s.pick(["ones", "seeded", "forward"])
    mode = "forward" if seed == "forward" else "reverse"
    function, y = differentiable(s, arguments, s.pick([1, 2, 3]), [mode])
    call = f"handle {function}({listed(arguments)}) with"
    match seed:
        case "ones":
            s.bind(f"{call} reverseMode", y, *arguments)
        case "seeded":
            s.bind(f"{call} reverseMode({s.need(y)})", y, *arguments)
        case _:
            s.bind(f"{call} forwardMode({listed([s.need(x) for x in arguments])})", y, y)


def grow(s, length):
    nesting = _NESTING if s.depth >= _DEEPEST else ()
    for _ in range(length):
        s.pick([step for step in s.writer.mix if step not in nesting])(s)
