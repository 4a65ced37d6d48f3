"""Products whose operands or results are computed, at sizes that reach each of the CPU's methods.

Every value is a small multiple of a power of two, so that a sum is exact in any order.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from kit import signature
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view

RNG = np.random.default_rng(0)
F16, F32, F64 = np.float16, np.float32, np.float64

PRELUDE = """
import nn in
let each = fn(s, q) { s.cast(F32).reshape([..shape(s), 1]).broadcast(shape(q)) } in
let scaled = fn(q, s) { (q * each(s, q)).reshape([..shape(s)[:-1], -1]) } in
let nibbles = fn(q, distance) {
  let q = q.reshape([..shape(q)[:-1], -1, 1, distance]) in
  let both = [..shape(q)[:-2], 2, distance] in
  let codes = bit_and(shift_right(q.broadcast(both), iota(U8, both, -2) * 4), 15) in
  codes.reshape([..shape(q)[:-3], -1])
} in
let shifted = fn(q) {
  let both = [..shape(q)[:-1], 2, 16] in
  let shifts = constant(U8, [[4], [0]]).broadcast(both) in
  shift_right(shift_left(q[..., none, :].broadcast(both), shifts), 4).reshape([..both[:-2], 32])
} in
"""


class Case(NamedTuple):
    body: str
    arguments: dict[str, np.ndarray]
    expected: Callable[[], np.ndarray]
    kind: str | None = None
    """The GEMM that an AVX-512 build calls, unless it makes a kernel for the product."""

    def source(self, name):
        return f"let {name} = fn({signature(self.arguments)}) {{ {self.body} }} in\n"


def small(dtype, *shape):
    return RNG.integers(-4, 5, shape).astype(dtype)


def any_bytes(dtype, *shape):
    """Half of them are extremes, whose products would saturate 16 bits."""
    extremes = RNG.choice([0, 0x7F, 0x80, 0xFF], shape)
    return np.where(RNG.random(shape) < 0.5, extremes, RNG.integers(0, 256, shape)).astype(dtype)


def stored(array, name, is_transposed):
    return (array.mT.copy(), f"{name}.transpose()") if is_transposed else (array, name)


def widened(m, k, n, dtypes, transposed, kind, batch=(), wide=F32, scale=""):
    new = any_bytes if wide is np.int32 else small
    a, b = new(dtypes[0], *batch, m, k), new(dtypes[1], *batch, k, n)
    (left, x), (right, y) = stored(a, "a", "a" in transposed), stored(b, "b", "b" in transposed)
    type = {F32: "F32", F64: "F64", np.int32: "I32"}[wide]
    body = f"{x}.cast({type}).matmul({y}.cast({type}){scale and f' * {scale}'})"
    factor = float(scale or 1)

    def expected():
        return (a.astype(F64) @ b.astype(F64) * factor).astype(wide)

    return Case(body, {"a": left, "b": right}, expected, kind)


def halves():
    both = bfloat16, bfloat16
    for transposed in "", "a", "b", "ab":
        yield widened(53, 1100, 70, both, transposed, "bf16")
        yield widened(19, 37, 531, both, transposed, "bf16", batch=(2,))
        yield widened(3, 1101, 37, (F16, bfloat16), transposed, "f32")
        yield widened(50, 530, 67, (F16, F32), transposed, "f32")
    yield widened(1, 4200, 70, (F32, F16), "b", "f32")
    yield widened(17, 30, 3300, (F32, bfloat16), "", "f32")
    yield widened(1, 70, 600, both, "", "f32")
    yield widened(13, 70, 130, (F16, F32), "", "f32")
    yield widened(2, 600, 9, (F32, bfloat16), "b", "f32", scale="3")
    yield widened(2, 40, 9, (F16, F32), "b", "f32")
    yield widened(70, 40, 1, both, "", "f32")
    yield widened(70, 40, 1, both, "a", "f32")
    yield widened(2, 3, 2, both, "", "f32", batch=(3, 2))
    yield widened(20, 64, 20, both, "", "bf16", scale="0.5")
    yield widened(20, 64, 20, both, "", "f32", scale="1.001953125")
    yield widened(20, 64, 20, (F32, bfloat16), "", "f32")
    yield widened(20, 64, 20, (bfloat16, np.int8), "", "bf16")
    yield widened(50, 300, 270, (F32, F32), "a", "f64", wide=F64)


def integers():
    yield widened(20, 531, 70, (np.int8, np.uint8), "", "i16", wide=np.int32)
    yield widened(50, 70, 33, (np.int8, np.int8), "ab", "i16", wide=np.int32)
    yield widened(1, 300, 33, (np.uint8, np.int8), "b", "i32", wide=np.int32)
    a, b = (RNG.integers(-(2**31), 2**31, s).astype(np.int32) for s in [(21, 70), (70, 35)])
    yield Case("a.matmul(b)", {"a": a, "b": b}, lambda: a @ b, "i32")


def unpacked(q, distance):
    pairs = q.reshape(*q.shape[:-1], -1, 1, distance)
    return np.concatenate([pairs & 15, pairs >> 4], -2).reshape(*q.shape[:-1], -1).astype(F64)


# The dtype and the share of a byte of each code, and how Kina and NumPy decode it.
CODES = {
    "signed": (np.int8, 1, "q.cast(F32)", lambda q: q.astype(F64)),
    "unsigned": (np.uint8, 1, "(q.cast(I32) - 3).cast(F32)", lambda q: q - 3.0),
    "halves": (np.uint8, 2, "nibbles(q, 16).cast(F32) - 8", lambda q: unpacked(q, 16) - 8),
    "neighbours": (
        np.uint8,
        2,
        "(bit_xor(nibbles(q, 1), 8).cast(I8) - 8).cast(F32)",
        lambda q: (unpacked(q, 1) + 8) % 16 - 8,
    ),
    "shifted": (np.uint8, 2, "shifted(q).cast(F32) - 5", lambda q: unpacked(q, 16) - 5),
    "joined": (
        np.uint8,
        2,
        "concat((bit_and(q, 15), shift_right(q, 4)), -1).cast(F32) - 8",
        lambda q: unpacked(q, 16) - 8,
    ),
    "stacked": (
        np.uint8,
        2,
        "stack(((q % 16).cast(F32), (q / 16).cast(F32)), -1).reshape([..shape(q)[:-1], 32])",
        lambda q: unpacked(q, 1),
    ),
    "offset": (np.uint8, 1, "bit_xor(q, 128).cast(I8).cast(F32)", lambda q: q - 128.0),
    "squares": (np.uint8, 2, "pow(nibbles(q, 16).cast(F32), 2)", lambda q: unpacked(q, 16) ** 2),
}


def quantised(m, k, n, codes, kind="bytes", block=32, half=bfloat16, batch=(), body=None):
    dtype, per_byte, decoding, decode = CODES[codes]
    q = any_bytes(dtype, *batch, n, k // block, block // per_byte)
    # Only the first block of a row has large codes, or a long sum would be rounded.
    p = RNG.integers(-2, 3, (*batch, m, k // 32, 32)).astype(np.int8)
    p[..., 0, :] = any_bytes(np.int8, *batch, m, 32)
    r, s = (RNG.choice([-1, 1, 2], x.shape[:-1]).astype(half) for x in (p, q))
    operands = f"let (x, w) = (scaled(p.cast(F32), r), scaled({decoding}, s)) in "

    def expected():
        x = (p * r.astype(F64)[..., None]).reshape(*batch, m, k)
        w = (decode(q) * s.astype(F64)[..., None]).reshape(*batch, n, k)
        return np.ascontiguousarray((w @ x.mT if body else x @ w.mT) + 1, F32)

    arguments = {"p": p, "r": r, "q": q, "s": s}
    return Case(f"{operands}{body or 'x.matmul(w.transpose())'} + 1", arguments, expected, kind)


def scaled_bytes():
    for codes, m in itertools.product(["signed", "unsigned", "halves", "neighbours"], [1, 13]):
        half = F16 if codes in ("unsigned", "neighbours") else bfloat16
        yield quantised(m, 160, 37, codes, half=half)
    yield quantised(5, 576, 300, "halves", batch=(2,))
    yield quantised(1, 16416, 5, "signed")
    yield quantised(9, 2080, 70, "halves")
    yield quantised(200, 128, 33, "signed", batch=(2,))
    for codes in "shifted", "joined", "stacked", "offset":
        yield quantised(1, 128, 9, codes)
    yield quantised(2, 256, 9, "halves", block=128)
    yield quantised(10, 256, 9, "signed", block=256)
    yield quantised(3, 128, 40, "halves", body="w.matmul(x.transpose())")
    yield quantised(3, 128, 40, "signed", kind="f32", block=16)
    yield quantised(30, 128, 40, "squares", kind="f32")
    for m in 1, 30:
        yield quantised(m, 96, 21, "stacked", kind="f32")
    for m in 1, 30:
        x, q, s = small(F32, m, 70), any_bytes(np.uint8, 70, 19, 16), small(bfloat16, 70, 19)
        w = ((unpacked(q, 16) - 8) * s.astype(F64)[..., None]).reshape(70, -1)
        body = "x.matmul(scaled(nibbles(q, 16).cast(F32) - 8, s))"
        yield Case(body, {"x": x, "q": q, "s": s}, lambda x=x, w=w: (x @ w).astype(F32), "f32")


def convolution(channels, stride, kind):
    x, w = small(F32, 2, 19, 17, channels), small(F32, 3, 3, channels, 20)
    patches = sliding_window_view(x, (3, 3), (1, 2))[:, ::stride, ::stride]
    ct, conv = small(F32, *patches.shape[:3], 20), f"nn.conv2d(x, w, stride = {stride})"
    yield Case(conv, {"x": x, "w": w}, lambda: np.einsum("nhwcij,ijco->nhwo", patches, w), kind)
    yield Case(
        f"let (_, g) = handle (fn(w) {{ {conv} }})(w) with reverseMode(ct) in g",
        {"x": x, "w": w, "ct": ct},
        lambda: np.einsum("nhwcij,nhwo->ijco", patches, ct),
        kind,
    )


def epilogue(dtype, kind, batch, m, k, n):
    a, b, c = small(dtype, batch, m, k), small(F32, batch, k, n), small(F32, n // 2)
    body = f"a.cast(F32).matmul(b).reshape([{batch}, {m}, 2, -1]).transpose([2, 1, 0, 3])"
    body = f"let y = {body} in (y + c.broadcast(shape(y)) + iota(F32, shape(y), 1)).cast(F16)"

    def expected():
        y = (a @ b).reshape(batch, m, 2, -1).transpose(2, 1, 0, 3)
        return (y + c + np.arange(m, dtype=F32)[:, None, None]).astype(F16)

    return Case(body, {"a": a, "b": b, "c": c}, expected, kind)


CASES = [
    *halves(),
    *integers(),
    *scaled_bytes(),
    *convolution(3, 2, "f32"),
    *convolution(24, 1, None),
    epilogue(F32, "f32", 3, 20, 7, 34),
    epilogue(F16, "f32", 2, 400, 9, 150),
    epilogue(F16, "f32", 1, 40, 2100, 100),
    epilogue(F32, None, 2, 40, 600, 150),
]
SOURCE = PRELUDE + "".join(case.source(f"p{number}") for number, case in enumerate(CASES))
