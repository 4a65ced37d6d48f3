"""Flat buffers: their types, and the ops that make them."""

from functools import cache
from typing import cast

from xdsl.dialects.builtin import FixedBitwidthType, IndexType, MemRefType, NoneAttr, StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def, prop_def, result_def

from kina.dialects.kina.base import IntAttr, require
from kina.dialects.kina.types import Placement

HOST, DEVICE = NoneAttr(), StringAttr("device")
"""The memory space of a buffer, which is also the encoding of its tensor in linalg."""


@cache
def buffer_type(element: Attribute, size: int, space: Attribute = HOST) -> MemRefType:
    return MemRefType(element, [size], memory_space=space)


def space_of(buffer: SSAValue) -> Attribute:
    return cast(MemRefType, buffer.type).memory_space


def placement_of(buffer: SSAValue) -> Placement:
    return Placement.HOST if isinstance(space_of(buffer), NoneAttr) else Placement.DEVICE


def element_of(buffer: SSAValue) -> Attribute:
    return cast(MemRefType, buffer.type).element_type


def size_of(buffer: SSAValue) -> int:
    return cast(MemRefType, buffer.type).get_shape()[0]


def itemsize(buffer: SSAValue) -> int:
    """Bytes in an element. Positions are counted, not stored, so one takes a single address."""
    element = element_of(buffer)
    return element.size if isinstance(element, FixedBitwidthType) else 1


def is_positions(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, PositionsOp)


@irdl_op_definition
class AllocOp(IRDLOperation):
    """A temporary buffer. Once planned, it lies `offset` bytes into the arena.

    Inside a `plan.kernel`, only the rows that a thread is working on exist.
    """

    name = "plan.alloc"
    offset = opt_prop_def(IntAttr)
    buffer = result_def(MemRefType)
    assembly_format = "(`at` $offset^)? attr-dict `:` type($buffer)"

    @staticmethod
    def of(element: Attribute, size: int, space: Attribute = HOST) -> "AllocOp":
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
    """A buffer whose every element is its own position. It takes no memory."""

    name = "plan.positions"
    buffer = result_def(MemRefType)
    assembly_format = "attr-dict `:` type($buffer)"

    def __init__(self) -> None:
        super().__init__(result_types=[buffer_type(IndexType(), 0)])
