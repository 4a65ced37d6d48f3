"""Has long loops call `kina_poll` of `backend/support/entry.c`, so that Ctrl-C can stop them.

A call on every iteration would slow a small loop. So each iteration takes its estimated work off a
counter, which LLVM keeps in a register, and polls only when that runs out.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

from xdsl.dialects import func, llvm, scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Operation, SSAValue

from kina.codegen.bodies import Step
from kina.codegen.symbols import Symbols, load
from kina.dialects.builder import Builder
from kina.symbolic import Size, at_most
from kina.transforms.plan.rewriting import LOOPS, enclosing_loops, steps_in

_WORK_BETWEEN_POLLS = 1 << 22
"""In operations and bytes moved, which makes a millisecond or less."""
_WORK_OF_A_STEP = 16
_WORK_WORTH_STOPPING = 1 << 24


def add_polls(
    function: func.FuncOp,
    call: SSAValue,
    symbols: Symbols,
    steps: Mapping[Operation, Step],
    value_of: Callable[[Builder, Size, Attribute], SSAValue],
) -> None:
    loops = [op for op in steps_in(function) if isinstance(op, LOOPS)]
    own_work = defaultdict[Operation, Size](int)
    total: Size = 0
    for op, step in steps.items():
        if loop := next(enclosing_loops(op), None):
            work = _WORK_OF_A_STEP + step.operations + step.traffic
            own_work[loop] += work
            total += work * step.iterations
    is_short = isinstance(total, int) and total < _WORK_WORTH_STOPPING
    if is_short and not any(isinstance(op, scf.WhileOp) for op in loops):
        return

    e = Builder.before(next(iter(function.body.ops)))
    counter = e.add(llvm.AllocaOp(e.constant(1, i64), i64)).res
    e.add(llvm.StoreOp(e.constant(_WORK_BETWEEN_POLLS, i64), counter))

    def poll(e: Builder) -> list[SSAValue]:
        symbols.call(e, "kina_poll", call)
        return [e.constant(_WORK_BETWEEN_POLLS, i64)]

    for loop in loops:
        e = Builder.before(next(iter(loop.regions[0].ops)))
        work = _WORK_OF_A_STEP + own_work[loop]
        work = _WORK_BETWEEN_POLLS if at_most(_WORK_BETWEEN_POLLS, work) else work
        left = e("subi", load(e, counter, i64), value_of(e, work, i64))
        (left,) = e.when(e.compare("sle", left, 0), poll, [left])
        e.add(llvm.StoreOp(left, counter))
