"""The body of a `linalg.generic`, on vectors along its last loop."""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects import arith, memref, vector
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from kina.dialects.builder import INDEX, Builder, lanes_of, vector_of
from kina.dialects.plan.scalars import identity_of
from kina.targets.cpu.lanes import Lanes, Memory, linear


class VectorBody:
    _lanes: int

    def __init__(self, op: linalg.GenericOp):
        maps = [[cast(AffineDimExpr, e).position for e in m.data.results] for m in op.indexing_maps]
        operands = [Memory(*pair) for pair in zip(op.operands, maps, strict=True)]
        known = {n: size for m in operands for n, size in zip(m.loops, m.sizes(), strict=True)}
        self._sizes = [known[loop] for loop in range(len(known))]
        self._last = len(known) - 1
        body, count = op.body.block, len(op.inputs)
        self._inputs = dict(zip(body.args[:count], operands, strict=False))
        self._outputs = operands[count:]

        # A reduction's last op combines; here that is done in registers or in memory.
        yielded = cast(Operation, body.last_op).operands
        self._combines = [
            cast(Operation, y.owner) if a.uses else None
            for y, a in zip(yielded, body.args[count:], strict=True)
        ]
        self._results = [
            c.operands[1] if c else y for c, y in zip(self._combines, yielded, strict=True)
        ]
        self.across = [n for n, m in enumerate(self._outputs) if self._last not in m.loops]
        """The outputs that reduce the last loop."""
        self._ops = [each for each in list(body.ops)[:-1] if each not in self._combines]

        inputs = self._inputs.items()
        self._varying: set[SSAValue] = {a for a, m in inputs if m.stride(self._last) != 0}
        for each in self._ops:
            counts = isinstance(each, linalg.IndexOp) and each.dim.value.data == self._last
            if counts or not self._varying.isdisjoint(each.operands):
                self._varying.update(each.results)

    def _uniform(self, e: Builder, outer: Sequence[SSAValue]) -> dict[SSAValue, SSAValue]:
        """The values that are the same all along one row."""
        start = [*outer, e.constant(0)]
        uniform: dict[SSAValue, SSAValue] = {}
        for argument, memory in self._inputs.items():
            if argument not in self._varying and argument.uses:
                uniform[argument] = e.value("memref.load", memory.at(start), argument.type)
        for op in self._ops:
            if isinstance(op, linalg.IndexOp) and op.result not in self._varying:
                uniform[op.result] = outer[op.dim.value.data]
            elif op.results[0] not in self._varying:
                e.add(op.clone(uniform))
        return uniform

    def _counts(self, index: SSAValue) -> bool:
        """Whether `index` goes up by one from each lane to the next."""
        op = index.owner
        if isinstance(op, arith.AddiOp):
            return op.lhs not in self._varying and self._counts(op.rhs)
        return isinstance(op, linalg.IndexOp) and index in self._varying

    def _reads_a_row(self, op: memref.LoadOp) -> bool:
        *row, column = op.indices
        return self._varying.isdisjoint(row) and self._counts(column)

    def _reads_a_row_backwards(self, op: memref.LoadOp) -> bool:
        *row, column = op.indices
        if not isinstance(minus := column.owner, arith.SubiOp):
            return False
        return self._varying.isdisjoint([*row, minus.lhs]) and self._counts(minus.rhs)

    def _combiner(self, output: int) -> str:
        return cast(Operation, self._combines[output]).name.removeprefix("arith.")

    def _identity(self, e: Builder, output: int) -> SSAValue:
        type = self._results[output].type
        return e.constant(identity_of(self._combiner(output), type), vector_of(type, self._lanes))

    def _evaluate(
        self,
        lanes: Lanes,
        at: Sequence[SSAValue],
        values: dict[SSAValue, SSAValue],
        wanted: Sequence[SSAValue],
    ) -> list[SSAValue]:
        """`values` has what is uniform, and any inputs that are loaded already."""
        e = lanes.e

        def wide(old: SSAValue) -> SSAValue:
            if lanes_of((value := values.get(old, old)).type) is None:
                values[old] = value = e.splat(value, self._lanes)
            return value

        for argument, memory in self._inputs.items():
            if argument in self._varying and argument not in values:
                values[argument] = lanes.load(memory, at)
        for op in (op for op in self._ops if op.results[0] in self._varying):
            if isinstance(op, linalg.IndexOp):
                new = e("addi", e.splat(at[-1], self._lanes), lanes.counting(1))
            elif isinstance(op, memref.LoadOp) and self._reads_a_row(op):
                first = [e.add(vector.ExtractOp(wide(i), [0], INDEX)).result for i in op.indices]
                new = lanes.load(Memory(op.memref, list(range(len(first)))), first)
            elif (
                isinstance(op, memref.LoadOp) and not lanes.mask and self._reads_a_row_backwards(op)
            ):
                new = lanes.load_backwards(op.memref, [wide(index) for index in op.indices])
            elif isinstance(op, memref.LoadOp):
                table = Memory(op.memref, list(range(len(op.indices))))
                terms = [(wide(index), table.stride(n)) for n, index in enumerate(op.indices)]
                new = lanes.gather(table, e.constant(0), linear(e, terms))
            else:
                type = vector_of(op.results[0].type, self._lanes)
                new = e.value(op.name, [wide(x) for x in op.operands], type, **op.properties)
            values[op.results[0]] = new
        return [wide(value) for value in wanted]
