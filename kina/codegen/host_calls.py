"""Lowers a planned function to control flow, and calls into the support code of its targets.

Each call gets a constant table of sizes, offsets and strides. A buffer is named there by a slot: a
place in the array of base addresses that the call is given.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

from xdsl.dialects import func, llvm
from xdsl.dialects.builtin import FunctionType, IntegerAttr, ModuleOp, StringAttr, i8, i64
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from kina.codegen.bodies import CompiledBody, Step
from kina.codegen.interrupts import add_polls
from kina.codegen.print_calls import print_table
from kina.codegen.steps import describe, is_step
from kina.codegen.symbols import POINTER, Symbols, element_address, load
from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import IntsAttr, Placement
from kina.dialects.plan import View
from kina.settings import is_checked_build
from kina.transforms.plan.memory.arena import ARENA_ATTRIBUTE
from kina.transforms.plan.memory.sharing import SHAREABLE_ATTRIBUTE, TIMES_ATTRIBUTE
from kina.transforms.plan.rewriting import erase, planned_functions, steps_in


class CopyTable(NamedTuple):
    bytes: int
    source: Place
    target: Place


class ProfiledStep(NamedTuple):
    """The table of `backend/support/profile.c`."""

    number: int
    operations: int
    bytes: int


class Frame:
    """The slots of one function: its leaves, those that targets reserve, and those of one call."""

    def __init__(self, function: func.FuncOp, symbols: Symbols, profile: bool):
        self.function, self.symbols, self.profile = function, symbols, profile
        self.is_checked = False
        """Whether its buffers get guard pages, which the GPU's driver would not respect."""
        leaves = function.body.block.args
        self.places: dict[SSAValue, Place] = {leaf: Place(leaf.index) for leaf in leaves}
        """Where each buffer starts. A target adds those that its ops make."""
        self.call, self.slots = (function.body.block.insert_arg(POINTER, n) for n in range(2))
        self.slot_count = self._reserved = self._next = len(leaves)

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

    def _static_place(self, view: View) -> Place:
        slot, start = self.places[view.buffer]
        return Place(slot, start + view.offset * plan.itemsize(view.buffer))

    def address(self, e: Builder, view: View) -> SSAValue:
        """That of the first element of `view`."""
        slot, offset = self._static_place(view)
        distance = e.constant(offset)
        for index, stride, _ in view.dynamic:
            distance = e("addi", distance, e("muli", index, stride * plan.itemsize(view.buffer)))
        base = load(e, element_address(e, self.slots, slot))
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
        table = self.symbols.table(e, print_table(op, self.place(e, op.source)))
        self.run(e, "kina_print", table, self.symbols.text(e, op.label.data))

    def check_index(self, e: Builder, op: plan.CheckIndexOp, index: SSAValue) -> None:
        if index.type != i64:
            index = e.convert("extui" if op.unsigned else "extsi", index, i64)

        def fail(e: Builder) -> list[SSAValue]:
            limit = e.constant(op.limit.data, i64)
            where = self.symbols.text(e, op.explanation)
            self.symbols.call(e, "kina_fail_on_index", self.call, index, limit, where)
            return []

        e.when(e.compare("uge", index, op.limit.data), fail)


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
    table = frame.symbols.table(e, ProfiledStep(number, step.operations, step.traffic))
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
    if ARENA_ATTRIBUTE not in function.attributes:
        raise DiagnosticException("convert-plan-to-calls needs kina-plan-arena to run first")
    ops = [op for op in steps_in(function) if op.dialect_name() == "plan"]
    # A function that never touches a device stays one that runs without it.
    used = {Placement.HOST, *map(_owner, ops), *map(plan.placement_of, frame.places)}
    frame.is_checked = is_checked_build() and used == {Placement.HOST}
    calls = {place: targets[place](frame) for place in Placement if place in used}
    steps = dict(_lower_ops(frame, ops, calls, numbers))
    add_polls(function, frame.call, frame.symbols, steps)
    for op in reversed(ops):
        erase(op)
    for leaf in reversed(entry.args[2:]):
        entry.erase_arg(leaf)

    pairs = cast(IntsAttr, function.attributes[SHAREABLE_ATTRIBUTE]).data
    body = CompiledBody(
        export=function.sym_name.data,
        symbol=symbol,
        slot_count=frame.slot_count,
        arena_bytes=cast(IntegerAttr, function.attributes[ARENA_ATTRIBUTE]).value.data,
        steps=tuple(steps.values()),
        shareable=frozenset(zip(pairs[::2], pairs[1::2], strict=True)),
        leaf_times=cast(IntsAttr, function.attributes[TIMES_ATTRIBUTE]).data,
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
