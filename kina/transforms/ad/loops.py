"""The derivatives of loops."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.symbolic import Size, typical
from kina.transforms.ad import masks, regions, residuals
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.overwrites import Overwrites
from kina.transforms.ad.sums import wide
from kina.transforms.ad.sweeps import ForwardSweep, ReverseSweep
from kina.transforms.ad.undo import Undo
from kina.transforms.editing import insert_operands, terminator
from kina.transforms.errors import TransformError
from kina.transforms.terms import Term


def forward_scan(op: k.ScanOp, sweep: ForwardSweep) -> None:
    """The same loop carries, reads and stacks the tangents too."""
    body, carried = op.body.block, op.carried.data
    inputs, outputs = len(op.operands), len(op.results)
    carries = regions.active_positions(sweep, body.args, range(carried))
    items = regions.active_positions(sweep, body.args, range(carried, inputs))
    stacks = regions.active_positions(sweep, op.results, range(carried, outputs))

    # Additions go in last first, so that the earlier positions hold still.
    for positions, at in (items, inputs), (carries, carried):
        regions.pass_tangents(sweep, op, positions, at)
        regions.receive_tangents(sweep, body, positions, at)
    sweep.block(body)
    for positions, at in (stacks, outputs), (carries, carried):
        regions.yield_tangents(sweep, body, positions, at)
        regions.return_tangents(sweep, op, positions, at)
    op.carried = k.IntAttr(carried + len(carries))


def forward_while(op: k.WhileOp, sweep: ForwardSweep) -> None:
    body, count = op.body.block, len(op.operands)
    carries = regions.active_positions(sweep, body.args)
    regions.pass_tangents(sweep, op, carries, count)
    for region in op.regions:
        regions.receive_tangents(sweep, region.block, carries, count)
    sweep.block(body)
    regions.yield_tangents(sweep, body, carries, count)
    regions.return_tangents(sweep, op, carries, count)


def reverse_while(op: k.WhileOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    message = "reverse mode cannot go through `while_loop`, whose number of steps is not known"
    help = (
        "give the function around it a rule with `custom_jvp`, "
        "or take a fixed number of steps with `fold`"
    )
    raise TransformError(op, "K505", message, help)


def reverse_scan(op: k.ScanOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    """A second loop runs the other way."""
    loop = _BackwardLoop(op, sweep, outer)
    loop.receive_cotangents()
    loop.differentiate_body()
    loop.finish()


class _Output(NamedTuple):
    """A value that the backward loop yields, and the forward value that it is the cotangent of."""

    yielded: Term
    mask: Term | None
    """If there is one, it is yielded next."""
    receiver: SSAValue
    terms: Size = 1


class _Product(NamedTuple):
    """A cotangent of `receiver` that is `transpose(left) @ right` on each iteration."""

    left: Term
    right: Term
    receiver: SSAValue


class _BackwardLoop:
    """The backward loop of a scan, while it is built.

    It carries the cotangents of the carry and of the captured values, reads those of the stacks,
    and stacks those of the items. Its body is first written as if it could see the values of the
    forward body. Then each is replaced by a saved, recomputed or restored copy.
    """

    def __init__(self, op: k.ScanOp, sweep: ReverseSweep, outer: Cotangents):
        self._op, self._sweep, self._emit = op, sweep, sweep.emit
        self._outer, self._inner = outer, sweep.new_cotangents()
        self._forward, self._backward = op.body.block, sweep.emit.new_block()
        carried = op.carried.data
        self._active_carries = [p for p in range(carried) if self._forward.args[p] in sweep.active]
        results = zip(k.yielded(self._forward), op.results, strict=True)
        ends = [end for end, result in results if outer.is_masked(result)]
        masked = masks.masked_carries(op, ends, sweep.active)
        self._masked_carries = [
            p
            for p in self._active_carries
            if outer.is_masked(op.results[p]) or self._forward.args[p] in masked
        ]
        self._initial: list[SSAValue] = []
        self._items: list[SSAValue] = []
        self._carries: list[_Output] = []
        self._rows: list[_Output] = []
        self._products: list[_Product] = []

    def receive_cotangents(self) -> None:
        """The cotangents of the loop's results become those of what its body yields."""
        op, ends, carried = self._op, k.yielded(self._forward), self._op.carried.data
        outer, seeds = self._outer, list[tuple[SSAValue, Term | float, Term | None]]()
        for p in self._active_carries:
            mask = outer.mask_or_constant(op.results[p]) if p in self._masked_carries else None
            seed = self._carry(outer.take_or_zeros(op.results[p]))
            seeds.append((ends[p], seed, mask and self._carry(mask.cast(masks.COUNT))))
        for end, result in zip(ends[carried:], op.results[carried:], strict=True):
            if (seed := outer.take_seed(result)) and end in self._sweep.active:
                stack, mask = seed
                row = self._row(stack.value) if stack.number is None else stack.number
                seeds.append((end, row, mask and self._row(mask.value)))
        with self._emit.at(terminator(self._backward)):
            for end, seed, mask in seeds:
                self._inner.add(end, self._emit.term(end).like(seed), mask)

    def differentiate_body(self) -> None:
        op, inner, arguments = self._op, self._inner, self._forward.args
        with self._emit.at(terminator(self._backward)):
            self._sweep.block(self._forward, inner)
            for p in self._active_carries:
                x, is_masked = arguments[p], p in self._masked_carries
                mask = inner.mask_or_constant(x).cast(masks.COUNT) if is_masked else None
                self._carries.append(_Output(inner.take_or_zeros(x), mask, op.operands[p]))
            for argument, item in zip(arguments[op.carried.data :], op.items, strict=True):
                if seed := inner.take_seed(argument):
                    self._rows.append(_Output(*seed, item))
            self._products = [p for value in inner if (p := _take_thin_product(inner, value))]
        # What is left was captured from around the loop.
        earlier = self._outer.take_dense(inner)
        self._carries += [self._running_total(value, earlier.get(value)) for value in inner]

    def _running_total(self, value: SSAValue, earlier: Term | None) -> _Output:
        """Carries the sum of the cotangents of a captured value, which starts from `earlier`."""
        inner, emit, own = self._inner, self._emit, k.Tensor.of(value)
        terms = self._op.length.data * inner.terms(value)
        tensor = wide(own, terms + self._outer.dense_terms(value))
        total = self._carry((earlier or emit.full(tensor, 0)).cast(tensor.dtype))
        is_masked = inner.is_masked(value)
        count = self._carry(emit.full(own.with_dtype(masks.COUNT), 0)) if is_masked else None
        with emit.at(terminator(self._backward)):
            mask = count and inner.mask_or_constant(value, count)
            inner.add(value, total)
            return _Output(inner.take_or_zeros(value, tensor), mask, value, terms)

    def finish(self) -> None:
        """Insert the loop, and hand its results to the values that they are cotangents of."""
        op, outputs = self._op, [*self._carries, *self._rows]
        factors = [term.value for left, right, _ in self._products for term in (left, right)]
        ends = [term.value for output in outputs for term in (output.yielded, output.mask) if term]
        terminator(self._backward).operands = [*ends, *factors]
        undone = self._connect()
        loop = k.ScanOp(
            self._initial, self._items, self._backward, op.length.data, op.reverse is None
        )
        self._emit.insert(loop)
        self._sweep.undone.update(zip(undone, loop.results, strict=False))
        results = map(self._emit.term, loop.results[len(undone) :])
        for output in outputs:
            total, mask = next(results), output.mask and next(results)
            self._outer.add(output.receiver, total, mask, output.terms)
        for product in self._products:
            left, right = _as_matrix(next(results)), _as_matrix(next(results))
            self._outer.add(product.receiver, left.transpose() @ right)

    def _connect(self) -> list[SSAValue]:
        """Gives the last carries that the backward loop undoes, as its own first carries."""
        op, overwrites = self._op, Overwrites(self._forward)
        histories = [overwrites.of_carry(op, p) for p in range(op.carried.data)]
        undo = Undo(self._sweep, self._forward, self._backward, self._load)
        positions = undo.worthwhile(histories)
        for at, p in enumerate(positions):
            first = undo.restore(histories[p], self._carry(self._emit.term(op.results[p]), at))
            insert_operands(terminator(self._backward), at, [first])
        undo.connect()
        return [op.results[p] for p in positions]

    def _carry(self, initial: Term, position: int | None = None) -> Term:
        """A new carry of the backward loop, by default its last."""
        position = len(self._initial) if position is None else position
        self._initial.insert(position, initial.value)
        return self._emit.term(self._backward.insert_arg(initial.value.type, position))

    def _row(self, stack: SSAValue) -> Term:
        """A new item of the backward loop."""
        self._items.append(stack)
        row = k.Tensor.of(stack).without([0])
        return self._emit.term(self._backward.insert_arg(row.ir, len(self._backward.args)))

    def _load(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        """Have the forward loop stack `values`, and the backward loop read them."""
        stacks = residuals.as_results(self._forward, values, self._emit)
        return [self._row(stack).value for stack in stacks]


def _take_thin_product(cotangents: Cotangents, value: SSAValue) -> _Product | None:
    """The cotangent of `value`, if it is just a product of two matrices that are smaller than it.

    A recurrent weight gets such a product on each iteration. Stacked, they are one deep product
    after the loop, which is several times faster than adding up thin ones.
    """
    total = cotangents.only_part(value)
    if total is None:
        return None
    product = total.value.owner
    if isinstance(product, k.CastOp) and product.type.dtype.is_half:  # of a weight that was widened
        product = product.x.owner
    if not isinstance(product, k.MatmulOp):
        return None
    left, right = map(total.emit.term, product.operands)
    if total.type.rank != 2 or not _is_thin(left, right):
        return None
    cotangents.take(value)
    return _Product(left.transpose(), right, value)


def _is_thin(left: Term, right: Term) -> bool:
    rows, depth, columns = map(typical, (*left.type.shape, right.type.shape[1]))
    return (rows + columns) * depth <= rows * columns


def _as_matrix(stack: Term) -> Term:
    iterations, rows, columns = stack.type.shape
    return stack.reshape((iterations * rows, columns))
