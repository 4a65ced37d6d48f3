"""Arithmetic on integers, bits and predicates. It wraps, as NumPy's does."""

import numpy as np

from gpu.ptx.instructions import exact
from gpu.ptx.instructions.table import runs, sources
from gpu.ptx.parser import CARRY

_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": np.bitwise_count,
}


def _bits(x):
    return 8 * x.itemsize


def _doubled(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


@runs(" ".join(_ELEMENTWISE), floats=False)
def _elementwise(threads, i):
    threads.write(i.operands[0], _ELEMENTWISE[i.opcode](*sources(threads, i)), i.type)


@runs("min max", "relu", floats=False)
def _not_below_zero(threads, i):
    result = _ELEMENTWISE[i.opcode](*sources(threads, i))
    threads.write(i.operands[0], np.maximum(result, 0), i.type)


@runs("add sub addc subc", "cc", floats=False)
def _with_carry(threads, i):
    a, b = (x.view(f"u{x.itemsize}") for x in sources(threads, i))
    carry = threads.read(CARRY, "pred") & i.opcode.endswith("c")
    result = a + b + carry if i.opcode.startswith("add") else a - b - carry
    less, more = (result, a) if i.opcode.startswith("add") else (a, b)
    if "cc" in i.modifiers:
        threads.write(CARRY, (less < more) | ((less == more) & carry))
    threads.write(i.operands[0], result)


@runs("mul mad", "lo hi wide", floats=False)
def _multiply(threads, i):
    target, *factors = i.operands[:3]
    a, b = (threads.read(name, i.type) for name in factors)
    if "lo" in i.modifiers:
        result = a * b
    elif "wide" in i.modifiers:
        result = _doubled(a) * b
    elif _bits(a) == 64:
        result = exact.high_product(a, b)
    else:
        result = (_doubled(a) * b >> _bits(a)).astype(a.dtype)
    if i.opcode == "mad":
        result += threads.read(i.operands[3], f"{i.type[0]}{_bits(result)}")
    threads.write(target, result)


@runs("div rem", floats=False)
def _divide(threads, i):
    """Towards zero. What a divisor of 0 gives is unspecified, so here it is not a likely answer."""
    a, b = sources(threads, i)
    remainder = np.fmod(a, b)
    result = remainder if i.opcode == "rem" else (a - remainder) // b
    threads.write(i.operands[0], np.where(b == 0, 0x5A, result))


@runs("shl shr")
def _shift(threads, i):
    """The count has 32 bits whatever the type. Beyond the width, NumPy shifts all out too."""
    target, value, count = i.operands
    x = threads.read(value, i.type)
    count = np.minimum(threads.read(count, "u32"), _bits(x)).astype(x.dtype)
    threads.write(target, x << count if i.opcode == "shl" else x >> count)


@runs("shf", "l r wrap clamp")
def _funnel_shift(threads, i):
    low, high, count = map(_doubled, sources(threads, i))
    count = count % 32 if "wrap" in i.modifiers else np.minimum(count, 32)
    both = high << 32 | low
    threads.write(i.operands[0], both << count >> 32 if "l" in i.modifiers else both >> count)


def _field(threads, names, like):
    """The first bit and the length of a field, cut off at the end of the word."""
    first, length = (threads.read(name, "u8").astype(like.dtype) for name in names)
    first = np.minimum(first, _bits(like))
    return first, np.minimum(length, _bits(like) - first)


@runs("bfe")
def _extract_field(threads, i):
    x = threads.read(i.operands[1], i.type)
    first, length = _field(threads, i.operands[2:], x)
    spare = _bits(x) - length
    threads.write(i.operands[0], x >> first << spare >> spare)


@runs("bfi")
def _insert_field(threads, i):
    field, x = (threads.read(name, i.type) for name in i.operands[1:3])
    first, length = _field(threads, i.operands[3:], x)
    mask = (1 << length) - 1 << first
    threads.write(i.operands[0], x & ~mask | field << first & mask)


@runs("clz")
def _count_leading_zeros(threads, i):
    (x,) = sources(threads, i)
    for distance in 1, 2, 4, 8, 16, 32:
        x = x | x >> distance
    threads.write(i.operands[0], _bits(x) - np.bitwise_count(x))
