"""MLIR's generic form, for `mlir-opt`.

xDSL's printer spells out each type and attribute afresh and tracks columns, which would make it the
slowest step of a build. This one asks it for each just once.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, Region, SSAValue


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[SSAValue, str] = {}
        self._by_identity: dict[int, str] = {}
        self._by_value: dict[Attribute, str] = {}

    def _text(self, attribute: Attribute) -> str:
        if (text := self._by_identity.get(id(attribute))) is None:
            if (text := self._by_value.get(attribute)) is None:
                text = self._by_value[attribute] = str(attribute)
            self._by_identity[id(attribute)] = text
        return text

    def _define(self, value: SSAValue) -> str:
        self._names[value] = name = f"%{len(self._names)}"
        return name

    def _entries(self, attributes: dict[str, Attribute]) -> str:
        return ", ".join([f'"{name}" = {self._text(value)}' for name, value in attributes.items()])

    def op(self, op: Operation) -> None:
        operands = list(op.operands)
        line = f'"{op.name}"({", ".join([self._names[operand] for operand in operands])})'
        if op.results:
            line = f"{', '.join([self._define(result) for result in op.results])} = {line}"
        if op.properties:
            line += f" <{{{self._entries(op.properties)}}}>"
        for position, region in enumerate(op.regions):
            self.lines.append("}, {" if position else f"{line} ({{")
            self._region(region)
            line = "})"
        if op.attributes:
            line += f" {{{self._entries(op.attributes)}}}"
        inputs = ", ".join([self._text(operand.type) for operand in operands])
        outputs = ", ".join([self._text(result.type) for result in op.results])
        self.lines.append(f"{line} : ({inputs}) -> ({outputs})")

    def _region(self, region: Region) -> None:
        if (block := region.first_block) is not None:
            arguments = [f"{self._define(value)}: {self._text(value.type)}" for value in block.args]
            self.lines.append(f"^entry({', '.join(arguments)}):")
            for op in block.ops:
                self.op(op)


def to_text(module: ModuleOp) -> str:
    """The text of a module whose regions have one block at most, as all of Kina's do."""
    printer = _Printer()
    printer.op(module)
    return "\n".join(printer.lines) + "\n"
