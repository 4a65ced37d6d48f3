"""Ops that make a tensor from nothing."""

import math
from abc import ABC
from collections.abc import Sequence
from typing import Any, Self

from xdsl.ir import Data, SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, prop_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from kina.dialects.kina.base import (
    IntAttr,
    SizeAttr,
    TensorOp,
    require,
    require_axis,
    require_dtype,
)
from kina.dialects.kina.types import NUMERIC, Tensor
from kina.symbolic import Size


def _parse_number(parser: AttrParser) -> str:
    sign = "-" if parser.parse_optional_punctuation("-") else ""
    if name := parser.parse_optional_keyword_in(("inf", "nan")):
        return repr(float(sign + name))
    number = parser.parse_number(context_msg=" as an element")
    return repr(-number if sign else number)


def _spell(number: float) -> str:
    """The shortest exact spelling that MLIR's lexer reads, which wants a point before `e`."""
    text = repr(number)
    return text.replace("e", ".0e") if "e" in text and "." not in text else text


@irdl_attr_definition
class NumbersAttr(Data[tuple[str, ...]]):
    """Exact numbers. They are kept as text, so that -0.0 differs from 0.0 and NaN equals NaN."""

    name = "kina.numbers"

    @property
    def numbers(self) -> list[float]:
        return [int(text) if text.lstrip("-").isdigit() else float(text) for text in self.data]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[str, ...]:
        delimiter = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(delimiter, lambda: _parse_number(parser)))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(_spell, self.numbers))}>")


class LiteralOp(TensorOp, ABC):
    """An op whose elements are written out."""

    elements = prop_def(NumbersAttr)

    def __init__(self, tensor: Tensor, numbers: Sequence[float]):
        convert = tensor.dtype.round if tensor.dtype.is_float else int
        elements = NumbersAttr(tuple(repr(convert(number)) for number in numbers))
        super().__init__(tensor=tensor, elements=elements)

    @classmethod
    def infer(cls, tensor: Tensor, **elements: object) -> Tensor:
        return tensor

    def parameters(self) -> dict[str, Any]:
        return {"tensor": self.type, "numbers": self.elements.numbers}

    def verify_(self) -> None:
        dtype = self.type.dtype
        for number in self.elements.numbers:
            if dtype.is_float:
                exact = math.isnan(number) or dtype.round(number) == number
                fits = isinstance(number, float) and exact
            else:
                fits = isinstance(number, int) and number in dtype.integers
            require(fits, f"{number} is not a value of {dtype.name}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        elements = NumbersAttr(NumbersAttr.parse_parameter(parser))
        parser.parse_punctuation(":")
        tensor = Tensor.of(parser.parse_type())
        if tensor.dtype.is_float:  # 0.1 may be written for the nearest F32
            elements = NumbersAttr(tuple(repr(tensor.dtype.round(n)) for n in elements.numbers))
        return cls.create(result_types=[tensor.ir], properties={"elements": elements})

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.elements.print_parameter(printer)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)


@irdl_op_definition
class FullOp(LiteralOp):
    """A tensor with one value everywhere. Bool is written as 0 or 1."""

    name = "kina.full"

    def __init__(self, tensor: Tensor, number: float):
        super().__init__(tensor, [number])

    @property
    def number(self) -> float:
        return self.elements.numbers[0]

    def parameters(self) -> dict[str, Any]:
        return {"tensor": self.type, "number": self.number}

    def verify_(self) -> None:
        require(len(self.elements.data) == 1, "takes exactly one number")
        super().verify_()


@irdl_op_definition
class ConstantOp(LiteralOp):
    """A tensor with its elements listed in row-major order."""

    name = "kina.constant"

    def verify_(self) -> None:
        count, size = len(self.elements.data), self.type.size
        require(count == size, f"lists {count} numbers for {size} elements")
        super().verify_()


@irdl_op_definition
class IotaOp(TensorOp):
    """Each element is its own position along `axis`."""

    name = "kina.iota"
    axis = prop_def(IntAttr)
    assembly_format = "`axis` $axis attr-dict `:` type($result)"

    def __init__(self, tensor: Tensor, axis: int):
        super().__init__(tensor=tensor, axis=axis)

    @classmethod
    def infer(cls, tensor: Tensor, axis: int) -> Tensor:
        require_axis(tensor, axis)
        require_dtype(tensor, NUMERIC)
        return tensor

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"tensor": self.type}


@irdl_op_definition
class SizeOp(TensorOp):
    """A tensor with a run-time size everywhere, as `kina.cast` converts it from I64."""

    name = "kina.size"
    size = prop_def(SizeAttr)
    assembly_format = "$size attr-dict `:` type($result)"

    def __init__(self, tensor: Tensor, size: Size):
        super().__init__(tensor=tensor, size=size)

    @classmethod
    def infer(cls, tensor: Tensor, size: Size) -> Tensor:
        require_dtype(tensor, NUMERIC)
        return tensor

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"tensor": self.type}


def full_of_size(tensor: Tensor, size: Size) -> FullOp | SizeOp:
    return FullOp(tensor, size) if isinstance(size, int) else SizeOp(tensor, size)


def size_in(value: SSAValue) -> Size | None:
    """The size in every element of an integer `value`, if `kina.full` or `kina.size` made it."""
    number = value.owner.size.data if isinstance(value.owner, SizeOp) else number_of(value)
    return None if isinstance(number, float) or Tensor.of(value).dtype.is_float else number


def number_of(value: SSAValue) -> float | None:
    """The number in every element of `value`, if `kina.full` made it."""
    return value.owner.number if isinstance(value.owner, FullOp) else None
