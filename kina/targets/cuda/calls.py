"""Lowers the device's steps to calls into `support/device_queue.c`.

The device's arena, constants, flag and report have the four slots after the host's arena.
"""

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Attribute, Operation, SSAValue

from kina.codegen.bodies import CompiledBody
from kina.codegen.host_calls import Calls, CopyTable, Frame, unknown
from kina.codegen.symbols import element_address, load
from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.kina import Placement
from kina.dialects.plan import View
from kina.symbolic import at_most, fixed
from kina.targets.cuda.objects import DeviceLaunch
from kina.targets.cuda.operands import LINE_ALIGNMENT
from kina.targets.cuda.outline import KERNEL_PREFIX
from kina.transforms.plan.memory.arena import DEVICE_ARENA_ATTRIBUTE, room_for
from kina.transforms.plan.rewriting import steps_in

_COPIES: dict[tuple[Attribute, Attribute], str] = {
    (plan.HOST, plan.DEVICE): "kina_device_upload",
    (plan.DEVICE, plan.HOST): "kina_device_download",
    (plan.DEVICE, plan.DEVICE): "kina_device_copy",
}


def _is_check(launch: plan.LaunchOp) -> bool:
    return any(isinstance(o := x.owner, plan.StatusOp) and x is o.report for x in launch.operands)


def _on_a_line(alloc: plan.AllocOp, offset: int) -> int:
    """The arena pads a large buffer for a CPU's caches, which leaves room to align it."""
    size, gap = plan.size_of(alloc.buffer) * plan.itemsize(alloc.buffer), -offset % LINE_ALIGNMENT
    return offset + gap if at_most(size + gap, room_for(alloc.buffer)) else offset


class CudaCalls(Calls):
    def __init__(self, frame: Frame):
        super().__init__(frame)
        self._arena, self._constants, self._flag, self._report = (
            frame.reserve_slot() for _ in range(4)
        )
        ops = (
            op for op in steps_in(frame.function) if isinstance(op, plan.AccessOp | plan.KernelOp)
        )
        self._host_works_too = any(op.placement is Placement.HOST for op in ops)

    def add_needs(self, body: CompiledBody) -> CompiledBody:
        size = self.frame.function.attributes.get(DEVICE_ARENA_ATTRIBUTE)
        arena_bytes = size.value.data if isinstance(size, IntegerAttr) else 0
        return body._replace(device_arena_bytes=arena_bytes)

    def lower(self, op: Operation, e: Builder) -> None:
        frame = self.frame
        match op:
            case plan.AllocOp() if op.offset is not None:
                frame.places[op.buffer] = Place(self._arena, _on_a_line(op, op.offset.data))
            case plan.ConstantOp() if op.offset is not None:
                frame.places[op.buffer] = Place(self._constants, op.offset.data)
            case plan.LoadOp():
                op.element.replace_all_uses_with(self._read_back(e, op.source))
            case plan.StatusOp():
                frame.places.update({op.flag: Place(self._flag), op.report: Place(self._report)})
            case plan.CopyOp() if op.is_contiguous:
                source, target = op.views
                size = target.size * plan.itemsize(target.buffer)
                name = _COPIES[plan.space_of(source.buffer), plan.space_of(target.buffer)]
                self._step(e, name, CopyTable(size, frame.place(e, source), frame.place(e, target)))
            case plan.LaunchOp():
                number = int(op.kernel.string_value().removeprefix(KERNEL_PREFIX))
                places = [frame.place(e, view) for view in op.arguments]
                table = DeviceLaunch(number, fixed(op.tasks.data), fixed(op.tile.data), places)
                self._step(e, "kina_device_launch", table)
                if self._host_works_too and _is_check(op):  # the host cannot see the flag
                    frame.run(e, "kina_device_wait")
            case _:
                raise unknown(op)

    def _step(self, e: Builder, name: str, table: CopyTable | DeviceLaunch) -> None:
        self.frame.run(e, name, self.frame.symbols.table(e, table))
        if self.frame.profile:  # or only the time to queue the work would be measured
            self.frame.run(e, "kina_device_wait")

    def _read_back(self, e: Builder, view: View) -> SSAValue:
        """Downloads the element into a slot, through another that points at that one."""
        frame = self.frame
        address = element_address(e, frame.slots, frame.borrow_slot(e, frame.slots))
        source, target = frame.place(e, view), Place(frame.borrow_slot(e, address))
        table = CopyTable(plan.itemsize(view.buffer), source, target)
        frame.run(e, _COPIES[plan.DEVICE, plan.HOST], frame.symbols.table(e, table))
        return load(e, address, plan.element_of(view.buffer))
