"""The derivative rules of every op that can have a derivative."""

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.transforms.ad import (
    attention,
    branches,
    checkpoints,
    custom,
    forward,
    loops,
    regions,
    reverse,
)
from kina.transforms.ad.derivatives import BINARY, UNARY
from kina.transforms.ad.linear import TRANSPOSES
from kina.transforms.ad.sweeps import Rule

RULES: dict[type[Operation], Rule] = {
    **dict.fromkeys((*UNARY, *BINARY, k.WhereOp), Rule(forward.elementwise, reverse.elementwise)),
    **dict.fromkeys(TRANSPOSES, Rule(forward.linear, reverse.linear)),
    k.ReshapeOp: Rule(forward.linear, reverse.reshape),
    k.ConcatOp: Rule(forward.linear, reverse.concat),
    k.MatmulOp: Rule(forward.matmul, reverse.matmul),
    k.MaxOp: Rule(forward.extreme, reverse.extreme),
    k.MinOp: Rule(forward.extreme, reverse.extreme),
    k.AttentionOp: Rule(attention.forward_decomposed, attention.reverse_attention),
    k.AttentionGradientOp: Rule(attention.forward_decomposed, attention.reverse_decomposed),
    k.ScanOp: Rule(loops.forward_scan, loops.reverse_scan),
    k.WhileOp: Rule(loops.forward_while, loops.reverse_while),
    k.IfOp: Rule(regions.forward, branches.reverse_if),
    k.CheckpointOp: Rule(regions.forward, checkpoints.reverse_checkpoint),
    k.CustomJvpOp: Rule(custom.forward_jvp, custom.reverse_jvp),
    k.CustomVjpOp: Rule(custom.forward_vjp, custom.reverse_vjp),
}
