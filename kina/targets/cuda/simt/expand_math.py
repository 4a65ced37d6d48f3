"""Replaces the math ops of kernels with calls, to Kina's own definitions or to intrinsics."""

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kina.codegen.math import FUNCTIONS
from kina.dialects.builder import define
from kina.targets.cuda.outline import kernels_of

# The GPU has instructions for these, but upstream's conversion would call NVIDIA's libdevice.
_INTRINSICS = {
    f"math.{name}": name for name in ("sqrt", "fma", "copysign", "floor", "ceil", "roundeven")
} | {"math.absf": "fabs"}


def _function(op_name: str, type: Attribute, arity: int) -> func.FuncOp:
    if op_name in _INTRINSICS:
        return func.FuncOp.external(f"llvm.{_INTRINSICS[op_name]}.{type}", [type] * arity, [type])
    function = FUNCTIONS[op_name]
    return define(
        f"kina_{function.name}_{type}", [type] * arity, lambda e, xs: [function.emit(e, xs)]
    )


class ExpandDeviceMathPass(ModulePass):
    """Give the math functions of device kernels their definitions."""

    name = "kina-expand-device-math"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = kernels_of(op).body.block
        callees: dict[tuple[str, Attribute], str] = {}
        functions = list(block.ops)
        for function in functions:  # it grows, since definitions use math ops too
            for old in [o for o in function.walk() if o.name in FUNCTIONS or o.name in _INTRINSICS]:
                type = old.results[0].type
                if (old.name, type) not in callees:
                    functions.append(new := _function(old.name, type, len(old.operands)))
                    block.add_op(new)
                    callees[old.name, type] = new.sym_name.data
                Rewriter.replace_op(old, func.CallOp(callees[old.name, type], old.operands, [type]))
