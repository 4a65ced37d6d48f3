"""From the text of a module with one kernel to its instructions."""

import re
from functools import cache
from typing import NamedTuple

from gpu.ptx.types import DTYPES, register_dtype

CARRY = "%carry"
"""The flag that `add.cc` sets. PTX gives it no name."""

_COMMENT = re.compile(r"//.*")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[([^\]]*)\]|\{([^}]*)\}|([^,\s]+)")
_WORD = re.compile(r"[^\s,+{}|]+")


class Address(NamedTuple):
    base: str
    rest: tuple[str, ...]
    """An offset in bytes, or the coordinates in a tensor, or nothing."""


class Instruction(NamedTuple):
    """As `@guard opcode.modifiers.types operands`.

    An operand is a name, a number's text, an `Address`, or a tuple for `{a, b}` and `a|b`.
    """

    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: tuple
    text: str

    @property
    def type(self):
        return self.types[-1]


def elements(operand):
    """Those of a vector. Any other operand counts as a vector of one."""
    return operand if isinstance(operand, tuple) else (operand,)


@cache
def _split_name(name):
    opcode, *suffixes = name.split(".")
    modifiers = tuple(each for each in suffixes if each not in DTYPES)
    return opcode, modifiers, tuple(each for each in suffixes if each in DTYPES)


class Module:
    def __init__(self, text):
        header, _, body = _COMMENT.sub("", text).partition(".reqntid")
        self.parameters = re.findall(r"\.param \.u64 [^,)]*?(\w+)\s*[,)]", header)
        self.block_size = int(re.match(r"\s*(\d+)", body)[1])
        self.instructions = []
        self.labels = {}
        """The number of the instruction that follows each."""
        self.jump_tables = {}
        self.registers = {CARRY: register_dtype("pred")}
        """The dtype of each."""
        self._local_names = {}
        self._read(body[body.index("{") + 1 : body.rindex("}")])

    def _read(self, body):
        """Inline assembly has names of its own between braces, and other copies of it the same."""
        label, depth = None, 0
        for brace, new_label, statement in _STATEMENT.findall(body):
            if brace:
                depth += 1 if brace == "{" else -1
                self._local_names = self._local_names if depth else {}
            elif new_label:
                label = self._declare(new_label, depth)
                self.labels[label] = len(self.instructions)
            elif statement.startswith(".reg"):
                _, type, *names = _WORD.findall(statement.replace(".reg.", ".reg ."))
                for name in names:
                    self._declare_registers(name, register_dtype(type[1:]), depth)
            elif statement.startswith(".branchtargets"):
                self.jump_tables[label] = _WORD.findall(statement)[1:]
            elif not statement.startswith(".pragma"):
                self.instructions.append(self._instruction(statement))

    def _declare(self, name, depth):
        if depth:
            self._local_names[name] = f"%{name}_{len(self.instructions)}_"
        return self._resolve(name)

    def _declare_registers(self, name, dtype, depth):
        """`r<3>` stands for `r0`, `r1` and `r2`."""
        stem, _, count = name.removesuffix(">").partition("<")
        for suffix in range(int(count)) if count else [""]:
            self.registers[self._declare(f"{stem}{suffix}", depth)] = dtype

    def _resolve(self, word):
        if word.startswith("!"):
            return "!" + self._resolve(word[1:])
        return self._local_names.get(word, word)

    def _instruction(self, text):
        guard, name, rest = _INSTRUCTION.match(text).groups()
        operands = tuple(self._operand(*each) for each in _OPERAND.findall(rest))
        return Instruction(self._resolve(guard or "") or None, *_split_name(name), operands, text)

    def _operand(self, address, vector, word):
        if word and "|" not in word:
            return self._resolve(word)
        words = tuple(map(self._resolve, _WORD.findall(address or vector or word)))
        return Address(words[0], words[1:]) if address else words
