"""Gathers the elementwise work between the first product and the softmax into a region."""

from collections.abc import Collection, Iterator

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.transforms.attention.axes import Indexed, Role
from kina.transforms.terms import Terms

_CHEAP = (
    *(k.AddOp, k.SubOp, k.MulOp, k.NegOp, k.AbsOp, k.MaximumOp, k.MinimumOp, k.CastOp),
    *(k.ComparisonOp, k.AndOp, k.OrOp, k.NotOp, k.WhereOp),
)
"""Masks are made of these. They go into the region, where the plan can tell what they hide."""

MOST_OPS = 64
"""How far a search goes, and how much work beside the scores' own is redone for each score."""

_POSITIONS = (Role.QUERY, Role.KEY)


def products_behind(scores: Indexed) -> Iterator[Indexed]:
    """The products that `scores` is an elementwise function of."""
    pending, seen = [scores], set[Indexed]()
    while pending and len(seen) < MOST_OPS:
        if (indexed := pending.pop().behind_views()) in seen:
            continue
        seen.add(indexed)
        if isinstance(op := indexed.value.owner, k.MatmulOp) and op.type.dtype.is_float:
            yield indexed
        elif isinstance(op, k.ElementwiseOp):
            pending += [indexed.beside(x) for x in reversed(op.operands)]


def _scalar(tensor: k.Tensor) -> k.Tensor:
    """The type of an element in the region, where half types are F32."""
    return k.Tensor(k.DType.F32 if tensor.dtype.is_half else tensor.dtype, (), tensor.placement)


class ScoreRegion:
    """The region that gives an element of `result`, and the `inputs` that it reads.

    `on_path` are the ops that depend on `product`.
    """

    def __init__(
        self,
        result: Indexed,
        scores: k.Tensor,
        product: Indexed | None = None,
        on_path: Collection[Operation] = (),
    ):
        score = _scalar(scores)
        position = score.with_dtype(k.position_dtype(scores.shape)).ir
        self.block = Block(arg_types=[score.ir, position, position])
        self.inputs: list[Indexed] = []
        self._on_path = on_path
        self._elements: dict[Indexed, SSAValue] = {product: self.block.args[0]} if product else {}
        self._budget = MOST_OPS
        self.block.add_op(k.YieldOp(self._element(result)))

    def _add(self, op: Operation) -> SSAValue:
        self.block.add_op(op)
        return op.results[0]

    def _cast(self, element: SSAValue, dtype: k.DType) -> SSAValue:
        same = k.Tensor.of(element).dtype is dtype
        return element if same else self._add(k.CastOp(element, dtype))

    def _element(self, indexed: Indexed) -> SSAValue:
        indexed = indexed.behind_views()
        if indexed not in self._elements:
            self._elements[indexed] = self._compute(indexed) or self._read(indexed)
        return self._elements[indexed]

    def _read(self, indexed: Indexed) -> SSAValue:
        self.inputs.append(indexed)
        tensor = k.Tensor.of(indexed.value)
        argument = self.block.insert_arg(tensor.with_shape(()).ir, len(self.block.args))
        return self._cast(argument, _scalar(tensor).dtype)

    def _compute(self, indexed: Indexed) -> SSAValue | None:
        op, scalar = indexed.value.owner, _scalar(k.Tensor.of(indexed.value))
        if isinstance(op, k.FullOp):
            return self._add(k.FullOp(scalar, op.number))
        if isinstance(op, k.IotaOp) and not op.type.dtype.is_half:
            match [digit.role for digit in indexed.axes[op.axis.data]]:
                case []:
                    return self._add(k.FullOp(scalar, 0))
                case [role] if role in _POSITIONS:
                    return self._cast(self.block.args[1 + _POSITIONS.index(role)], scalar.dtype)
                case _:
                    return None
        if not isinstance(op, k.ElementwiseOp) or not self._takes_in(op, indexed):
            return None
        operands = [self._element(indexed.beside(x)) for x in op.operands]
        if isinstance(op, k.CastOp):
            return self._cast(operands[0], scalar.dtype)
        return self._add(op.rebuilt(operands))

    def _takes_in(self, op: k.ElementwiseOp, indexed: Indexed) -> bool:
        if op in self._on_path:
            return True
        # Only the scores may stay in F32. Anything else that rounds to a half type must do so.
        if op.type.dtype.is_half and not isinstance(op, k.WhereOp | k.NegOp):
            return False
        self._budget -= 1
        spans = len(indexed.roles.intersection(_POSITIONS))
        return self._budget >= 0 and spans >= (1 if isinstance(op, _CHEAP) else 2)


def smallest(indexed: Indexed, emit: Terms) -> Indexed:
    """An iota is made along its own axis alone, and a size only once."""
    if isinstance(op := indexed.value.owner, k.SizeOp):
        return Indexed(emit.full(op.type.with_shape(()), op.size.data).value, ())
    if not isinstance(op, k.IotaOp):
        return indexed
    axis = op.axis.data
    line = emit(k.IotaOp(op.type.with_shape([op.type.shape[axis]]), 0))
    return Indexed(line.value, (indexed.axes[axis],))
