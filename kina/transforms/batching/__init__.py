"""The expansion of `kina.map` to ops on whole tensors.

A value that differs from row to row is *batched*: it gains a leading axis. Any other is *shared*,
and is computed once.

| Module | Holds |
|---|---|
| `batcher` | the copying of a block, and what rules are written with |
| `rules` | the table of each op's rule, and most rules of the ops without regions |
| `indexing` | the rules of the ops that read or write at an index |
| `control` | the rules of the ops with regions |
"""

from collections import defaultdict
from collections.abc import Iterable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kina.dialects import kina as k
from kina.symbolic import less
from kina.transforms.batching.batcher import Batcher
from kina.transforms.batching.rules import RULES
from kina.transforms.editing import reachable, sources, values_within
from kina.transforms.simplify.dead_code import has_effect
from kina.transforms.terms import Terms


def expand_map(op: k.MapOp, differentiated: bool, unshared: Iterable[SSAValue] = ()) -> None:
    """`unshared` are values that each row needs its own of, although they are equal."""
    if op.length.data == 0 or k.prints(op):  # a loop prints the rows one by one, in order
        _replace_by_scan(op)
        return
    body = op.body.block
    batched = _dependent_values(op, [*body.args, *unshared])
    batcher = Batcher(RULES, Terms(op, op.location), op.length.data, batched, differentiated)

    def all_rows() -> list[SSAValue]:
        return [batcher.batched(end).value for end in batcher.block(body, op.items)]

    # With no rows, what they share must not fail or loop, and a mask has no maximum.
    if less(0, op.length.data) or not any(x.regions or has_effect(x) for x in body.ops):
        Rewriter.replace_op(op, [], all_rows())
    else:
        rows = batcher.emit.full(k.Tensor(k.DType.I64, ()), op.length.data)
        results = batcher.emit.or_zeros(rows.apply(k.NeOp, 0).value, all_rows)
        Rewriter.replace_op(op, [], results)


def _dependent_values(op: k.MapOp, roots: list[SSAValue]) -> set[SSAValue]:
    users = defaultdict[SSAValue, list[SSAValue]](list)
    for value in values_within(op):
        for source in sources(value):
            users[source].append(value)
    return set(reachable(roots, users.__getitem__))


def _replace_by_scan(op: k.MapOp) -> None:
    loop = k.ScanOp([], op.items, op.body.detach_block(0), op.length.data)
    loop.location = op.location
    Rewriter.replace_op(op, loop)


class MapsToScansPass(ModulePass):
    """Replaces each `kina.map` by the loop that it means, as the reference evaluator runs it."""

    name = "kina-maps-to-scans"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in list(op.walk()):
            if isinstance(inner, k.MapOp):
                _replace_by_scan(inner)
