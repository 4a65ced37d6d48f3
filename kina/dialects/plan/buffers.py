"""Flat buffers: their types, and the ops that make them."""

from functools import cache
from typing import cast

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    FixedBitwidthType,
    IndexType,
    MemRefLayoutAttr,
    MemRefType,
    NoneAttr,
    StringAttr,
    UnitAttr,
)
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from kina.dialects.kina.base import IntAttr, SizeAttr, require
from kina.dialects.kina.types import Placement, read_size, spell_size
from kina.symbolic import Size

HOST, DEVICE = NoneAttr(), StringAttr("device")
"""The memory space of a buffer, which is also the encoding of its tensor in linalg."""


@irdl_attr_definition
class LengthAttr(MemRefLayoutAttr, Data[Size]):
    """What the `?` of a buffer is. It is the type's layout, so that equal types have one size."""

    name = "plan.length"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Size:
        with parser.in_angle_brackets():
            return read_size(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{spell_size(self.data)}>")

    def get_affine_map(self) -> AffineMap:
        return AffineMap.identity(1)


@cache
def buffer_type(element: Attribute, size: Size, space: Attribute = HOST) -> MemRefType:
    if isinstance(size, int):
        return MemRefType(element, [size], memory_space=space)
    return MemRefType(element, [DYNAMIC_INDEX], LengthAttr(size), space)


def space_of(buffer: SSAValue) -> Attribute:
    return cast(MemRefType, buffer.type).memory_space


def placement_of(buffer: SSAValue) -> Placement:
    return Placement.HOST if isinstance(space_of(buffer), NoneAttr) else Placement.DEVICE


def element_of(buffer: SSAValue) -> Attribute:
    return cast(MemRefType, buffer.type).element_type


def size_of(buffer: SSAValue) -> Size:
    type = cast(MemRefType, buffer.type)
    return type.layout.data if isinstance(type.layout, LengthAttr) else type.get_shape()[0]


def itemsize(buffer: SSAValue) -> int:
    """Bytes in an element. Positions are counted, not stored, so one takes a single address."""
    element = element_of(buffer)
    return element.size if isinstance(element, FixedBitwidthType) else 1


def is_positions(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, PositionsOp)


@irdl_op_definition
class AllocOp(IRDLOperation):
    """A temporary buffer. Once planned, it lies `offset` bytes into the arena.

    Inside a `plan.kernel`, only the rows that a thread is working on exist. One that is `local` is
    a variable of its function, and no part of the arena.
    """

    name = "plan.alloc"
    offset = opt_prop_def(IntAttr)
    local = opt_prop_def(UnitAttr)
    buffer = result_def(MemRefType)
    assembly_format = "(`at` $offset^)? (`local` $local^)? attr-dict `:` type($buffer)"

    @staticmethod
    def of(element: Attribute, size: Size, space: Attribute = HOST) -> "AllocOp":
        return AllocOp.create(result_types=[buffer_type(element, size, space)])


@irdl_op_definition
class ConstantOp(IRDLOperation):
    """A read-only buffer with these bytes, in hexadecimal.

    A target that keeps all of its constants together says at which `offset` it put this one.
    """

    name = "plan.constant"
    contents = prop_def(StringAttr)
    offset = opt_prop_def(IntAttr)
    buffer = result_def(MemRefType)
    assembly_format = "$contents (`at` $offset^)? attr-dict `:` type($buffer)"

    def verify_(self) -> None:
        size = size_of(self.buffer) * itemsize(self.buffer)
        require(len(self.contents.data) == 2 * size, f"its type needs {size} bytes")


@irdl_op_definition
class PositionsOp(IRDLOperation):
    """A buffer whose every element is its own position. It takes no memory.

    A region of scalar ops reads a run-time size from it, as a view with that offset and no strides.
    """

    name = "plan.positions"
    buffer = result_def(MemRefType)
    assembly_format = "attr-dict `:` type($buffer)"

    def __init__(self) -> None:
        super().__init__(result_types=[buffer_type(IndexType(), 0)])


@irdl_op_definition
class SizeOp(IRDLOperation):
    """A run-time size as an index, for the bound of a loop or the position of a row."""

    name = "plan.size"
    size = prop_def(SizeAttr)
    result = result_def(IndexType)
    assembly_format = "$size attr-dict"

    def __init__(self, size: Size):
        super().__init__(properties={"size": SizeAttr(size)}, result_types=[IndexType()])
