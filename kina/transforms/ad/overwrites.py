"""Which tensors are others with a small part overwritten, and how to undo that."""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import Block, Operation, Region, SSAValue

from kina.dialects import kina as k
from kina.sizes import CACHE_LINE_BYTES
from kina.symbolic import less, typical
from kina.transforms.ad.residuals import as_results
from kina.transforms.editing import block_of, bytes_of, inverse_permutation, terminator
from kina.transforms.terms import Term, Terms

Fetch = Callable[[SSAValue], SSAValue]
"""Has the forward pass save a value, and gives its copy in the backward pass."""

_MOST_DEVICE_ROWS = 8
"""Rows are put back one after another, which on a GPU is a launch for each."""


class Overwrite(NamedTuple):
    """The step from the version `old` of a tensor to the version `new`."""

    old: SSAValue
    new: SSAValue
    undo: Callable[[Term, Fetch], Term]
    """Makes `old` from `new`, bit for bit."""
    cost: int = 0
    """The bytes that `undo` needs saved."""
    transposes: bool = False


History = list[Overwrite]
"""The steps that led to a version, last first."""


def cost_of(history: History) -> int:
    return sum(step.cost for step in history)


class Overwrites:
    """Those of a block, and of the regions in it."""

    def __init__(self, block: Block):
        self._steps: dict[SSAValue, Overwrite] = {}
        for op in block.walk(region_first=True):
            for position, result in enumerate(op.results):
                if step := self._find(op, position):
                    self._steps[result] = step

    def history(self, value: SSAValue) -> History:
        steps: History = []
        while step := self._steps.get(value):
            steps.append(step)
            value = step.old
        return steps

    def of_carry(self, loop: k.ScanOp, position: int) -> History:
        """What one iteration does to a carry, if it only overwrites parts of it."""
        body = loop.body.block
        history = self.history(k.yielded(body)[position])
        return history if history and history[-1].old is body.args[position] else []

    def _find(self, op: Operation, position: int) -> Overwrite | None:
        match op:
            case k.UpdateSliceOp():
                inner = self.history(op.update)
                is_nested = inner and _reads_window_of(op, inner[-1].old)
                return _nested_update(op, inner) if is_nested else _slice_update(op)
            case k.ScatterAddOp():
                return _scatter(op)
            case k.ReshapeOp() | k.TransposeOp():
                return _view(op)
            case k.ScanOp() if position < op.carried.data:
                return _loop(op, position, self.of_carry(op, position))
            case k.CheckpointOp():
                return _checkpoint(op, position, self.history(k.yielded(op.body.block)[position]))
            case k.IfOp():
                fork = self._fork(*(k.yielded(region.block)[position] for region in op.regions))
                return fork and _branch(op, position, fork)
            case k.WhereOp():
                fork = self._fork(*op.operands[1:])
                return fork and _selection(op, fork)
            case _:
                return None

    def _fork(self, first: SSAValue, second: SSAValue) -> "_Fork | None":
        one, other = self.history(first), self.history(second)
        while one and other and one[-1] is other[-1]:
            del one[-1], other[-1]
        origin = one[-1].old if one else first
        return _Fork(origin, one, other) if origin is (other[-1].old if other else second) else None


class _Fork(NamedTuple):
    """Two versions, by their histories since the last version that they share."""

    origin: SSAValue
    first: History
    second: History


def _undo(history: History, x: Term, fetch: Fetch) -> Term:
    for step in history:
        x = step.undo(x, fetch)
    return x


def _combined(
    old: SSAValue, new: SSAValue, undo: Callable[[Term, Fetch], Term], steps: History
) -> Overwrite:
    return Overwrite(old, new, undo, cost_of(steps), any(step.transposes for step in steps))


def _read_before(write: Operation, read: k.SliceOp | k.GatherOp) -> SSAValue:
    """`read`, or an op like it that the block has already, so that nothing is saved twice."""
    for op in (use.operation for use in read.operands[0].uses):
        is_alike = op.name == read.name and op.properties == read.properties
        is_equal = (
            tuple(op.operands) == tuple(read.operands) and op.result_types == read.result_types
        )
        if op.parent is write.parent and is_alike and is_equal:
            read.erase()
            return op.results[0]
    assert write.parent is not None
    read.location = write.location
    write.parent.insert_op_before(read, write)
    return read.result


def _view(op: k.ReshapeOp | k.TransposeOp) -> Overwrite:
    def undo(x: Term, fetch: Fetch) -> Term:
        if isinstance(op, k.ReshapeOp):
            return x.reshape(k.Tensor.of(op.x).shape)
        return x.transpose(inverse_permutation(op))

    return Overwrite(op.x, op.result, undo, transposes=isinstance(op, k.TransposeOp))


def _start(op: k.UpdateSliceOp, emit: Terms, fetch: Fetch) -> SSAValue:
    start = k.size_in(op.start)
    return fetch(op.start) if start is None else emit.position(start, op.type)


def _reads_window_of(op: k.UpdateSliceOp, value: SSAValue) -> bool:
    """Whether `value` is the part that `op` overwrites. It is known to have as many elements."""
    read = value.owner
    if not isinstance(read, k.SliceOp | k.GatherOp) or tuple(read.operands) != (op.x, op.start):
        return False
    return op.axis.data == (read.axis.data if isinstance(read, k.SliceOp) else 0)


def _nested_update(op: k.UpdateSliceOp, inner: History) -> Overwrite:
    """A slice is put back with a part of it overwritten, as when one element of a matrix is set."""
    axis, shape = op.axis.data, k.Tensor.of(op.update).shape

    def undo(x: Term, fetch: Fetch) -> Term:
        start = _start(op, x.emit, fetch)
        window = _undo(inner, x.slice(axis, start, shape[axis]), fetch)
        return x.update_slice(axis, start, window.reshape(shape))

    return _combined(op.x, op.result, undo, inner)


def _slice_update(op: k.UpdateSliceOp) -> Overwrite:
    axis = op.axis.data

    def undo(x: Term, fetch: Fetch) -> Term:
        size = k.Tensor.of(op.update).shape[axis]
        lost = _read_before(op, k.SliceOp(op.x, op.start, axis, size))
        return x.update_slice(axis, _start(op, x.emit, fetch), x.emit.term(fetch(lost)))

    return Overwrite(op.x, op.result, undo, max(bytes_of([op.update]), CACHE_LINE_BYTES))


def _scatter(op: k.ScatterAddOp) -> Overwrite | None:
    """Subtracting the updates would not give the same bits, so the old rows are written back."""
    count = k.Tensor.of(op.index).size
    if op.type.placement is not k.Placement.HOST and less(_MOST_DEVICE_ROWS, count):
        return None

    def undo(x: Term, fetch: Fetch) -> Term:
        lost = x.emit.term(fetch(_read_before(op, k.GatherOp(op.table, op.index))))
        index = x.emit.term(fetch(op.index)).reshape((count,))
        return x.update_slices(index, lost.reshape((count, 1, *op.type.shape[1:])))

    cost = max(bytes_of([op.updates, op.index]), CACHE_LINE_BYTES)
    return Overwrite(op.table, op.result, undo, cost)


def _through(region: Region, emit: Terms, fetch: Fetch) -> Fetch:
    """`fetch`, for the values of `region` too."""
    block = region.block
    return lambda x: fetch(as_results(block, [x], emit)[0] if block_of(x) is block else x)


def _loop(op: k.ScanOp, position: int, history: History) -> Overwrite | None:
    def undo(x: Term, fetch: Fetch) -> Term:
        body, stacks = x.emit.new_block([x.type]), list[SSAValue]()

        def fetch_row(value: SSAValue) -> SSAValue:
            if block_of(value) is not op.body.block:
                return fetch(value)
            stacks.append(_through(op.body, x.emit, fetch)(value))
            return body.insert_arg(value.type, len(body.args))

        with x.emit.at(end := terminator(body)):
            end.operands = [_undo(history, x.emit.term(body.args[0]), fetch_row).value]
        x.emit.insert(loop := k.ScanOp([x.value], stacks, body, op.length.data, op.reverse is None))
        return x.emit.term(loop.results[0])

    step = _combined(op.operands[position], op.results[position], undo, history)
    return step._replace(cost=step.cost * typical(op.length.data)) if history else None


def _checkpoint(op: k.CheckpointOp, position: int, history: History) -> Overwrite | None:
    inside = [step for step in history if block_of(step.new) is op.body.block]
    old = inside[-1].old if inside else k.yielded(op.body.block)[position]
    if block_of(old) is op.body.block:
        return None

    def undo(x: Term, fetch: Fetch) -> Term:
        return _undo(inside, x, _through(op.body, x.emit, fetch))

    return _combined(old, op.results[position], undo, inside)


def _branch(op: k.IfOp, position: int, fork: _Fork) -> Overwrite:
    def undo(x: Term, fetch: Fetch) -> Term:
        blocks = x.emit.new_block(), x.emit.new_block()
        for region, block, history in zip(op.regions, blocks, fork[1:], strict=True):
            with x.emit.at(end := terminator(block)):
                end.operands = [_undo(history, x, _through(region, x.emit, fetch)).value]
        x.emit.insert(branch := k.IfOp(fetch(op.condition), *blocks))
        return x.emit.term(branch.results[0])

    return _combined(fork.origin, op.results[position], undo, fork.first + fork.second)


def _selection(op: k.WhereOp, fork: _Fork) -> Overwrite | None:
    """Whichever elements were selected, only those that either version overwrote have changed."""

    def undo(x: Term, fetch: Fetch) -> Term:
        return _undo(fork.second, _undo(fork.first, x, fetch).reshape(op.type.shape), fetch)

    both = _combined(fork.origin, op.result, undo, fork.first + fork.second)
    return None if both.transposes else both
