"""Finds the function for an instruction. One with a modifier that nobody lists is refused."""

import re
from collections import defaultdict
from functools import cache

from gpu.ptx.faults import Unsupported
from gpu.ptx.types import is_float

_TABLE = defaultdict(list)


def runs(opcodes, modifiers="", floats=None):
    """Marks a function of the threads and an instruction as the meaning of some opcodes.

    Both lists are separated by spaces, and each modifier is a regular expression. `floats`, unless
    it is None, says whether the instruction's type must be a float or must not be.
    """

    def add(function):
        for opcode in opcodes.split():
            _TABLE[opcode].append((re.compile("|".join(modifiers.split())), floats, function))
        return function

    return add


@cache
def _find(opcode, modifiers, types):
    for known, floats, function in _TABLE[opcode]:
        if all(map(known.fullmatch, modifiers)) and (
            floats is None or floats == is_float(types[-1])
        ):
            return function
    raise Unsupported(".".join((opcode, *modifiers, *types)))


def meaning_of(instruction):
    return _find(instruction.opcode, instruction.modifiers, instruction.types)


def sources(threads, instruction):
    """The operands after the first, in the instruction's type."""
    return [threads.read(name, instruction.type) for name in instruction.operands[1:]]
