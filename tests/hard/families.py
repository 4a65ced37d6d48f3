"""Programs, by family, that take a pass to its edges. The checks are those of random programs."""

from itertools import product

from fuzz.programs import Program
from fuzz.scope import Input, Value


def program(body, dtype="F32", data="whole", **shapes):
    """An input named `i` holds zeros and ones, for use as an index."""
    inputs = [
        Input(Value(name, "I32", shape), 2) if name == "i" else Input(Value(name, dtype, shape))
        for name, shape in shapes.items()
    ]
    parameters = ", ".join(f"{each.value}: {each.value.type}" for each in inputs)
    return Program(f"fn({parameters}) {{ {body} }}", tuple(inputs), data, 0)


def products():
    """Every layout of both operands and of the result, with partial tiles on every edge."""
    layouts = (
        "matmul(a, b), matmul(at.transpose(), b), matmul(a, bt.transpose()), "
        "matmul(at.transpose(), bt.transpose()), matmul(b.transpose(), at).transpose(), "
        "maximum(matmul(a + a, b) - c, 1)"
    )
    sizes = [(1, 70, 33), (35, 19, 1), (3, 5, 7), (29, 1, 47), (67, 530, 101)]
    for dtype, (m, k, n) in [
        *product(["F32", "F64"], sizes),
        ("F16", sizes[2]),
        ("BF16", sizes[0]),
    ]:
        yield program(f"({layouts})", dtype, a=(m, k), at=(k, m), b=(k, n), bt=(n, k), c=(m, n))
    heads = "let h = x.transpose([0, 2, 1, 3]) in matmul(h, h.transpose()).transpose([0, 2, 1, 3])"
    yield program(heads, x=(2, 19, 3, 9))
    yield program("matmul(x.slice(1, 2, 7), w.broadcast([7, 21]))", x=(13, 11), w=(7, 1))


def reductions():
    """On either side of the lengths at which they split, by rows, by columns and by both."""
    for shape in (257, 19), (3, 16391), (5, 67, 7):
        axes = f"sum(x, 0), sum(x, -1), max(x, [0, {len(shape) - 1}]), argmax(x, -1), min(x)"
        yield program(f"({axes})", x=shape)
    for dtype in "F16", "BF16", "F64", "I32", "I64", "U32":
        yield program("(sum(x, 0), max(x, 1), argmax(x, 1))", dtype, "special", x=(9, 37))
    softmax = "let e = exp(x - max(x, 1, keepdims = true).broadcast(shape(x))) in "
    softmax += "e / sum(e, 1, keepdims = true).broadcast(shape(x))"
    yield program(softmax, data="normal", x=(301, 67))


def non_finite_values():
    """Every floating function, and every conversion, with infinities, NaN and signed zeros."""
    names = "sqrt rsqrt exp expm1 log log1p sin cos tanh erf sigmoid floor ceil abs sign"
    calls = [f"{name}(x)" for name in names.split()]
    calls += ["pow(x, y)", "x % y", "x / y", "x * y + x", "maximum(x, y)", "x < y", "x != y"]
    calls += ["1 / (x + 0)", "1 / (x * 0)", "1 / (0 - x)", "x - x", "x / x"]
    calls += [f"x.cast({to})" for to in ("F16", "BF16", "F32", "F64", "I32", "I64", "U32", "Bool")]
    for dtype in "F32", "F64", "F16", "BF16":
        yield program(f"({', '.join(calls)})", dtype, "special", x=(45,), y=(45,))


def empty_and_rank_0():
    for shape in (0, 3), (3, 0), (0, 0):
        yield program(
            "let (total, rows) = scan(fn(c, row) { (c + sum(row), row) }, s, x) in "
            "(tanh(x), sum(x), sum(x, 0), sum(x, 1), mean(x, 1), matmul(x, x.transpose()), total, "
            "concat((x, x), 1), x.reshape([0]), x.update_slice(0, 0, x.slice(0, 0, 0)), rows)",
            x=shape,
            s=(),
        )
    yield program("(gather(x, i), scatter_add(x, i, gather(x, i)))", x=(2, 3), i=(0,))
    yield program("(gather(x, i), scatter_add(x, i, gather(x, i)))", x=(2,), i=())
    yield program("(sum(s), max(s), s.broadcast([1, 1]), s.reshape([1]), exp(s), s > 0)", s=())
    yield program("matmul(x, x.reshape([1, 1])).reshape([])", x=(1,))
    yield program("handle (fn(a, b) { sum(a) * b })(x, s) with reverseMode", x=(0, 2), s=())


_REARRANGEMENTS = [
    "x.transpose()",
    "x.transpose() + x",
    "matmul(x, y) % 5",
    "concat((x.slice(0, 1, N - 1), x.slice(0, 0, 1)), 0)",
    "concat((y.slice(1, N - 1, 1), x.slice(1, 0, N - 1) + 1), 1)",
    "x.update_slice(0, 1, x.slice(0, 0, N - 1))",
    "x.update_slice(1, i, x.slice(1, 1 - i, N - 1) * 2)",
    "x.update_slice(0, i, y.slice(0, 0, 1)) - x",
    "x - sum(x, 0).broadcast([N, N]) % 3",
    "x + x.slice(1, 0, 1).broadcast([N, N])",
    "gather(x, (iota(I32, [N], 0) + 1) % N)",
    "scatter_add(x, (iota(I32, [N], 0) + 1) % N, x)",
    "if i > 0 then y else x.transpose()",
]


def aliased_results():
    """Results that read what others overwrite, that repeat, and that are arguments."""
    for step in _REARRANGEMENTS:
        body = f"let z = {step} in (z, x, z, y + z)".replace("N", "150")
        yield program(body, x=(150, 150), y=(150, 150), i=())


def carried_buffers():
    """Each iteration reads its carries in another order than it writes them, and swaps them."""
    for step in _REARRANGEMENTS:
        body = f"fold(fn((x, y), i) {{ (y, {step}) }}, (x, x), i)".replace("N", "19")
        yield program(body, x=(19, 19), i=(5,))
    for step in _REARRANGEMENTS[3:8]:
        loop = f"let (x, ys) = scan(fn(x, i) {{ ({step}, x) }}, x, i) in x + sum(ys * ys, 0)"
        body = f"handle (fn(x, y) {{ {loop} }})(x, y) with reverseMode".replace("N", "5")
        yield program(body, "F64", x=(5, 5), y=(5, 5), i=(3,))
