"""The notation of the product's kernels: arithmetic on `Integer` and `Pointer` builds ops.

Operands are bare pointers, since a memref could not describe strides of any sign.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects import llvm, scf
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, ModuleOp, UnitAttr, i1, i32, i64
from xdsl.ir import Attribute, Block, Region, SSAValue

from kina.codegen.symbols import POINTER
from kina.dialects.builder import INDEX, Builder, like, vector_of
from kina.targets.cpu.gemm.tiling import Tiling

Operand: TypeAlias = "Integer | int"

_ALIGNMENT = 2
"""That of a half type, which may be read in pairs."""
_ALIGNED, _MASKED_ALIGNED = IntegerAttr(_ALIGNMENT, i64), IntegerAttr(_ALIGNMENT, i32)
_ONE_INDEX = DenseArrayBase.from_list(i32, [llvm.GEP_USE_SSA_VAL])
_DATA_CACHE = 1
_HIDDEN = 1


def prefetch(e: Builder, address: SSAValue, level: int, is_write: bool = False) -> None:
    """Asks for a line to be brought to the cache of that level. It never faults."""
    flags = {"rw": int(is_write), "hint": 4 - level, "cache": _DATA_CACHE}
    properties = {name: IntegerAttr(flag, i32) for name, flag in flags.items()}
    e.create("llvm.intr.prefetch", [address], (), **properties)


@dataclass(frozen=True)
class Integer:
    e: "KernelBuilder"
    value: SSAValue

    def apply(self, name: str, other: Operand) -> "Integer":
        return Integer(self.e, self.e(name, self.value, self.e.integer(other).value))

    def __add__(self, other: Operand) -> "Integer":
        return self.apply("addi", other)

    def __sub__(self, other: Operand) -> "Integer":
        return self.apply("subi", other)

    def __mul__(self, other: Operand) -> "Integer":
        return self.apply("muli", other)

    def __floordiv__(self, other: Operand) -> "Integer":
        return self.apply("divui", other)

    def at_most(self, other: Operand) -> "Integer":
        return self.apply("minsi", other)

    def rounded_down(self, multiple: int) -> "Integer":
        return self // multiple * multiple

    def mask(self, lanes: int) -> SSAValue:
        """Selects this many lanes, from the first."""
        count = self.e.convert("index_cast", self.value, INDEX)
        return self.e.value("vector.create_mask", [count], vector_of(i1, lanes))


@dataclass(frozen=True)
class Pointer:
    e: "KernelBuilder"
    value: SSAValue
    element: Attribute

    def __add__(self, count: Operand) -> "Pointer":
        if count == 0:
            return self
        operands = [self.value, self.e.integer(count).value]
        indexing = {"elem_type": self.element, "rawConstantIndices": _ONE_INDEX}
        address = self.e.value("llvm.getelementptr", operands, POINTER, **indexing)
        return Pointer(self.e, address, self.element)

    def to(self, element: Attribute) -> "Pointer":
        return Pointer(self.e, self.value, element)

    def load(self, lanes: int | None = None) -> SSAValue:
        type = vector_of(self.element, lanes) if lanes else self.element
        return self.e.value("llvm.load", [self.value], type, alignment=_ALIGNED)

    def load_masked(self, mask: SSAValue) -> SSAValue:
        """The lanes that are left out are not read, and come back as zero."""
        type = like(mask.type, self.element)
        operands = [self.value, mask, self.e.constant(0, type)]
        return self.e.value("llvm.intr.masked.load", operands, type, alignment=_MASKED_ALIGNED)

    def store(self, value: SSAValue) -> None:
        self.e.create("llvm.store", [value, self.value], alignment=_ALIGNED)

    def store_masked(self, value: SSAValue, mask: SSAValue) -> None:
        operands = [value, self.value, mask]
        self.e.create("llvm.intr.masked.store", operands, alignment=_MASKED_ALIGNED)

    def prefetch(self, level: int) -> None:
        prefetch(self.e, self.value, level)


class KernelBuilder(Builder):
    """Builds one variant's kernels. It follows the code into each region, as its values do."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.module = tiling, ModuleOp([])
        super().__init__(self.module.body.block.add_op)

    @contextmanager
    def _inside(self, block: Block) -> Generator[Sequence[SSAValue]]:
        outer, self._insert = self._insert, block.add_op
        yield block.args
        self._insert = outer

    def symbol(self, name: str) -> str:
        return f"kina_{name}_{self.tiling.variant}"

    @contextmanager
    def function(
        self, name: str, signature: Sequence[Attribute]
    ) -> Generator[tuple[list[Pointer], list[Integer]]]:
        """Defines a kernel, which only the library can call. Gives its pointers and integers."""
        block = Block(arg_types=signature)
        self.constant = Builder.at_end(block).constant
        pointers = [Pointer(self, x, self.tiling.element) for x in block.args if x.type == POINTER]
        with self._inside(block):
            yield pointers, [Integer(self, x) for x in block.args if x.type == i64]
            self.add(llvm.ReturnOp())
        function = llvm.FuncOp(
            self.symbol(name),
            llvm.LLVMFunctionType(signature),
            llvm.LinkageAttr("external"),
            visibility=_HIDDEN,
            body=Region(block),
            other_props={"no_inline": UnitAttr(), "no_unwind": UnitAttr()},
        )
        self.add(function)

    def integer(self, x: Operand) -> Integer:
        return x if isinstance(x, Integer) else Integer(self, self.constant(x, i64))

    @contextmanager
    def for_(self, start: Operand, stop: Operand, step: int = 1) -> Generator[Integer]:
        first, last, stride = (self.integer(x).value for x in (start, stop, step))
        with self._inside(body := Block(arg_types=[i64])) as (index,):
            yield Integer(self, index)
            self.add(scf.YieldOp())
        self.add(scf.ForOp(first, last, stride, [], body))

    def fold(
        self,
        body: Callable[[Integer, Sequence[SSAValue]], Sequence[SSAValue]],
        initial: Sequence[SSAValue],
        start: Operand,
        stop: Operand,
        step: int = 1,
    ) -> Sequence[SSAValue]:
        """A loop that carries values: `body(index, carried)` gives the next ones."""
        first, last, stride = (self.integer(x).value for x in (start, stop, step))
        block = Block(arg_types=[i64, *(value.type for value in initial)])
        with self._inside(block) as (index, *carried):
            self.add(scf.YieldOp(*body(Integer(self, index), carried)))
        return self.add(scf.ForOp(first, last, stride, initial, block)).results

    @contextmanager
    def if_(self, x: Integer, predicate: str, number: int) -> Generator[None]:
        holds = self.compare(predicate, x.value, number)
        with self._inside(body := Block()):
            yield
            self.add(scf.YieldOp())
        self.add(scf.IfOp(holds, [], Region(body)))
