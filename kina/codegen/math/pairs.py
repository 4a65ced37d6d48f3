"""Arithmetic in twice the precision, on unevaluated sums of two floats. Products need FMA."""

from dataclasses import dataclass

from kina.codegen.math.notation import Lanes, Operand, fma, where


@dataclass(frozen=True, slots=True)
class Pair:
    """`high + low`, where `low` is about as small as the rounding error of `high`."""

    high: Lanes
    low: Lanes

    @staticmethod
    def constant(parts: tuple[float, ...], like: Lanes) -> "Pair":
        return Pair(like.like(parts[0]), like.like(parts[1]))

    def __neg__(self) -> "Pair":
        return Pair(-self.high, -self.low)

    def plus_smaller(self, other: "Pair") -> "Pair":
        """The sum, where `self` is the larger of the two or else 0."""
        total = ordered_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: "Pair") -> "Pair":
        product = exact_product(self.high, other.high)
        return Pair(product.high, fma(self.high, other.low, fma(self.low, other.high, product.low)))

    def over(self, other: "Pair") -> Lanes:
        """The quotient, rounded to one float."""
        guess = self.high / other.high
        left = fma(-guess, other.low, fma(-guess, other.high, self.high) + self.low)
        return guess + left / other.high

    def where(self, condition: Lanes, otherwise: "Pair") -> "Pair":
        return Pair(
            where(condition, self.high, otherwise.high), where(condition, self.low, otherwise.low)
        )


def ordered_sum(larger: Lanes, smaller: Lanes) -> Pair:
    """The exact sum, if `larger` is the larger in magnitude or else 0."""
    high = larger + smaller
    return Pair(high, (larger - high) + smaller)


def exact_sum(a: Lanes, b: Lanes) -> Pair:
    high = a + b
    from_b = high - a
    return Pair(high, (a - (high - from_b)) + (b - from_b))


def exact_product(a: Lanes, b: Operand) -> Pair:
    high = a * b
    return Pair(high, fma(a, b, -high))
