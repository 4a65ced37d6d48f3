"""Reads a size back from its text."""

import re
from functools import cache

from kina.symbolic.polynomial import Size, maximum, minimum, variable

_FUNCTIONS = {"maximum": maximum, "minimum": minimum}


@cache
def parse_size(text: str) -> Size:
    """The inverse of `str`. Raises `ValueError` for text that is no size."""
    tokens = ["", *reversed(re.findall(r"\w+|\S", text))]

    def accept(token: str) -> bool:
        return tokens[-1] == token and bool(tokens.pop())

    def expect(is_met: bool) -> None:
        if not is_met:
            raise ValueError(f"`{text}` is not a size")

    def sum_before(end: str) -> Size:
        total = term()
        while tokens[-1] in ("+", "-"):
            total += term() if tokens.pop() == "+" else -term()
        expect(tokens.pop() == end)
        return total

    def term() -> Size:
        return factor() * (term() if accept("*") else 1)

    def factor() -> Size:
        if accept("-"):
            return -factor()
        if accept("("):
            return sum_before(")")
        expect(bool(re.fullmatch(r"[0-9]+|[A-Za-z_]\w*", tokens[-1])))
        word = tokens.pop()
        if not accept("("):
            return int(word) if word.isdigit() else variable(word)
        if word in _FUNCTIONS:
            return _FUNCTIONS[word](sum_before(","), sum_before(")"))
        dividend = term()
        expect(word == "floor" and accept("/"))
        divisor = factor()
        expect(divisor != 0 and accept(")"))
        return dividend // divisor

    return sum_before("")
