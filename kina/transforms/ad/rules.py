"""The derivative rules of every op that can have a derivative."""

from xdsl.ir import Operation

from kina.dialects import kina as k
from kina.transforms.ad import branches, forward, loops, reverse
from kina.transforms.ad.derivatives import BINARY, UNARY
from kina.transforms.ad.linear import TRANSPOSES
from kina.transforms.ad.sweeps import Rule

RULES: dict[type[Operation], Rule] = {
    **dict.fromkeys((*UNARY, *BINARY, k.WhereOp), Rule(forward.elementwise, reverse.elementwise)),
    **dict.fromkeys(TRANSPOSES, Rule(forward.linear, reverse.linear)),
    k.ConcatOp: Rule(forward.linear, reverse.concat),
    k.MatmulOp: Rule(forward.matmul, reverse.matmul),
    k.MaxOp: Rule(forward.extreme, reverse.extreme),
    k.MinOp: Rule(forward.extreme, reverse.extreme),
    k.ScanOp: Rule(loops.forward_scan, loops.reverse_scan),
    k.IfOp: Rule(branches.forward_if, branches.reverse_if),
}
