"""The notation of rules that make ops: arithmetic on a `Term` emits `kina` ops."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from kina.dialects import kina as k
from kina.symbolic import Polynomial, Size, at_most

Number = float | Polynomial


@dataclass
class Terms:
    """Inserts ops before `anchor`, and marks them with the source `location` that they derive."""

    anchor: Operation
    location: LocationAttr
    rewriter: PatternRewriter | None = None
    """Is told of each op, so that other patterns see it."""

    def insert(self, op: Operation) -> None:
        assert self.anchor.parent is not None
        op.location = self.location
        self.anchor.parent.insert_op_before(op, self.anchor)
        if self.rewriter:
            self.rewriter.handle_operation_insertion(op)

    def __call__(self, op: k.TensorOp) -> "Term":
        self.insert(op)
        return Term(op.results[0], self)

    def term(self, value: SSAValue) -> "Term":
        return Term(value, self)

    def full(self, tensor: k.Tensor, number: Number) -> "Term":
        is_size = isinstance(number, Polynomial)
        return self(k.SizeOp(tensor, number) if is_size else k.FullOp(tensor, number))

    def zeros(self, like: SSAValue) -> SSAValue:
        return self.full(k.Tensor.of(like), 0).value

    def position(self, number: Size, within: k.Tensor) -> SSAValue:
        """A constant start for a slice of `within`."""
        return self.full(k.Tensor(k.DType.I64, (), within.placement), number).value

    def concat(self, parts: Sequence["Term"], axis: int) -> "Term":
        values = (part.value for part in parts)
        return self(k.ConcatOp(*values, axis=axis)) if parts[1:] else parts[0]

    def new_block(self, arguments: Sequence[k.Tensor] = ()) -> Block:
        """A block for a region, which yields nothing yet."""
        end = k.YieldOp()
        end.location = self.location
        return Block([end], arg_types=[tensor.ir for tensor in arguments])

    def or_zeros(
        self, condition: SSAValue, make: Callable[[], Sequence[SSAValue]]
    ) -> Sequence[SSAValue]:
        """A branch that gives what `make` emits, or else zeros."""
        taken, skipped = self.new_block(), self.new_block()
        with self.at(end := next(iter(taken.ops))):
            end.operands = results = make()
        with self.at(end := next(iter(skipped.ops))):
            end.operands = [self.zeros(result) for result in results]
        self.insert(branch := k.IfOp(condition, taken, skipped))
        return branch.results

    @contextmanager
    def at(self, anchor: Operation, location: LocationAttr | None = None) -> Generator[None]:
        before = self.anchor, self.location
        self.anchor, self.location = anchor, location or self.location
        yield
        self.anchor, self.location = before


@dataclass(frozen=True, slots=True)
class Term:
    """A value in a rule. A number beside a term takes that term's type."""

    value: SSAValue
    emit: Terms

    @property
    def type(self) -> k.Tensor:
        return k.Tensor.of(self.value)

    @property
    def number(self) -> float | None:
        """The number in every element, where that is known."""
        return k.number_of(self.value)

    def like(self, other: "Term | Number") -> "Term":
        return other if isinstance(other, Term) else self.emit.full(self.type, other)

    def apply(self, op: Callable[..., k.UniformOp], *others: "Term | Number") -> "Term":
        return self.emit(op(self.value, *(self.like(other).value for other in others)))

    def __neg__(self) -> "Term":
        return self.apply(k.NegOp) if self.number is None else self.like(-self.number)

    def __add__(self, other: "Term | Number") -> "Term":
        return self.apply(k.AddOp, other)

    def __sub__(self, other: "Term | Number") -> "Term":
        return self.apply(k.SubOp, other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __mul__(self, other: "Term | Number") -> "Term":
        other = self.like(other)
        for one, factor in (self, other), (other, self):
            if one.number in (1, -1):
                return factor if one.number == 1 else -factor
        return self.apply(k.MulOp, other)

    def __truediv__(self, other: "Term") -> "Term":
        # A product is faster, but only a known divisor is sure to have a reciprocal that fits.
        if other.number and 1e-30 < abs(other.number) < 1e30 and not self.type.dtype.is_half:
            return self * (1 / other.number)
        return self.apply(k.DivOp, other)

    def __matmul__(self, other: "Term") -> "Term":
        return self.emit(k.MatmulOp(self.value, other.value))

    def equals(self, other: "Term | Number") -> "Term":
        return self.apply(k.EqOp, other)

    def cast(self, dtype: k.DType) -> "Term":
        return self if dtype is self.type.dtype else self.emit(k.CastOp(self.value, dtype))

    def sum(self, axes: Sequence[int]) -> "Term":
        return self.emit(k.SumOp(self.value, axes)) if axes else self

    def summed_to(self, tensor: k.Tensor) -> "Term":
        """The transpose of a cast and a broadcast of a value of that type."""
        padded = (1,) * (self.type.rank - tensor.rank) + tensor.shape
        axes = [axis for axis, size in enumerate(self.type.shape) if size != padded[axis]]
        return self.sum(axes).reshape(tensor.shape).cast(tensor.dtype)

    def reshape(self, shape: k.Shape) -> "Term":
        return self if shape == self.type.shape else self._view(k.ReshapeOp(self.value, shape))

    def broadcast(self, shape: k.Shape) -> "Term":
        return self if shape == self.type.shape else self._view(k.BroadcastOp(self.value, shape))

    def spread(self, axes: Sequence[int], shape: k.Shape) -> "Term":
        """Repeat along the `axes` that a reduction removed from `shape`."""
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return self.reshape(kept).broadcast(shape)

    def transpose(self, permutation: Sequence[int] | None = None) -> "Term":
        """Without a permutation, the last two axes swap."""
        if permutation is None:
            *batch, rows, columns = range(self.type.rank)
            permutation = [*batch, columns, rows]
        return self._view(k.TransposeOp(self.value, permutation))

    def move_axis(self, source: int, target: int) -> "Term":
        order = [axis for axis in range(self.type.rank) if axis != source]
        order.insert(target, source)
        return self if source == target else self.transpose(order)

    def slice(self, axis: int, start: SSAValue | Size, size: Size) -> "Term":
        if size == self.type.shape[axis]:
            return self
        if not isinstance(start, SSAValue):
            start = self.emit.position(start, self.type)
        return self._view(k.SliceOp(self.value, start, axis, size))

    def update_slice(self, axis: int, start: SSAValue | Size, update: "Term") -> "Term":
        if not isinstance(start, SSAValue):
            start = self.emit.position(start, self.type)
        return self.emit(k.UpdateSliceOp(self.value, start, update.value, axis))

    def update_slices(self, starts: "Term", updates: "Term") -> "Term":
        """A loop that puts each of `updates` at its start along the first axis. The last stays."""
        emit, (count, *shape) = self.emit, updates.type.shape
        body = emit.new_block([self.type, starts.type.with_shape(()), self.type.with_shape(shape)])
        old, start, update = map(emit.term, body.args)
        with emit.at(end := next(iter(body.ops))):
            end.operands = [old.update_slice(0, start.value, update).value]
        emit.insert(loop := k.ScanOp([self.value], [starts.value, updates.value], body, count))
        return emit.term(loop.results[0])

    def merge_axes(self, axis: int) -> "Term":
        """`axis` and the next become one."""
        shape = self.type.shape
        return self.reshape((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def pad(self, axis: int, before: Size, after: Size) -> "Term":
        def zeros(size: Size) -> list[Term]:
            return [self.emit.full(self.type.with_size(axis, size), 0)] if size else []

        return self.emit.concat([*zeros(before), self, *zeros(after)], axis)

    def flip(self, axis: int) -> "Term":
        return self if at_most(self.type.shape[axis], 1) else self._view(k.FlipOp(self.value, axis))

    def windows(
        self, axis: int, start: int, sizes: tuple[Size, Size], steps: tuple[int, int]
    ) -> "Term":
        """`sizes` are the count and the size, and `steps` the stride and the dilation."""
        rest = self.slice(axis, start, self.type.shape[axis] - start)
        return self._view(k.WindowsOp(rest.value, axis, *sizes, *steps))

    def _view(self, op: k.TensorOp) -> "Term":
        # A seed of ones stays recognisable through views, so that nothing is multiplied by it.
        view = self.emit(op)
        return view if self.number is None else view.like(self.number)


def where(condition: Term, on_true: Term | Number, on_false: Term | Number) -> Term:
    """At least one of the two choices must be a term."""
    model = on_true if isinstance(on_true, Term) else on_false
    assert isinstance(model, Term)
    choices = model.like(on_true).value, model.like(on_false).value
    return condition.emit(k.WhereOp(condition.value, *choices))
