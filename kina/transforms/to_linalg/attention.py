"""The regions of attention, as functions of scalars that its composite names."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Block, SSAValue

from kina.dialects import kina as k
from kina.dialects.builder import Builder, define
from kina.transforms.to_linalg import scalars
from kina.transforms.to_linalg.scalars import COMPUTED, STORED, narrow, widen


def _dtype(value: SSAValue) -> k.DType:
    return k.Tensor.of(value).dtype


def _scalar(e: Builder, op: k.TensorOp, operands: Sequence[SSAValue]) -> SSAValue:
    dtype = op.type.dtype
    match op:
        case k.FullOp():
            return e.constant(op.number, COMPUTED[dtype])
        case k.StopGradientOp():
            return operands[0]
        case k.CastOp():
            result = scalars.cast(e, operands[0], _dtype(op.x), dtype)
        case _:
            assert isinstance(op, k.ElementwiseOp)
            result = scalars.RULES[type(op)](e, _dtype(op.operands[-1]), operands)
    return widen(e, narrow(e, result, dtype), dtype) if dtype.is_half else result


def scalar_function(name: str, region: Block) -> func.FuncOp:
    """It takes elements as they are stored."""

    def body(e: Builder, arguments: Sequence[SSAValue]) -> list[SSAValue]:
        pairs = zip(region.args, arguments, strict=True)
        values: dict[SSAValue, SSAValue] = {x: widen(e, new, _dtype(x)) for x, new in pairs}
        for op in region.ops:
            if isinstance(op, k.TensorOp):
                values[op.result] = _scalar(e, op, [values[x] for x in op.operands])
        return [values[x] for x in k.yielded(region)]

    return define(name, [STORED[_dtype(x)] for x in region.args], body)
