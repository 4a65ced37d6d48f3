"""An unrolled kernel, as scalar ops in the function that runs it."""

import itertools
from collections.abc import Callable, Sequence

from xdsl.dialects import memref
from xdsl.ir import SSAValue

from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import NestOp, View
from kina.dialects.plan.scalars import arithmetic, identity_of
from kina.symbolic import fixed
from kina.targets.cpu.small.elements import Cursor


def _offset(view: View, point: Sequence[int]) -> int:
    return sum(at * fixed(stride) for at, stride in zip(point, view.strides, strict=True))


class _Unroller:
    def __init__(self, e: Builder, nest: NestOp, start_of: Callable[[View], Cursor]):
        self._e, self._nest = e, nest
        self._inputs, self._tables, self._outputs = nest.groups
        self._starts = {view: start_of(view) for view in dict.fromkeys(nest.views)}
        self._loaded: dict[tuple[View, int], SSAValue] = {}
        self._values: dict[SSAValue, SSAValue] = {}

    def _read(self, view: View, point: Sequence[int]) -> SSAValue:
        if (key := (view, _offset(view, point))) not in self._loaded:
            self._loaded[key] = self._starts[view].moved(self._e, key[1]).load(self._e)
        return self._loaded[key]

    def _look_up(self, op: memref.LoadOp) -> SSAValue:
        e, arguments = self._e, self._nest.body.block.args[len(self._inputs) :]
        table = self._tables[arguments.index(op.memref)]
        place = self._starts[table]
        for index, stride in zip(op.indices, table.strides, strict=True):
            place = place.moved(e, e("muli", self._values[index], fixed(stride)))
        return place.load(e)

    def _at(self, point: Sequence[int]) -> list[SSAValue]:
        """What the body yields there. An op whose operands are as at the last point is kept."""
        body, values = self._nest.body.block, self._values
        changed = set[SSAValue]()
        for argument, view in zip(body.args, self._inputs, strict=False):
            if values.get(argument) is not (element := self._read(view, point)):
                values[argument] = element
                changed.add(argument)
        for op in arithmetic(body):
            if op.results[0] not in values or not changed.isdisjoint(op.operands):
                changed.add(op.results[0])
                if isinstance(op, memref.LoadOp):
                    values[op.res] = self._look_up(op)
                else:
                    self._e.add(op.clone_without_regions(values))
        return [values[value] for value in self._nest.yielded]

    def emit(self) -> None:
        """Every load comes before the first store, since an output may replace an input."""
        e, combiners = self._e, self._nest.combiner_names
        results: dict[tuple[View, int], SSAValue] = {}
        for point in itertools.product(*(range(fixed(size)) for size in self._nest.shape)):
            for view, name, value in zip(self._outputs, combiners, self._at(point), strict=True):
                key = view, _offset(view, point)
                if name != plan.STORE:
                    value = e(name, results.get(key) or identity_of(name, value.type), value)
                results[key] = value
        for (view, offset), value in results.items():
            self._starts[view].moved(e, offset).store(e, value)


def emit_unrolled(e: Builder, kernel: plan.KernelOp, start_of: Callable[[View], Cursor]) -> None:
    for nest in kernel.nests:
        _Unroller(e, nest, start_of).emit()
