"""Upstream MLIR ops by name: xDSL's own classes, and stand-ins for those that it lacks."""

from functools import cache
from typing import cast

from xdsl.dialects import arith, cf, func, llvm, math, memref, scf, tensor, vector
from xdsl.dialects.builtin import Builtin, ShapedType
from xdsl.dialects.linalg import Linalg
from xdsl.ir import Dialect, Operation
from xdsl.irdl import traits_def


class _ReshapeOp(tensor.ReshapeOp):
    """xDSL's verifier takes a `?` for a number."""

    def verify_(self) -> None:
        types = (cast(ShapedType, value.type) for value in (self.source, self.result))
        if all(type.has_static_shape() for type in types):
            super().verify_()


TENSOR = Dialect(
    "tensor", [_ReshapeOp if op is tensor.ReshapeOp else op for op in tensor.Tensor.operations]
)

DIALECTS = (
    Builtin,
    arith.Arith,
    cf.Cf,
    func.Func,
    Linalg,
    llvm.LLVM,
    math.Math,
    memref.MemRef,
    scf.Scf,
    TENSOR,
    vector.Vector,
)

MISSING = (
    "arith.remf",
    "func.constant",
    "llvm.intr.masked.load",
    "llvm.intr.prefetch",
    "math.erfc",
    "memref.prefetch",
    "vector.from_elements",
    "vector.gather",
    "vector.scatter",
)
"""The ops that Kina emits and xDSL does not have."""

_CLASSES = {op.name: op for dialect in DIALECTS for op in dialect.operations}


@cache
def stand_in(name: str) -> type[Operation]:
    """An op that prints in generic form and that only `mlir-opt` verifies."""
    return type("StandIn", (Operation,), {"name": name, "traits": traits_def()})


def op_class(name: str) -> type[Operation]:
    return stand_in(name) if name in MISSING else _CLASSES[name]
