"""Loads and stores at known offsets from an address, and scalar regions on what they give."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import llvm, vector
from xdsl.dialects.builtin import FixedBitwidthType, bf16, i64
from xdsl.ir import Attribute, Block, SSAValue

from kina.dialects.builder import INDEX, Builder, lanes_of, vector_of
from kina.dialects.plan.scalars import arithmetic, yielded
from kina.sizes import CACHE_LINE_BYTES
from kina.targets.cpu.gemm.notation import prefetch


def has_bf16(body: Block) -> bool:
    """Only outlined kernels have their BF16 turned into bits."""
    values = (*body.args, *(op.results[0] for op in arithmetic(body)))
    return any(value.type == bf16 for value in values)


class Cursor(NamedTuple):
    """The address of an element. Positions are not stored, so that of a position is its value."""

    start: SSAValue
    element: Attribute

    def moved(self, e: Builder, distance: SSAValue | int) -> "Cursor":
        if distance == 0:
            return self
        if self.element == INDEX:
            return self._replace(start=e("addi", self.start, distance))
        if isinstance(distance, int) and distance < 2**28:  # what the op holds as a constant
            step = llvm.GEPOp(self.start, [distance], self.element)
        else:
            index = e.constant(distance) if isinstance(distance, int) else distance
            indices = [e.convert("index_cast", index, i64)]
            step = llvm.GEPOp(self.start, [llvm.GEP_USE_SSA_VAL], self.element, indices)
        return self._replace(start=e.add(step).result)

    @property
    def _alignment(self) -> int:
        assert isinstance(self.element, FixedBitwidthType)
        return self.element.size

    def _load(self, e: Builder, type: Attribute) -> SSAValue:
        return e.add(llvm.LoadOp(self.start, type, alignment=self._alignment)).dereferenced_value

    def load(self, e: Builder) -> SSAValue:
        return self.start if self.element == INDEX else self._load(e, self.element)

    def load_row(self, e: Builder, length: int, stride: int) -> SSAValue:
        """A vector that ends with zeros, or a scalar if the elements are all the same one."""
        type = vector_of(self.element, length)
        if stride == 0:
            return self.load(e)
        if stride == 1 and self.element != INDEX:
            row = self._load(e, type)
        else:
            elements = [self.moved(e, n * stride).load(e) for n in range(length)]
            row = e.value("vector.from_elements", elements, type)
        lanes = [min(lane, length) for lane in range(lanes_for(length))]
        return row if len(lanes) == length else e.shuffle(row, e.constant(0, type), lanes)

    def prefetch(self, e: Builder, level: int, is_write: bool = False) -> None:
        prefetch(e, self.start, level, is_write)

    def store(self, e: Builder, value: SSAValue) -> None:
        e.add(llvm.StoreOp(value, self.start, alignment=self._alignment))

    def store_row(self, e: Builder, row: SSAValue, length: int, stride: int) -> None:
        if stride <= 1:
            is_full = lanes_of(row.type) == length
            return self.store(e, row if is_full else e.shuffle(row, row, range(length)))
        for n in range(length):
            element = e.add(vector.ExtractOp(row, [n], self.element)).result
            self.moved(e, n * stride).store(e, element)


def on_stack(e: Builder, element: Attribute, count: int) -> Cursor:
    array = llvm.AllocaOp(e.constant(count, i64), element, alignment=CACHE_LINE_BYTES)
    return Cursor(e.add(array).res, element)


def lanes_for(length: int) -> int:
    """A power of two. LLVM would carry any other vector around a loop as scalars."""
    return 1 << (length - 1).bit_length()


def chunks_of(columns: range, lanes: int) -> list[range]:
    """Whole registers, a power of two of them at a time, and then what is left."""
    chunks: list[range] = []
    while len(columns) > lanes:
        size = lanes_for(len(columns) + 1) // 2
        chunks.append(columns[:size])
        columns = columns[size:]
    return [*chunks, columns] if columns else chunks


def digits_of(e: Builder, number: SSAValue, sizes: Sequence[SSAValue | int]) -> list[SSAValue]:
    """The index along each axis of the element that is `number` in row-major order."""
    digits: list[SSAValue] = []
    for size in reversed(sizes[1:]):
        digits.append(e("remui", number, size))
        number = e("divui", number, size)
    return [number, *reversed(digits)]


def as_row(e: Builder, value: SSAValue, length: int) -> SSAValue:
    return value if lanes_of(value.type) else e.splat(value, lanes_for(length))


def evaluate_rows(e: Builder, body: Block, arguments: Sequence[SSAValue]) -> list[SSAValue]:
    """What `body` yields, for vectors and scalars. What depends only on scalars stays one."""
    values = dict[SSAValue, SSAValue](zip(body.args, arguments, strict=True))
    for op in arithmetic(body):
        operands = [values[operand] for operand in op.operands]
        if lanes := max((lanes_of(operand.type) or 0 for operand in operands), default=0):
            rows = [as_row(e, operand, lanes) for operand in operands]
            type = vector_of(op.results[0].type, lanes)
            values[op.results[0]] = e.value(op.name, rows, type, **op.properties)
        else:
            e.add(op.clone_without_regions(values))
    return [values[value] for value in yielded(body)]
