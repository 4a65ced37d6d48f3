"""Steps that use `map`, `while_loop`, `checkpoint` and custom derivatives."""

from fuzz.scope import FLOATS, LARGEST, Value, bulk
from fuzz.steps import MOST_ITERATIONS, grow, like_newest, listed, nests, together

_TANGENTS = ["t * y", "t * 2 - t * x", "where(x > 0, t, 0)", "t / (x * x + 1)", "flip(t) + t"]
_GRADIENTS = [*_TANGENTS, "minimum(t, 1)", "t * abs(t)"]


@nests
def map_rows(s):
    walkable = [x for x in s.visible() if x.rank and x.shape[0] <= MOST_ITERATIONS]
    if walkable and not s.chance(3):
        first = s.pick(walkable[::-1])
    else:
        row, rows = s.some(), s.maybe_marked(s.pick([2, 3, 4, 1]))
        if row.rank > 3 or rows * bulk(row.shape) > LARGEST:
            row = row.but(shape=())
        first = s.need(row.but(shape=(rows, *row.shape)))
    rows = first.shape[0]
    items = [first]
    if s.chance(2):  # so that rows can differ in their indices and in the branches that they take
        items.insert(0, s.need(Value("", s.pick(["I32", "F32"]), (rows,))))
    body = s.inner()
    parameters = [body.parameter(x.but(shape=x.shape[1:])) for x in items]
    grow(body, s.pick([1, 2, 3, 4]))
    fitting = [y for y in body.unused() if y.rank < 4 and rows * bulk(y.shape) <= LARGEST]
    results = fitting[-2:] or parameters[-1:]
    function = f"fn({together(parameters)}) {body.block(together(results))}"
    stacks = [y.but(shape=(rows, *y.shape)) for y in results]
    s.bind(f"map({function}, {together(items)})", *stacks)


@nests
def while_loop(s):
    starts = [s.some(), *(s.some() for _ in range(s.pick([0, 1])))]
    steps = s.let(f"{s.need(Value('', 'I32', ()))} % 4", Value("", "I32", ()))
    body = s.inner()
    left, *carries = (body.parameter(x) for x in (steps, *starts))
    grow(body, s.pick([1, 2, 0]))
    ends = listed([f"{left} - 1", *(like_newest(body, x) for x in carries)])
    header = f"fn({together([left, *carries])})"
    loop = (
        f"while_loop({header} {{ {left} > 0 }}, {header} {body.block(f'({ends})')}, "
        f"{together([steps, *starts])})"
    )
    s.bind(f"stop_gradient({loop})" if "reverse" in s.modes else loop, steps, *starts)


@nests
def checkpoint(s):
    x, body = s.some(), s.inner()
    parameter = body.parameter(x)
    grow(body, s.pick([2, 1, 3]))
    results = body.unused()[-2:]
    s.bind(f"checkpoint(fn({parameter}) {body.block(together(results))})({x})", *results)


@nests
def custom_derivative(s):
    x, body = s.some(FLOATS), s.sealed()
    parameter = body.parameter(x)
    grow(body, s.pick([1, 2, 0]))
    function = f"fn({parameter}) {body.block(like_newest(body, x))}"
    if "forward" in s.modes or s.chance(2):
        name, rule = "custom_jvp", s.pick(_TANGENTS)
    else:
        name, rule = "custom_vjp", s.pick(_GRADIENTS)
    s.let(f"{name}({function}, fn(x, y, t) {{ {rule} }})({x})", x)


ALL = [map_rows, map_rows, while_loop, checkpoint, custom_derivative]
