"""Numbers that carry their first and second derivatives along one direction, in long doubles."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Jet:
    value: np.ndarray
    first: np.ndarray
    second: np.ndarray

    __array_ufunc__ = None  # so that an array beside a jet leaves the arithmetic to the jet

    def __iter__(self):
        return iter((self.value, self.first, self.second))

    def linear(self, f):
        return Jet(*map(f, self))

    def through(self, value, first, second):
        """The chain rule, given a function and its two derivatives at this value."""
        return Jet(value, first * self.first, second * self.first**2 + first * self.second)

    def __add__(self, other):
        if not isinstance(other, Jet):
            return Jet(self.value + other, self.first, self.second)
        return Jet(*(a + b for a, b in zip(self, other, strict=True)))

    def __sub__(self, other):
        return self + other * -1

    def __mul__(self, other):
        if not isinstance(other, Jet):
            return self.linear(lambda part: part * other)
        (a, da, dda), (b, db, ddb) = self, other
        return Jet(a * b, a * db + da * b, a * ddb + 2 * da * db + dda * b)

    def __pow__(self, n):
        x = self.value
        return self.through(x**n, n * x ** (n - 1), n * (n - 1) * x ** (n - 2))

    def exp(self):
        return self.through(*[np.exp(self.value)] * 3)

    def log(self):
        return self.through(np.log(self.value), 1 / self.value, -1 / self.value**2)

    def sum(self):
        """Of each row."""
        return self.linear(lambda part: part.sum(-1, keepdims=True))

    def mean(self):
        return self.linear(lambda part: part.mean(-1, keepdims=True))
