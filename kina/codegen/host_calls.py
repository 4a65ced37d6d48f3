"""Lowers a planned function to control flow, and calls into the support code of its targets.

Each call gets a table of sizes, offsets and strides. A buffer is named there by a slot: a place in
the array of base addresses that the call is given. A table is constant unless it has run-time
sizes, and then it is among the words of the function's `SizeProgram`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

from xdsl.dialects import func, llvm
from xdsl.dialects.builtin import FunctionType, IntegerAttr, ModuleOp, StringAttr, i8, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from kina.codegen.arena_offsets import lay_out
from kina.codegen.bodies import CompiledBody, Step
from kina.codegen.interrupts import add_polls
from kina.codegen.print_calls import print_table
from kina.codegen.size_program import SizeProgram
from kina.codegen.steps import describe, is_step
from kina.codegen.symbols import POINTER, Symbols, element_address, load
from kina.codegen.tables import Place, Table, flatten
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.kina import IntsAttr, Placement, around_shape
from kina.dialects.kina.module import run_time_sizes
from kina.dialects.plan import View
from kina.settings import is_checked_build
from kina.symbolic import Size, is_fixed
from kina.transforms.plan.memory.arena import ARENA_ATTRIBUTE
from kina.transforms.plan.memory.sharing import SHAREABLE_ATTRIBUTE, TIMES_ATTRIBUTE
from kina.transforms.plan.rewriting import RUNS_ATTRIBUTE, erase, planned_functions, steps_in


class CopyTable(NamedTuple):
    bytes: Size
    source: Place
    target: Place


class ProfiledStep(NamedTuple):
    """The table of `backend/support/profile.c`."""

    number: int
    operations: Size
    bytes: Size


class Frame:
    """The slots of one function: its leaves, those that targets reserve, and those of one call."""

    def __init__(self, function: func.FuncOp, symbols: Symbols, profile: bool):
        if ARENA_ATTRIBUTE not in function.attributes:
            raise DiagnosticException("convert-plan-to-calls needs kina-plan-arena to run first")
        self.function, self.symbols, self.profile = function, symbols, profile
        self.is_checked = False
        """Whether its buffers get guard pages, which the GPU's driver would not respect."""
        leaves = function.body.block.args
        self.places: dict[SSAValue, Place] = {leaf: Place(leaf.index) for leaf in leaves}
        """Where each buffer starts. A target adds those that its ops make."""
        self.pointers: dict[SSAValue, SSAValue] = {}
        """The buffers whose addresses LLVM should see, since it can then follow their elements."""
        self._bases: dict[int, SSAValue] = {}
        # They go last, so that the leaves keep their numbers until they are erased.
        self.call, self.slots = (
            function.body.block.insert_arg(POINTER, len(leaves) + n) for n in range(2)
        )
        self.slot_count = self._reserved = self._next = len(leaves)
        self.arena_slot = self.reserve_slot()
        self.program = SizeProgram(run_time_sizes(function))
        self.words_slot = self.reserve_slot() if self.program.sizes.sources else 0
        allocs = [op for op in steps_in(function) if isinstance(op, plan.AllocOp)]
        allocs = [op for op in allocs if _owner(op) is Placement.HOST]
        planned_bytes = cast(IntegerAttr, function.attributes[ARENA_ATTRIBUTE]).value.data
        self.arena = lay_out(allocs, planned_bytes, self.program)

    def reserve_slot(self) -> int:
        """One that keeps its address: no step borrows it, not even an earlier step of a loop."""
        self._next = self._reserved = self.slot_count = self.slot_count + 1
        return self._reserved - 1

    def start_step(self) -> None:
        self._next = self._reserved

    def set_slot(self, e: Builder, slot: int, address: SSAValue) -> int:
        e.add(llvm.StoreOp(address, element_address(e, self.slots, slot)))
        return slot

    def borrow_slot(self, e: Builder, address: SSAValue) -> int:
        """One that holds `address` until the next step."""
        self._next += 1
        self.slot_count = max(self.slot_count, self._next)
        return self.set_slot(e, self._next - 1, address)

    def _word_address(self, e: Builder, place: int) -> SSAValue:
        words = load(e, element_address(e, self.slots, self.words_slot))
        return e.add(llvm.GEPOp(words, [place], i64)).result

    def size(self, e: Builder, size: Size, type: Attribute = INDEX) -> SSAValue:
        """Its value in this call, as an index or an `i64`."""
        if isinstance(size, int):
            return e.constant(size, type)
        word = load(e, self._word_address(e, self.program.place(size)), i64)
        return word if type == i64 else e.convert("index_cast", word, type)

    def table(self, e: Builder, table: Table) -> SSAValue:
        """The address of a copy of it, with this call's values for its sizes."""
        words = flatten(table)
        if is_fixed(words):
            return self.symbols.words(e, words)
        return self._word_address(e, self.program.array(words))

    def _static_place(self, view: View) -> Place:
        slot, start = self.places[view.buffer]
        return Place(slot, start + view.offset * plan.itemsize(view.buffer))

    def _base(self, e: Builder, slot: int) -> SSAValue:
        """The body never sets a leaf's slot or the arena's, so each of those is read once."""
        if not 0 <= slot <= self.arena_slot:
            return load(e, element_address(e, self.slots, slot))
        if slot not in self._bases:
            e = Builder.before(next(iter(self.function.body.ops)))
            self._bases[slot] = load(e, element_address(e, self.slots, slot))
        return self._bases[slot]

    def address(self, e: Builder, view: View) -> SSAValue:
        """That of the first element of `view`."""
        if (base := self.pointers.get(view.buffer)) is None:
            slot, offset = self._static_place(view)
            base = self._base(e, slot)
        else:
            offset = view.offset * plan.itemsize(view.buffer)
        if offset == 0 and not view.dynamic:
            return base
        distance = self.size(e, offset)
        for index, stride, _ in view.dynamic:
            step = self.size(e, stride * plan.itemsize(view.buffer))
            distance = e("addi", distance, e("muli", index, step))
        moved = [e.convert("index_cast", distance, i64)]
        return e.add(llvm.GEPOp(base, [llvm.GEP_USE_SSA_VAL], i8, moved)).result

    def place(self, e: Builder, view: View) -> Place:
        """For a table. A view with dynamic offsets borrows a slot."""
        if view.dynamic:
            return Place(self.borrow_slot(e, self.address(e, view)))
        return self._static_place(view)

    def run(self, e: Builder, name: str, *operands: SSAValue) -> None:
        """Calls a function of the support code that takes the call and the slots first."""
        self.symbols.call(e, name, self.call, self.slots, *operands)

    def print(self, e: Builder, op: plan.PrintOp) -> None:
        parts = around_shape(op.label.data, op.source.shape)
        table = self.table(e, print_table(op, self.place(e, op.source), shows_shape=bool(parts)))
        texts = (self.symbols.text(e, part) for part in parts or (op.label.data, ""))
        self.run(e, "kina_print", table, *texts)

    def check_index(self, e: Builder, op: plan.CheckIndexOp, index: SSAValue) -> None:
        if index.type != i64:
            index = e.convert("extui" if op.unsigned else "extsi", index, i64)

        limit = self.size(e, op.limit.data, i64)

        def fail(e: Builder) -> list[SSAValue]:
            where = self.symbols.text(e, op.explanation)
            self.symbols.call(e, "kina_fail_on_index", self.call, index, limit, where)
            return []

        e.when(e.compare("uge", index, limit), fail)


class Calls(ABC):
    """How the host's code runs one target's ops, in one function."""

    def __init__(self, frame: Frame):
        self.frame = frame

    @abstractmethod
    def lower(self, op: Operation, e: Builder) -> None:
        """Emits what `op` does, or raises `unknown(op)`."""

    @abstractmethod
    def add_needs(self, body: CompiledBody) -> CompiledBody:
        """`body`, with the memory and the support that the ops have asked for."""


def unknown(op: Operation) -> DiagnosticException:
    return DiagnosticException(
        f"convert-plan-to-calls cannot lower this {op.name}: "
        "its target must first select, plan and outline its kernels"
    )


CallsByPlacement = Mapping[Placement, Callable[[Frame], Calls]]


def _owner(op: Operation) -> Placement:
    """Which target lowers an op of the plan."""
    if isinstance(op, plan.AccessOp | plan.KernelOp):
        return op.placement
    return plan.placement_of(op.results[0])


def _record(frame: Frame, e: Builder, step: Step, number: int) -> None:
    """Has a profiled library count the time since `kina_profile_start`."""
    table = frame.table(e, ProfiledStep(number, step.operations, step.traffic))
    text = frame.symbols.text(e, f"{frame.function.sym_name.data}  {step}")
    frame.symbols.call(e, "kina_profile_stop", table, text)


def _lower_ops(
    frame: Frame, ops: list[Operation], calls: Mapping[Placement, Calls], numbers: Iterator[int]
) -> Iterator[tuple[Operation, Step]]:
    for op in ops:
        e = Builder.before(op)
        step = describe(op) if is_step(op) else None
        if step and frame.profile:
            frame.symbols.call(e, "kina_profile_start")
        frame.start_step()
        if isinstance(op, plan.PrintOp):
            frame.print(e, op)
        else:
            calls[_owner(op)].lower(op, e)
        if step:
            if frame.profile:
                _record(frame, e, step, next(numbers))
            yield op, step


def _lower_function(
    frame: Frame, symbol: str, targets: CallsByPlacement, numbers: Iterator[int]
) -> CompiledBody:
    """Rewrites it in place, to take the call and the slots."""
    function, entry = frame.function, frame.function.body.block
    sizes = [op for op in function.walk() if isinstance(op, plan.SizeOp)]
    ops = [op for op in steps_in(function) if op.dialect_name() == "plan"]
    ops = [op for op in ops if not isinstance(op, plan.SizeOp)]
    # A function that never touches a device stays one that runs without it.
    used = {Placement.HOST, *map(_owner, ops), *map(plan.placement_of, frame.places)}
    frame.is_checked = is_checked_build() and used == {Placement.HOST}
    calls = {place: targets[place](frame) for place in Placement if place in used}
    steps = dict(_lower_ops(frame, ops, calls, numbers))
    add_polls(function, frame.call, frame.symbols, steps, frame.size)
    for op in steps_in(function):
        op.attributes.pop(RUNS_ATTRIBUTE, None)
    for op in sizes:
        op.result.replace_all_uses_with(frame.size(Builder.before(op), op.size.data))
    for op in *sizes, *reversed(ops):
        erase(op)
    for leaf in reversed(entry.args[:-2]):
        entry.erase_arg(leaf)

    pairs = cast(IntsAttr, function.attributes[SHAREABLE_ATTRIBUTE]).data
    body = CompiledBody(
        export=function.sym_name.data,
        symbol=symbol,
        slot_count=frame.slot_count,
        arena_bytes=frame.arena.bytes,
        steps=tuple(steps.values()),
        shareable=frozenset(zip(pairs[::2], pairs[1::2], strict=True)),
        leaf_times=cast(IntsAttr, function.attributes[TIMES_ATTRIBUTE]).data,
        size_program=frame.program if frame.words_slot else None,
        words_slot=frame.words_slot,
    )
    for each in calls.values():
        body = each.add_needs(body)
    if any(isinstance(op, plan.PrintOp) for op in ops):
        body = body._replace(support=body.support | {"print"})
    function.attributes.clear()
    function.sym_name = StringAttr(symbol)
    function.function_type = FunctionType.from_lists(entry.arg_types, [])
    return body


def lower_to_calls(
    module: ModuleOp, targets: CallsByPlacement, profile: bool = False
) -> list[CompiledBody]:
    symbols, numbers = Symbols(module), itertools.count()
    module.attributes.clear()
    return [
        _lower_function(Frame(function, symbols, profile), f"kina_body_{n}", targets, numbers)
        for n, function in enumerate(planned_functions(module))
    ]
