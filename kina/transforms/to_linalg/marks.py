"""Attributes that keep, in linalg, what later passes would otherwise have to guess.

They are built-in attributes, which upstream MLIR reads and ignores.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import DiagnosticException
from xdsl.utils.hints import isa

from kina.dialects.kina import DType, IntAttr, IntsAttr, Shape, SizeAttr, Tensor
from kina.symbolic import Size, parse_size

CONTRACTION = "kina.contraction"
"""On a `linalg.generic`: it is a product of `[..batch, m, k]` and `[..batch, k, n]`."""

COMPOSITE = "kina.composite"
"""On a `func.call` and on its callee: they stand for one `kina` op, which a target runs whole."""

SIZE = "kina.size"
"""On an op with an `index` result: the run-time size that it works out."""

SIZES = "kina.sizes"
"""On a function, a call or a branch: what each `?` of its signature, or else of its results, is.

Other ops have the sizes of their results among their operands.
"""


def marked_size(attribute: Attribute) -> Size:
    if isinstance(attribute, IntegerAttr):
        return attribute.value.data
    try:
        return parse_size(attribute.data if isinstance(attribute, StringAttr) else str(attribute))
    except ValueError as error:
        raise DiagnosticException(str(error)) from None


def mark_shapes(op: Operation, types: Iterable[Attribute]) -> None:
    """`types` are of the `kina` dialect."""
    sizes = (size for type in types if isa(type, TensorType) for size in Tensor.of(type).shape)
    if texts := [StringAttr(str(size)) for size in sizes if not isinstance(size, int)]:
        op.attributes[SIZES] = ArrayAttr(texts)


def filled_in(shape: Iterable[int], sizes: Iterator[Size]) -> Shape:
    """With the next of `sizes` for each `?`."""
    try:
        return tuple([next(sizes) if size == DYNAMIC_INDEX else size for size in shape])
    except StopIteration:
        raise DiagnosticException(f"cannot bufferize a `?` that `{SIZES}` does not name") from None


def marked_shapes(op: Operation, types: Iterable[Attribute]) -> list[Shape]:
    """The inverse of `mark_shapes`, for the types as they were lowered."""
    texts = op.attributes.get(SIZES)
    sizes = map(marked_size, texts.data if isa(texts, ArrayAttr) else ())
    return [filled_in(cast(TensorType, type).get_shape(), sizes) for type in types]


def _built_in(attribute: Attribute) -> Attribute:
    if isinstance(attribute, IntAttr | SizeAttr):
        size = attribute.data
        return IntegerAttr(size, i64) if isinstance(size, int) else StringAttr(str(size))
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

    def size(self, name: str) -> Size:
        return marked_size(self.attribute.data[name])
