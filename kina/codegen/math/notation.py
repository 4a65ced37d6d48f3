"""The notation of the math functions: arithmetic on `Lanes` emits `arith` ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import AnyFloat, f32, f64, i32, i64
from xdsl.ir import Attribute, SSAValue

from kina.dialects.builder import Builder, element_type

Operand: TypeAlias = "Lanes | float"
"""A number takes the type of the lanes beside it."""


class Format(NamedTuple):
    """A binary floating-point format."""

    type: Attribute
    integer: Attribute
    """The integer type of the same width."""
    fraction_bits: int
    bias: int


F32, F64 = Format(f32, i32, 23, 127), Format(f64, i64, 52, 1023)


@dataclass(frozen=True, slots=True)
class Lanes:
    """A scalar or a vector, of floats, signed integers or truth values."""

    value: SSAValue
    builder: Builder

    @property
    def format(self) -> Format:
        """Of these floats, or of the floats whose bits these integers are."""
        return F32 if element_type(self.value.type) in (f32, i32) else F64

    @property
    def _is_float(self) -> bool:
        return isinstance(element_type(self.value.type), AnyFloat)

    def like(self, other: Operand) -> "Lanes":
        if isinstance(other, Lanes):
            return other
        return Lanes(self.builder.constant(other, self.value.type), self.builder)

    def apply(self, name: str, *others: Operand) -> "Lanes":
        operands = (self.like(other).value for other in others)
        return Lanes(self.builder(name, self.value, *operands), self.builder)

    def convert(self, name: str, element: Attribute) -> "Lanes":
        return Lanes(self.builder.convert(name, self.value, element), self.builder)

    def compare(self, predicate: str, other: Operand) -> "Lanes":
        result = self.builder.compare(predicate, self.value, self.like(other).value)
        return Lanes(result, self.builder)

    def __add__(self, other: Operand) -> "Lanes":
        return self.apply("addf" if self._is_float else "addi", other)

    def __sub__(self, other: Operand) -> "Lanes":
        return self.apply("subf" if self._is_float else "subi", other)

    def __rsub__(self, other: float) -> "Lanes":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Lanes":
        return self.apply("mulf", other)

    def __truediv__(self, other: Operand) -> "Lanes":
        return self.apply("divf", other)

    def __neg__(self) -> "Lanes":
        return self.apply("negf")

    def __abs__(self) -> "Lanes":
        return self.apply("math.absf")

    def __lt__(self, other: Operand) -> "Lanes":
        return self.compare("olt" if self._is_float else "slt", other)

    def __gt__(self, other: Operand) -> "Lanes":
        return self.compare("ogt" if self._is_float else "sgt", other)

    def __and__(self, other: Operand) -> "Lanes":
        return self.apply("andi", other)

    def __or__(self, other: Operand) -> "Lanes":
        return self.apply("ori", other)

    def __lshift__(self, count: int) -> "Lanes":
        return self.apply("shli", count)

    def __rshift__(self, count: int) -> "Lanes":
        return self.apply("shrsi", count)

    def equals(self, other: Operand) -> "Lanes":
        return self.compare("oeq" if self._is_float else "eq", other)

    def bits(self) -> "Lanes":
        return self.convert("bitcast", self.format.integer)

    def as_float(self) -> "Lanes":
        """The inverse of `bits`."""
        return self.convert("bitcast", self.format.type)

    def with_sign_of(self, other: "Lanes") -> "Lanes":
        return self.apply("math.copysign", other)

    def rounded(self) -> "Lanes":
        return self.apply("math.roundeven")

    def at_most(self, bound: float) -> "Lanes":
        """NaN passes through this and `at_least`."""
        return where(self > bound, bound, self)

    def at_least(self, bound: float) -> "Lanes":
        return where(self < bound, bound, self)


def where(condition: Lanes, on_true: Operand, on_false: Operand) -> Lanes:
    """At least one of the two choices must not be a number."""
    choices = (x.value if isinstance(x, Lanes) else x for x in (on_true, on_false))
    return Lanes(condition.builder.select(condition.value, *choices), condition.builder)


def fma(a: Lanes, b: Operand, c: Operand) -> Lanes:
    """`a * b + c`, rounded once."""
    return a.apply("math.fma", b, c)


def polynomial(coefficients: Sequence[float], x: Lanes) -> Lanes:
    """The highest power comes first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def nearest_integer(x: Lanes, factor: float, offset: int = 0) -> tuple[Lanes, Lanes]:
    """`x * factor` rounded, and an integer whose low bits are those of that plus `offset`."""
    # Adding this leaves no room for a fraction, as long as the product is small.
    rounder = 1.5 * 2**x.format.fraction_bits + offset
    shifted = fma(x, factor, rounder)
    return shifted - rounder, shifted.bits()


def widened(x: Lanes) -> Lanes:
    return x if x.format is F64 else x.convert("extf", f64)


def narrowed(x: Lanes, format: Format) -> Lanes:
    return x if x.format is format else x.convert("truncf", format.type)


def rarely(
    condition: Lanes,
    compute: Callable[[Lanes], Sequence[Lanes]],
    x: Lanes,
    otherwise: Sequence[Lanes],
) -> list[Lanes]:
    """`compute(x)` where `condition` holds. It is skipped when that is nowhere."""
    outer = x.builder

    def body(e: Builder) -> list[SSAValue]:
        pairs = zip(compute(Lanes(x.value, e)), otherwise, strict=True)
        return [e.select(condition.value, new.value, old.value) for new, old in pairs]

    results = outer.when(outer.any_lane(condition.value), body, [old.value for old in otherwise])
    return [Lanes(result, outer) for result in results]


def repeat(
    condition: Callable[..., Lanes], step: Callable[..., Sequence[Lanes]], *initial: Lanes
) -> list[Lanes]:
    """Applies `step` in each lane for as long as `condition` holds there.

    Both take the lanes' state as arguments, and may use no other `Lanes`.
    """

    def goes_on(e: Builder, values: Sequence[SSAValue]) -> SSAValue:
        return e.any_lane(condition(*(Lanes(value, e) for value in values)).value)

    def advance(e: Builder, values: Sequence[SSAValue]) -> list[SSAValue]:
        state = [Lanes(value, e) for value in values]
        going = condition(*state)
        return [where(going, *pair).value for pair in zip(step(*state), state, strict=True)]

    outer = initial[0].builder
    results = outer.while_(goes_on, advance, [each.value for each in initial])
    return [Lanes(result, outer) for result in results]
