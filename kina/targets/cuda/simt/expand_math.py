"""Replaces the math ops of kernels with calls. Only those of F64 go to NVIDIA's libdevice."""

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kina.dialects.builder import Builder, define
from kina.targets.cpu.expand_math import LIBM, f32_function
from kina.targets.cuda.outline import kernels_of

LIBDEVICE_PREFIX = "__nv_"

# The GPU has instructions for these, but upstream's conversion would call libdevice for them too.
_INTRINSICS = {
    f"math.{name}": name for name in ("sqrt", "fma", "copysign", "floor", "ceil", "roundeven")
} | {"math.absf": "fabs"}


def _function(op_name: str, type: Attribute, arity: int) -> func.FuncOp:
    if op_name in _INTRINSICS:
        return func.FuncOp.external(f"llvm.{_INTRINSICS[op_name]}.{type}", [type] * arity, [type])
    if type != f32:
        return func.FuncOp.external(LIBDEVICE_PREFIX + LIBM[op_name], [type] * arity, [type])

    def body(e: Builder, xs: Sequence[SSAValue]) -> list[SSAValue]:
        return [f32_function(e, op_name, xs, has_fma=True)]

    return define(f"kina_{LIBM[op_name]}", [type] * arity, body)


class ExpandDeviceMathPass(ModulePass):
    """Give the math functions of device kernels their definitions."""

    name = "kina-expand-device-math"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = kernels_of(op).body.block
        callees: dict[tuple[str, Attribute], str] = {}
        functions = list(block.ops)
        for function in functions:  # it grows, since definitions use math ops too
            for old in [o for o in function.walk() if o.name in LIBM or o.name in _INTRINSICS]:
                type = old.results[0].type
                if (old.name, type) not in callees:
                    functions.append(new := _function(old.name, type, len(old.operands)))
                    block.add_op(new)
                    callees[old.name, type] = new.sym_name.data
                Rewriter.replace_op(old, func.CallOp(callees[old.name, type], old.operands, [type]))
