"""In a checked build, tells `backend/support/checked.c` how each step uses the arena."""

from xdsl.dialects.builtin import i64
from xdsl.ir import Operation, SSAValue

from kina.codegen.host_calls import Frame
from kina.codegen.tables import Place
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.symbolic import Size


class CheckedArena:
    """Each buffer has memory of its own, whose address is in a slot of its own."""

    def __init__(self, frame: Frame):
        self._frame = frame
        self._slots: dict[SSAValue, int] = {}

    def allocate(self, e: Builder, buffer: SSAValue, offset: Size) -> Place:
        slot = self._slots[buffer] = self._frame.reserve_slot()
        numbers = slot, offset, plan.size_of(buffer) * plan.itemsize(buffer)
        self._frame.run(e, "kina_checked_allocate", *(self._frame.size(e, n, i64) for n in numbers))
        return Place(slot)

    def note_uses(self, e: Builder, step: Operation) -> None:
        for operand in dict.fromkeys(operand for op in step.walk() for operand in op.operands):
            if operand in self._slots:
                self._frame.symbols.call(
                    e, "kina_checked_use", e.constant(self._slots[operand], i64)
                )
