"""The addresses that a kernel takes, which both generators work from."""

import math
from collections.abc import Hashable, Iterator, Sequence

from xdsl.dialects import arith
from xdsl.ir import BlockArgument, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.plan import View
from kina.dialects.plan.scalars import body_key
from kina.symbolic import all_fixed, fixed
from kina.transforms.plan.memory.hazards import may_overlap

ON_DEVICE_ATTRIBUTE = "cuda.on_device"
"""On a `plan.load` that the host never makes: each kernel that needs the element reads it."""

ALIGNMENT = 16
"""Of every buffer, in bytes."""

LINE_ALIGNMENT = 256
"""Of large buffers. A tile's row that straddles two cache lines costs twice the requests."""

WIDENING_OPS = (arith.ExtSIOp, arith.ExtUIOp, arith.IndexCastOp)


def source_on_device(index: SSAValue) -> View | None:
    """Where kernels find the value of a dynamic offset, unless the host adds it to the address."""
    while isinstance(index.owner, WIDENING_OPS):
        index = index.owner.operands[0]
    load = index.owner
    if isinstance(load, plan.LoadOp) and ON_DEVICE_ATTRIBUTE in load.attributes:
        return load.source
    return None


def device_offsets(view: View) -> list[tuple[View, int]]:
    """The dynamic offsets that the kernel adds: where each index lies, and its stride."""
    sources = ((source_on_device(index), stride) for index, stride, _ in view.dynamic)
    return [(source, fixed(stride)) for source, stride in sources if source]


def start_of(view: View) -> View:
    """The address that the host passes for `view`."""
    on_host = tuple(each for each in view.dynamic if not source_on_device(each.index_value))
    return View(view.buffer, (), (), view.offset, on_host)


def alignment_of(view: View) -> int:
    """What the address of its first element is sure to be a multiple of."""
    distances = all_fixed((view.offset, *(each.stride for each in view.dynamic)))
    return math.gcd(ALIGNMENT, *(each * plan.itemsize(view.buffer) for each in distances))


def accesses_of(step: Operation) -> list[plan.AccessOp]:
    ops = step.body.block.ops if isinstance(step, plan.KernelOp) else [step]
    return [op for op in ops if isinstance(op, plan.AccessOp)]


def is_temporary(view: View) -> bool:
    """Whether it lives only within one kernel."""
    owner = view.buffer.owner
    return isinstance(owner, plan.AllocOp) and isinstance(owner.parent_op(), plan.KernelOp)


def may_be_one(read: View, write: View) -> bool:
    """Whether a step may be overwriting what it reads, as it may a parameter passed as a result."""
    if read.buffer is write.buffer:
        return may_overlap(read, write)
    are_leaves = all(isinstance(view.buffer, BlockArgument) for view in (read, write))
    return are_leaves and read.buffer.type == write.buffer.type


def copied_input(nest: plan.NestOp, output: int) -> int | None:
    """The number of the input that this output only stores, if there is one."""
    value = nest.yielded[output]
    is_stored = nest.combiner_names[output] == plan.STORE
    return value.index if is_stored and isinstance(value, BlockArgument) else None


def _with_sources(view: View) -> Iterator[View]:
    yield view
    for source, _ in device_offsets(view):
        yield from _with_sources(source)


def views_of(step: Operation) -> list[View]:
    """All that it touches, the sources of its dynamic offsets included."""
    return [each for op in accesses_of(step) for view in op.views for each in _with_sources(view)]


def _structure(op: plan.AccessOp) -> Hashable:
    """All of an op but its views."""
    properties = (each for each in (op.properties | op.attributes).items() if each[0] != "layouts")
    return op.name, *properties, *(body_key(region.block) for region in op.regions)


class Operands:
    """Those of one launch. Positions and a kernel's own temporaries need no address."""

    def __init__(self, steps: Sequence[Operation], others: Sequence[View]):
        self._steps, self._others = steps, others
        self.extents: dict[View, int] = {}
        """For each address, in the order of the parameters, how many elements lie within reach."""
        for view in (*others, *(view for step in steps for view in views_of(step))):
            if plan.is_positions(view.buffer):
                assert not view.dynamic, "positions have no address to add an offset to"
            elif not is_temporary(view):
                start = start_of(view)
                extent = fixed(view.span(ignoring=start.dynamic).stop - view.offset)
                self.extents[start] = max(self.extents.get(start, 0), extent)

    def key(self) -> Hashable:
        """Equal for launches that can share a kernel, whatever memory they work on."""
        numbers = {start: number for number, start in enumerate(self.extents)}
        buffers: dict[SSAValue, int] = {}

        def place(view: View) -> Hashable:
            buffer = buffers.setdefault(view.buffer, len(buffers)), plan.element_of(view.buffer)
            moves = ((place(source), stride) for source, stride in device_offsets(view))
            return buffer, numbers.get(start_of(view), (view.offset,)), *view.axes, *moves

        def of_step(step: Operation) -> Hashable:
            ops = ((_structure(op), *map(place, op.views)) for op in accesses_of(step))
            return step.properties.get("outer"), *ops

        parameters = ((alignment_of(start), extent) for start, extent in self.extents.items())
        return *parameters, len(self._others), *map(of_step, self._steps)
