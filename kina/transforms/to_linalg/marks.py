"""Attributes that keep, in linalg, what later passes would otherwise have to guess.

They are built-in attributes, which upstream MLIR reads and ignores.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.traits import SymbolTable

from kina.dialects.kina import DType, IntAttr, IntsAttr, SizeAttr, Tensor

CONTRACTION = "kina.contraction"
"""On a `linalg.generic`: it is a product of `[..batch, m, k]` and `[..batch, k, n]`."""

COMPOSITE = "kina.composite"
"""On a `func.call` and on its callee: they stand for one `kina` op, which a target runs whole."""


def _built_in(attribute: Attribute) -> Attribute:
    if isinstance(attribute, IntAttr | SizeAttr):
        return IntegerAttr(attribute.data, i64)
    if isinstance(attribute, IntsAttr):
        return DenseArrayBase.from_list(i64, attribute.data)
    return attribute


class Composite(NamedTuple):
    """What a call keeps of its op: the name, the operands' dtypes, properties and regions."""

    attribute: DictionaryAttr

    @staticmethod
    def describing(op: Operation, regions: Sequence[func.FuncOp]) -> "Composite":
        dtypes = ArrayAttr([StringAttr(Tensor.of(x).dtype.name) for x in op.operands])
        properties = {name: _built_in(value) for name, value in op.properties.items()}
        if regions:
            properties["regions"] = ArrayAttr([SymbolRefAttr(each.sym_name) for each in regions])
        name = StringAttr(op.name.removeprefix("kina."))
        return Composite(DictionaryAttr({"op": name, "dtypes": dtypes, **properties}))

    @staticmethod
    def of(call: Operation) -> "Composite | None":
        found = call.attributes.get(COMPOSITE)
        return Composite(found) if isinstance(found, DictionaryAttr) else None

    @property
    def name(self) -> str:
        return cast(StringAttr, self.attribute.data["op"]).data

    @property
    def dtypes(self) -> list[DType]:
        names = cast(ArrayAttr[StringAttr], self.attribute.data["dtypes"])
        return [DType[name.data] for name in names]

    def flags(self, *names: str) -> dict[str, Attribute]:
        """Those of these unit properties that the op has."""
        return {name: self.attribute.data[name] for name in names if name in self.attribute.data}

    def regions(self, call: Operation) -> list[func.FuncOp]:
        """The op's regions, each as a function of scalars."""
        names = cast(ArrayAttr[SymbolRefAttr], self.attribute.data["regions"])
        return [cast(func.FuncOp, SymbolTable.lookup_symbol(call, name)) for name in names]

    def number(self, name: str) -> int:
        return cast(IntegerAttr, self.attribute.data[name]).value.data
