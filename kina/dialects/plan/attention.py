"""Attention and its gradient on views. They mean what the `kina` ops of the same names do."""

from abc import ABC
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ArrayAttr, SymbolRefAttr, UnitAttr, f32, f64, i32, i64
from xdsl.ir import Attribute, Region
from xdsl.irdl import irdl_op_definition, opt_prop_def, region_def

from kina.dialects.kina.attention import position_dtype
from kina.dialects.kina.base import require
from kina.dialects.kina.types import DType, Shape
from kina.dialects.plan.access import AccessOp, var_view_def, view_def
from kina.dialects.plan.buffers import element_of
from kina.dialects.plan.scalars import verify_body
from kina.dialects.plan.views import View


class ScoredOp(AccessOp, ABC):
    """An op that works out attention's scores, and never stores them.

    | Views | Their axes |
    |---|---|
    | `q`, `result` | heads, queries, features |
    | `k`, `v` | heads (of size 1 where those share keys), keys, features |
    | `inputs` | heads, queries, keys |
    | `peak`, `total` | heads, queries |

    There may be any number of axes of heads. `q`, `k`, `v` and `result` each have their own
    storage type. The region `scores` takes the product of a query and a key, their positions as
    `i32`, and an element of each input, and yields the score.
    """

    q = view_def()
    k = view_def()
    v = view_def()
    if TYPE_CHECKING:  # the forward op writes some of these, so each subclass declares them
        inputs: list[View]
        result: View
        peak: View
        total: View
        scores: Region

    functions = opt_prop_def(ArrayAttr[SymbolRefAttr])
    """What a target has outlined the regions to, if its kernel calls them."""

    @property
    def score_shape(self) -> Shape:
        return (*self.q.shape[:-1], self.k.shape[-2])

    @property
    def score_type(self) -> Attribute:
        return f64 if element_of(self.q.buffer) == f64 else f32

    @property
    def beside_scores(self) -> list[View]:
        """The views that the regions read or write: the inputs, and then any of their gradients."""
        return self.inputs

    @property
    def region_arguments(self) -> list[Attribute]:
        position = i32 if position_dtype(self.score_shape) is DType.I32 else i64
        return [self.score_type, position, position, *(element_of(x.buffer) for x in self.inputs)]

    def verify_views(self) -> None:
        q, k, v = self.q.shape, self.k.shape, self.v.shape
        require(len(q) == len(k) == len(v) >= 2, "q, k and v must have one rank, of 2 or more")
        shared = all(own in (1, size) for own, size in zip(k[:-2], q, strict=False))
        require(shared and k[-1] == q[-1] and k[:-1] == v[:-1], "k and v do not fit q")
        require(self.result.shape == (*q[:-1], v[-1]), "the result needs a row for each query")
        for view in self.peak, self.total:
            fits = view.shape == q[:-1] and element_of(view.buffer) == self.score_type
            require(fits, "the peak and the total need a score for each query")
        agree = all(view.shape == self.score_shape for view in self.inputs)
        require(agree, "an input must have the shape of the scores")
        verify_body("`scores`", self.scores.block, self.region_arguments, [self.score_type])


@irdl_op_definition
class AttentionOp(ScoredOp):
    """`result = softmax(scores(q kᵀ)) v`, where a weight is `exp(score - peak) / total`."""

    name = "plan.attention"
    inputs = var_view_def()
    result = view_def(written=True)
    peak = view_def(written=True)
    total = view_def(written=True)
    zero_if_masked = opt_prop_def(UnitAttr)
    scores = region_def("single_block")


class BackwardOp(ScoredOp, ABC):
    """Reads what attention read and wrote, and the cotangent of its result."""

    result = view_def()
    peak = view_def()
    total = view_def()
    cotangent = view_def()
    inputs = var_view_def()
    scores = region_def("single_block")
    pullback = region_def("single_block")


@irdl_op_definition
class AttentionGradientOp(BackwardOp):
    """Writes the gradients of `q`, `k` and `v`, in their shapes, for the cotangent of `result`.

    `pullback` takes the arguments of `scores` and the cotangent of the score. It yields that of
    the product, and then an element for each of `input_gradients`. Those have the shape of the
    scores, and are summed along an axis where their stride is 0.
    """

    name = "plan.attention_gradient"
    dq = view_def(written=True)
    dk = view_def(written=True)
    dv = view_def(written=True)
    input_gradients = var_view_def(written=True)

    @property
    def beside_scores(self) -> list[View]:
        return self.inputs + self.input_gradients

    def verify_views(self) -> None:
        super().verify_views()
        found = [self.cotangent, self.dq, self.dk, self.dv, *self.input_gradients]
        wanted = [view.shape for view in (self.result, self.q, self.k, self.v)]
        wanted += [self.score_shape] * len(self.input_gradients)
        require([view.shape for view in found] == wanted, "a gradient has the wrong shape")
        results = [self.score_type, *(element_of(view.buffer) for view in self.input_gradients)]
        arguments = [*self.region_arguments, self.score_type]
        verify_body("`pullback`", self.pullback.block, arguments, results)
