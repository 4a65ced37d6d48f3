"""Lowers a planned function to calls into `targets/cpu/support/launch.c`.

Each call gets a constant table of sizes, offsets and strides, whose layout that file declares. A
buffer is named there by a slot: a place in the array of base addresses that the call is given.
"""

import itertools
import struct
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import cast

from xdsl.context import Context
from xdsl.dialects import cf, func, llvm
from xdsl.dialects.builtin import (
    BytesAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    FunctionType,
    IntegerAttr,
    IntegerType,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnrealizedConversionCastOp,
    i8,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kina.codegen.bodies import CompiledBody, Step
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder, define
from kina.dialects.kina import IntAttr, IntsAttr
from kina.dialects.kina.module import is_public
from kina.dialects.plan import View
from kina.transforms.plan.arena import ARENA_ATTRIBUTE, SHAREABLE_ATTRIBUTE, padded
from kina.transforms.plan.steps import describe

POINTER = llvm.LLVMPointerType()
_KERNEL = FunctionType.from_lists([POINTER, INDEX, INDEX], [])
_GEMM = FunctionType.from_lists([POINTER, POINTER], [])
_SIZES = llvm.LLVMArrayType(1, i64)
_DESCRIPTOR = llvm.LLVMStructType.from_type_list([POINTER, POINTER, i64, _SIZES, _SIZES])

_SCRATCH_SLOT, _NULL_SLOT = -1, -2
_PARALLEL_COPY_BYTES = 1 << 17


def element_address(e: Builder, base: SSAValue, position: int) -> SSAValue:
    return e.add(llvm.GEPOp(base, [position], POINTER)).result


def load(e: Builder, address: SSAValue, type: Attribute = POINTER) -> SSAValue:
    return e.add(llvm.LoadOp(address, type)).dereferenced_value


class Symbols:
    """The tables, declarations and kernel entries that the bodies of one module share."""

    def __init__(self, module: ModuleOp):
        self._block = module.body.block
        self._functions = {f.sym_name.data: f for f in module.ops if isinstance(f, func.FuncOp)}
        self._data: dict[bytes, str] = {}
        self.step_numbers = itertools.count()

    def _add(self, function: func.FuncOp) -> None:
        self._functions[function.sym_name.data] = function
        self._block.add_op(function)

    def declare(self, name: str, inputs: Sequence[Attribute]) -> str:
        if name not in self._functions:
            self._add(func.FuncOp.external(name, inputs, []))
        return name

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

    def table(self, e: Builder, numbers: Sequence[int]) -> SSAValue:
        return self.data(e, struct.pack(f"<{len(numbers)}q", *numbers), i64)

    def entry(self, e: Builder, kernel: str) -> SSAValue:
        """A pointer to a function that calls `kernel` with the addresses in an array."""
        types = self._functions[kernel].function_type.inputs.data[:-2]

        def unpack(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
            addresses, *sizes = arguments
            blank = e.add(llvm.ZeroOp(result_types=[_DESCRIPTOR])).res

            def operand(position: int, type: Attribute) -> SSAValue:
                address = element_address(e, addresses, position)
                if type == INDEX:
                    return e.convert("index_cast", load(e, address, i64), INDEX)
                field = DenseArrayBase.from_list(i64, [1])
                descriptor = e.add(llvm.InsertValueOp(field, blank, load(e, address))).res
                return e.add(UnrealizedConversionCastOp.get([descriptor], [type])).results[0]

            e.call(kernel, [*(operand(*pair) for pair in enumerate(types)), *sizes])
            return []

        if (name := f"{kernel}_entry") not in self._functions:
            self._add(define(name, _KERNEL.inputs.data, unpack))
        return e.value("func.constant", [], _KERNEL, value=SymbolRefAttr(name))


class Body:
    """Rewrites one function in place, to take the call and the slots."""

    def __init__(self, function: func.FuncOp, symbols: Symbols, profile: bool):
        self._function, self._symbols = function, symbols
        self._entry = function.body.block
        self._leaves = list(self._entry.args)
        self._slots: dict[SSAValue, int] = {leaf: leaf.index for leaf in self._leaves}
        self._call, self._array = (self._entry.insert_arg(POINTER, n) for n in range(2))
        self._arena = len(self._leaves)
        self._fixed_slots = self._slot_count = self._next_slot = self._arena + 1
        self._scratch_bytes = 0
        self._products: set[str] = set()
        self._is_parallel = False
        self._steps: list[Step] = []
        self._profile = profile

    def lower(self, symbol: str) -> CompiledBody:
        function = self._function
        ops = [op for op in function.walk() if not isinstance(op.parent_op(), plan.KernelOp)]
        for op in ops:
            e = Builder(lambda new, op=op: _insert_before(new, op))
            with self._recorded(op, e):
                self._lower(op, e)
        for op in reversed(ops):
            if op.dialect_name() == "plan" or isinstance(op, cf.AssertOp):
                cast(Block, op.parent).erase_op(op)
        for leaf in reversed(self._leaves):
            self._entry.erase_arg(leaf)
        pairs = cast(IntsAttr, function.attributes[SHAREABLE_ATTRIBUTE]).data
        body = CompiledBody(
            export=function.sym_name.data,
            symbol=symbol,
            slot_count=self._slot_count,
            arena_bytes=cast(IntegerAttr, function.attributes[ARENA_ATTRIBUTE]).value.data,
            scratch_bytes=self._scratch_bytes,
            product_types=frozenset(self._products),
            is_parallel=self._is_parallel or bool(self._products),
            steps=tuple(self._steps),
            shareable=frozenset(zip(pairs[::2], pairs[1::2], strict=True)),
        )
        function.attributes.clear()
        function.sym_name = StringAttr(symbol)
        function.function_type = FunctionType.from_lists(self._entry.arg_types, [])
        return body

    @contextmanager
    def _recorded(self, op: Operation, e: Builder) -> Generator[None]:
        """Lists a step, and has a profiled library time it. See `profile.c`."""
        if not isinstance(op, plan.KernelOp | plan.MatmulOp | plan.CopyOp | plan.LaunchOp):
            yield
            return
        self._steps.append(step := describe(op))
        if self._profile:
            e.call(self._symbols.declare("kina_profile_start", []), [])
        yield
        if self._profile:
            numbers = struct.pack(
                "<3q", next(self._symbols.step_numbers), step.operations, step.traffic
            )
            text = f"{self._function.sym_name.data}  {step}\0".encode(errors="replace")
            record = self._symbols.data(e, numbers + text)
            e.call(self._symbols.declare("kina_profile_stop", [POINTER]), [record])

    def _lower(self, op: Operation, e: Builder) -> None:
        self._next_slot = self._fixed_slots
        match op:
            case plan.ConstantOp():
                self._slots[op.buffer] = self._new_slot(
                    e, self._symbols.data(e, bytes.fromhex(op.contents.data))
                )
                self._fixed_slots = self._next_slot
            case plan.LoadOp():
                address = self._address(e, op.views[0], self._offset(op.views[0]))
                op.element.replace_all_uses_with(load(e, address, op.element.type))
            case plan.CopyOp():
                source, target = op.views
                size = target.size * plan.itemsize(target.buffer)
                self._is_parallel |= size >= _PARALLEL_COPY_BYTES
                table = [size, *self._place(e, source), *self._place(e, target)]
                self._run(e, "kina_copy", self._symbols.table(e, table))
            case plan.MatmulOp():
                self._run(e, "kina_multiply", *self._product(e, op))
            case plan.KernelOp():
                self._kernel(e, op)
            case cf.AssertOp():
                fail = self._symbols.declare("kina_index_error", [POINTER])
                e.when(e("xori", op.arg, 1), lambda e: e.call(fail, [self._call]))
            case _:
                pass

    def _run(self, e: Builder, name: str, *operands: SSAValue) -> None:
        arguments = [self._call, self._array, *operands]
        e.call(self._symbols.declare(name, [argument.type for argument in arguments]), arguments)

    def _new_slot(self, e: Builder, address: SSAValue) -> int:
        slot, self._next_slot = self._next_slot, self._next_slot + 1
        self._slot_count = max(self._slot_count, self._next_slot)
        e.add(llvm.StoreOp(address, element_address(e, self._array, slot)))
        return slot

    def _slot(self, buffer: SSAValue) -> int:
        if isinstance(buffer.owner, plan.AllocOp):
            return (
                _SCRATCH_SLOT
                if isinstance(buffer.owner.parent_op(), plan.KernelOp)
                else self._arena
            )
        return _NULL_SLOT if isinstance(buffer.owner, plan.PositionsOp) else self._slots[buffer]

    def _offset(self, view: View) -> int:
        owner = view.buffer.owner
        start = owner.offset.data if isinstance(owner, plan.AllocOp) and owner.offset else 0
        return start + view.offset * plan.itemsize(view.buffer)

    def _address(self, e: Builder, view: View, offset: int) -> SSAValue:
        """The address of the view's slot, moved on by `offset` bytes and by its steps."""
        distance = e.constant(offset)
        for index, stride, _ in view.steps:
            distance = e("addi", distance, e("muli", index, stride * plan.itemsize(view.buffer)))
        base = load(e, element_address(e, self._array, self._slot(view.buffer)))
        moved = [e.convert("index_cast", distance, i64)]
        return e.add(llvm.GEPOp(base, [llvm.GEP_USE_SSA_VAL], i8, moved)).result

    def _place(self, e: Builder, view: View) -> tuple[int, int]:
        """A slot and an offset in bytes. A view with steps gets a slot of its own for one call."""
        slot = (
            self._new_slot(e, self._address(e, view, 0)) if view.steps else self._slot(view.buffer)
        )
        return slot, self._offset(view)

    def _kernel(self, e: Builder, kernel: plan.KernelOp) -> None:
        used = 0
        for alloc in (op for op in kernel.body.block.ops if isinstance(op, plan.AllocOp)):
            used += padded(plan.size_of(alloc.buffer) * plan.itemsize(alloc.buffer))
            alloc.offset = IntAttr(-used)  # back from the end of the thread's scratch
        self._scratch_bytes = max(self._scratch_bytes, used)

        launch = cast(plan.LaunchOp, kernel.body.block.last_op)
        views = launch.views
        self._is_parallel |= launch.tasks.data > 1
        grid = views[0].shape
        table = [len(views), len(grid), launch.tile.data, launch.tasks.data, *grid]
        for view in views:
            table += [
                *self._place(e, view),
                *(s * plan.itemsize(view.buffer) for s in view.strides),
            ]
        operands = (
            self._symbols.table(e, table),
            self._symbols.entry(e, launch.kernel.string_value()),
        )
        if product := kernel.product:
            self._run(e, "kina_multiply_and_launch", *self._product(e, product), *operands)
        else:
            self._run(e, "kina_launch", *operands)

    def _product(self, e: Builder, op: plan.MatmulOp) -> tuple[SSAValue, SSAValue]:
        a, b, c = plan.coalesced(op.views, 0, len(op.views[0].shape) - 2)
        if c.strides[-1] > 1:  # the transposed product has the contiguous rows that a GEMM writes
            swap = [*range(len(c.shape) - 2), -1, -2]
            a, b, c = b.permuted(swap), a.permuted(swap), c.permuted(swap)
        *batch, m, n = c.shape
        table = [m, n, a.shape[-1], len(batch), *batch]
        for view in (a, b, c):
            *batch_strides, row, column = view.strides
            table += [
                *self._place(e, view),
                row,
                column if view.shape[-1] > 1 else 1,
                *batch_strides,
            ]
        element = str(plan.element_of(c.buffer))
        self._products.add(element)
        gemm = SymbolRefAttr(self._symbols.declare(f"kina_gemm_{element}", _GEMM.inputs.data))
        return self._symbols.table(e, table), e.value("func.constant", [], _GEMM, value=gemm)


def _insert_before(new: Operation, op: Operation) -> None:
    cast(Block, op.parent).insert_op_before(new, op)


def lower_to_calls(
    module: ModuleOp,
    profile: bool = False,
    body: Callable[[func.FuncOp, Symbols, bool], Body] = Body,
) -> list[CompiledBody]:
    exports = [cast(func.FuncOp, op) for op in module.ops if is_public(op)]
    symbols = Symbols(module)
    module.attributes.clear()
    return [body(f, symbols, profile).lower(f"kina_body_{n}") for n, f in enumerate(exports)]


class ConvertPlanToCallsPass(ModulePass):
    """Lower planned functions to calls into the library's support code."""

    name = "convert-plan-to-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to_calls(op)
