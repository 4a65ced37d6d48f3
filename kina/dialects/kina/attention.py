"""Attention and its gradient. `kina-recognise-attention` makes them; no built-in does."""

from abc import ABC
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    Operand,
    VarOperand,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsolatedFromAbove, Pure

from kina.dialects.kina.base import (
    SIGNATURE,
    IntsAttr,
    require,
    require_dtype,
    require_types,
    types_of,
)
from kina.dialects.kina.constants import FullOp
from kina.dialects.kina.control import yielded
from kina.dialects.kina.elementwise import ElementwiseOp
from kina.dialects.kina.shapes import broadcasts
from kina.dialects.kina.types import FLOATS, DType, Shape, Tensor, Types, index_dtype
from kina.symbolic import maximum

FIRST_INPUT = 3
"""A region's arguments are a score, its query's position, its key's, and then the inputs."""


def position_dtype(scores: Shape) -> DType:
    """That of a query's or a key's position, in the regions of scores of this shape."""
    return index_dtype(maximum(*scores[-2:]))


def _score_type(q: Tensor, k: Tensor) -> Tensor:
    dtype = DType.F32 if q.dtype.is_half else q.dtype
    return q.with_size(q.rank - 1, k.shape[-2]).with_dtype(dtype)


class ScoredOp(IRDLOperation, ABC):
    """An op that works out attention's scores."""

    if TYPE_CHECKING:  # each op declares these, since IRDL would put inherited operands last
        q: Operand
        k: Operand
        v: Operand
        inputs: VarOperand
        scores: Region

    traits = traits_def(Pure(), IsolatedFromAbove())

    @property
    def score_type(self) -> Tensor:
        """The type of the scores, which no target stores."""
        return _score_type(Tensor.of(self.q), Tensor.of(self.k))

    def _verify_scores(self, *results: SSAValue) -> Types:
        """Checks what both ops share, and gives the argument types of `scores`."""
        q, k, v, out = tensors = types_of([self.q, self.k, self.v, results[0]])
        require(q.rank == k.rank == v.rank >= 2, "q, k and v must have one rank, of 2 or more")
        scores = self.score_type
        for tensor in tensors:
            require_dtype(tensor, FLOATS)
            require((tensor.dtype is DType.F64) == (q.dtype is DType.F64), "F64 mixes with nothing")
            require(tensor.size != 0, "no axis may be empty")
        require(broadcasts(k.shape[:-2], q.shape[:-2]), "k's leading axes must broadcast to q's")
        require(k.shape[-1] == q.shape[-1], "q and k must have rows of one length")
        require(k.shape[:-1] == v.shape[:-1], "v must have a row for each row of k")
        require_types("a result, peak and total", results, AttentionOp.infer(q, k, v, out.dtype))
        others = types_of(self.inputs)
        for tensor in others:
            fits = tensor.rank == scores.rank and broadcasts(tensor.shape, scores.shape)
            require(fits, "an input must have the rank of the scores, and broadcast to them")
        require(len({x.placement for x in (*tensors, *others)}) == 1, "the placements differ")
        position = scores.with_dtype(position_dtype(scores.shape))
        arguments = [tensor.with_shape(()) for tensor in (scores, position, position, *others)]
        _verify_region(self.scores.block, arguments, arguments[:1])
        return arguments


def _verify_region(block: Block, arguments: Types, ends: Types) -> None:
    require_types("region arguments", block.arg_types, arguments)
    require_types("yielded values", yielded(block), ends)
    for op in list(block.ops)[:-1]:
        fits = isinstance(op, ElementwiseOp | FullOp) and op.type.rank == 0
        require(fits, "a region holds only elementwise ops of rank 0")


@irdl_op_definition
class AttentionOp(ScoredOp):
    """`softmax(scores(q kᵀ)) v`, for `q` of `[..b, t, d]` and `k` and `v` with `n` rows.

    Heads share keys and values along an axis where those have size 1. The region gives each score
    from the product, the positions of its query and key, and an element of each input. Positions
    are I32 if they surely fit, and otherwise I64. Half types are worked on in F32, and the weights
    may be rounded to the dtype of `result`.

    The log-sum-exp of a row is `peak + log(total)`. It comes in two parts, because a large peak
    would leave no digits for the other. A row whose scores are all `-inf` gives NaN; with
    `zero_if_masked` it gives zeros, a peak of 0 and a total of 1.
    """

    name = "kina.attention"
    q = operand_def()
    k = operand_def()
    v = operand_def()
    inputs = var_operand_def()
    result = result_def()
    peak = result_def()
    total = result_def()
    zero_if_masked = opt_prop_def(UnitAttr)
    scores = region_def("single_block")
    assembly_format = (
        "$q `,` $k `,` $v `inputs` `(` $inputs `)` (`zero_if_masked` $zero_if_masked^)? "
        f"{SIGNATURE} $scores"
    )

    def __init__(
        self, operands: Sequence[SSAValue], scores: Block, dtype: DType, zero_if_masked: bool
    ):
        q, k, v, *inputs = operands
        results = self.infer(Tensor.of(q), Tensor.of(k), Tensor.of(v), dtype)
        super().__init__(
            operands=[q, k, v, inputs],
            result_types=[tensor.ir for tensor in results],
            properties={"zero_if_masked": UnitAttr() if zero_if_masked else None},
            regions=[Region(scores)],
        )

    @staticmethod
    def infer(q: Tensor, k: Tensor, v: Tensor, dtype: DType) -> Types:
        rows = _score_type(q, k).without([q.rank - 1])
        return q.with_size(q.rank - 1, v.shape[-1]).with_dtype(dtype), rows, rows

    def verify_(self) -> None:
        self._verify_scores(*self.results)


@irdl_op_definition
class AttentionGradientOp(ScoredOp):
    """The gradients of `q`, `k` and `v`, from what `kina.attention` gave and from its cotangent.

    It works the scores out again. The second region takes the arguments of the first and the
    cotangent of a score, and yields that of the product and of each input in `wrt`. For those
    inputs there are further results, which keep all leading axes, and are summed over the keys, or
    else over the queries, if the input has size 1 there.
    """

    name = "kina.attention_gradient"
    q = operand_def()
    k = operand_def()
    v = operand_def()
    result = operand_def()
    peak = operand_def()
    total = operand_def()
    cotangent = operand_def()
    inputs = var_operand_def()
    gradients = var_result_def()
    wrt = prop_def(IntsAttr)
    scores = region_def("single_block")
    pullback = region_def("single_block")
    assembly_format = (
        "$q `,` $k `,` $v `gave` $result `,` $peak `,` $total `cotangent` $cotangent "
        f"`inputs` `(` $inputs `)` `wrt` $wrt {SIGNATURE} $scores $pullback"
    )

    def __init__(
        self,
        of: AttentionOp,
        result: SSAValue,
        cotangent: SSAValue,
        pullback: Block,
        wrt: Sequence[int],
    ):
        super().__init__(
            operands=[of.q, of.k, of.v, result, of.peak, of.total, cotangent, of.inputs],
            result_types=[[tensor.ir for tensor in self.infer(of, wrt)]],
            properties={"wrt": IntsAttr(tuple(wrt))},
            regions=[of.scores.clone(), Region(pullback)],
        )

    @staticmethod
    def infer(op: ScoredOp, wrt: Sequence[int]) -> Types:
        gradients = types_of([op.q, op.k, op.v])
        *batch, queries, _ = op.score_type.shape
        for position in wrt:
            *_, rows, columns = Tensor.of(op.inputs[position]).shape
            shape = (*batch, queries if columns == 1 else rows, columns)
            gradients.append(op.score_type.with_shape(shape))
        return gradients

    def verify_(self) -> None:
        arguments, wrt = self._verify_scores(self.result, self.peak, self.total), self.wrt.data
        require_types("a cotangent", [self.cotangent], [self.result])
        require(all(0 <= p < len(self.inputs) for p in wrt), "`wrt` must name inputs")
        score = arguments[0]
        _verify_region(self.pullback.block, [*arguments, score], [score] * (1 + len(wrt)))
        require_types("results", self.results, self.infer(self, wrt))
