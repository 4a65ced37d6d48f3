"""The constant tables and the declarations that the host's code uses."""

import struct
from collections.abc import Callable, Hashable, Sequence

from xdsl.dialects import func, llvm
from xdsl.dialects.builtin import (
    BytesAttr,
    DenseIntOrFPElementsAttr,
    IntegerType,
    ModuleOp,
    TensorType,
    i8,
    i64,
)
from xdsl.ir import Attribute, SSAValue

from kina.codegen.tables import Table, flatten
from kina.dialects.builder import Builder
from kina.symbolic import fixed

POINTER = llvm.LLVMPointerType()


def element_address(e: Builder, base: SSAValue, position: int) -> SSAValue:
    """In an array of pointers."""
    return e.add(llvm.GEPOp(base, [position], POINTER)).result


def load(e: Builder, address: SSAValue, type: Attribute = POINTER) -> SSAValue:
    return e.add(llvm.LoadOp(address, type)).dereferenced_value


class Symbols:
    """Each is made once for a module, however many functions use it."""

    def __init__(self, module: ModuleOp):
        self._block = module.body.block
        self.functions = {f.sym_name.data: f for f in module.ops if isinstance(f, func.FuncOp)}
        self._data: dict[bytes, str] = {}
        self._shared: dict[Hashable, str] = {}

    def add(self, function: func.FuncOp) -> None:
        self.functions[function.sym_name.data] = function
        self._block.add_op(function)

    def shared(self, stem: str, key: Hashable, define: Callable[[str], func.FuncOp]) -> str:
        """The name of a function that `define` makes, the first time that `key` is seen."""
        if key not in self._shared:
            self._shared[key] = name = f"{stem}_{len(self._shared)}"
            self.add(define(name))
        return self._shared[key]

    def declare(self, name: str, inputs: Sequence[Attribute]) -> str:
        if name not in self.functions:
            self.add(func.FuncOp.external(name, inputs, []))
        return name

    def call(self, e: Builder, name: str, *arguments: SSAValue) -> None:
        """Calls a function of the support code."""
        e.call(self.declare(name, [argument.type for argument in arguments]), arguments)

    def data(self, e: Builder, contents: bytes, element: IntegerType = i8) -> SSAValue:
        """The address of these bytes."""
        if contents not in self._data:
            self._data[contents] = name = f"data_{len(self._data)}"
            count = len(contents) // (8 if element == i64 else 1)
            value = DenseIntOrFPElementsAttr(TensorType(element, [count]), BytesAttr(contents))
            type = llvm.LLVMArrayType(count, element)
            self._block.add_op(
                llvm.GlobalOp(type, name, "private", constant=True, value=value, alignment=8)
            )
        return e.add(llvm.AddressOfOp(self._data[contents], POINTER)).result

    def text(self, e: Builder, text: str) -> SSAValue:
        """The address of a C string."""
        return self.data(e, text.encode(errors="replace") + b"\0")

    def table(self, e: Builder, table: Table) -> SSAValue:
        """The address of a constant copy of it. `Frame.table` also takes run-time sizes."""
        return self.words(e, list(map(fixed, flatten(table))))

    def words(self, e: Builder, words: Sequence[int]) -> SSAValue:
        return self.data(e, struct.pack(f"<{len(words)}q", *words), i64)
