"""Sizes that a random program marks as known only at run time."""

import operator

from kina import symbolic


class Marked(int):
    """A run-time size. It is ordered by its value in the call that the program is written for.

    It prints as its expression, and equals only the same expression, as it does for the compiler.
    """

    def __new__(cls, value, size):
        if isinstance(size, int):
            return size
        self = super().__new__(cls, value)
        self.size = size
        return self

    def __eq__(self, other):
        return self.size == expression(other)

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash(self.size)

    def __neg__(self):
        return 0 - self

    def __repr__(self):
        return str(self.size) if self.size.atom else f"({self.size})"


def expression(size):
    return size.size if isinstance(size, Marked) else size


def _lifted(on_values, on_expressions):
    def apply(a, b):
        if not isinstance(a, int) or not isinstance(b, int):
            return NotImplemented
        return Marked(on_values(int(a), int(b)), on_expressions(expression(a), expression(b)))

    return apply


for _name in "add", "sub", "mul", "floordiv", "mod":
    _apply = _lifted(getattr(operator, _name), getattr(operator, _name))
    setattr(Marked, f"__{_name}__", _apply)
    setattr(Marked, f"__r{_name}__", lambda a, b, apply=_apply: apply(b, a))

minimum, maximum = _lifted(min, symbolic.minimum), _lifted(max, symbolic.maximum)


def is_fixed(shape):
    return not any(isinstance(size, Marked) for size in shape)


def size_at(size, values):
    return symbolic.evaluate(expression(size), values)
