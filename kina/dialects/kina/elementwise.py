"""Elementwise ops. They come in families, so a new one is a name, a docstring and its dtypes."""

from abc import ABC
from typing import Any, ClassVar, Self

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from kina.dialects.kina.base import SIGNATURE, TensorOp, require_dtype, require_types
from kina.dialects.kina.types import (
    ANY_DTYPE,
    BOOL,
    FLOATS,
    INTEGERS,
    NUMERIC,
    DType,
    Placement,
    Tensor,
)


class ElementwiseOp(TensorOp, ABC):
    """Each element of the result comes from the same element of each operand."""


class UniformOp(ElementwiseOp, ABC):
    """An elementwise op whose operands all have one type, which is printed once."""

    DTYPES: ClassVar[frozenset[DType]] = FLOATS

    @classmethod
    def result_for(cls, operand: Tensor) -> Tensor:
        return operand

    @classmethod
    def infer(cls, *operands: Tensor) -> Tensor:
        require_dtype(operands[0], cls.DTYPES)
        require_types("operands", operands, operands[:1] * len(operands))
        return cls.result_for(operands[0])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        position = parser.pos
        names = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_unresolved_operand
        )
        parser.parse_punctuation(":")
        type = parser.parse_type()
        operands = parser.resolve_operands(names, [type] * len(names), position)
        return cls.create(operands=operands, result_types=[cls.result_for(Tensor.of(type)).ir])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        printer.print_string(" : ")
        printer.print_attribute(self.operands[0].type)


class UnaryOp(UniformOp, ABC):
    x = operand_def()


class BinaryOp(UniformOp, ABC):
    lhs = operand_def()
    rhs = operand_def()


class ComparisonOp(BinaryOp, ABC):
    """Gives Bool. Only `ne` is true of a NaN."""

    DTYPES: ClassVar = NUMERIC

    @classmethod
    def result_for(cls, operand: Tensor) -> Tensor:
        return operand.with_dtype(DType.Bool)


@irdl_op_definition
class NegOp(UnaryOp):
    """`-x`. Integers wrap."""

    name = "kina.neg"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class AbsOp(UnaryOp):
    """The magnitude of `x`. Integers wrap."""

    name = "kina.abs"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class SignOp(UnaryOp):
    """-1 or 1 by the sign of `x`, or `x` itself where it is zero or NaN."""

    name = "kina.sign"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class SqrtOp(UnaryOp):
    """The square root, correctly rounded."""

    name = "kina.sqrt"


@irdl_op_definition
class RsqrtOp(UnaryOp):
    """`1 / sqrt(x)`."""

    name = "kina.rsqrt"


@irdl_op_definition
class ExpOp(UnaryOp):
    """e to the power of `x`."""

    name = "kina.exp"


@irdl_op_definition
class Expm1Op(UnaryOp):
    """`exp(x) - 1`, accurate near 0."""

    name = "kina.expm1"


@irdl_op_definition
class LogOp(UnaryOp):
    """The natural logarithm."""

    name = "kina.log"


@irdl_op_definition
class Log1pOp(UnaryOp):
    """`log(1 + x)`, accurate near 0."""

    name = "kina.log1p"


@irdl_op_definition
class Log2Op(UnaryOp):
    """The logarithm to base 2, exact at powers of two."""

    name = "kina.log2"


@irdl_op_definition
class SinOp(UnaryOp):
    """The sine of `x` radians."""

    name = "kina.sin"


@irdl_op_definition
class CosOp(UnaryOp):
    """The cosine of `x` radians."""

    name = "kina.cos"


@irdl_op_definition
class TanOp(UnaryOp):
    """The tangent of `x` radians."""

    name = "kina.tan"


@irdl_op_definition
class AsinOp(UnaryOp):
    """The angle whose sine is `x`, from -pi / 2 to pi / 2."""

    name = "kina.asin"


@irdl_op_definition
class AcosOp(UnaryOp):
    """The angle whose cosine is `x`, from 0 to pi."""

    name = "kina.acos"


@irdl_op_definition
class AtanOp(UnaryOp):
    """The angle whose tangent is `x`, from -pi / 2 to pi / 2."""

    name = "kina.atan"


@irdl_op_definition
class SinhOp(UnaryOp):
    """The hyperbolic sine."""

    name = "kina.sinh"


@irdl_op_definition
class CoshOp(UnaryOp):
    """The hyperbolic cosine."""

    name = "kina.cosh"


@irdl_op_definition
class TanhOp(UnaryOp):
    """The hyperbolic tangent."""

    name = "kina.tanh"


@irdl_op_definition
class ErfOp(UnaryOp):
    """The error function."""

    name = "kina.erf"


@irdl_op_definition
class ErfcOp(UnaryOp):
    """`1 - erf(x)`, accurate where that is small."""

    name = "kina.erfc"


@irdl_op_definition
class LgammaOp(UnaryOp):
    """The logarithm of the magnitude of the gamma function."""

    name = "kina.lgamma"


@irdl_op_definition
class SigmoidOp(UnaryOp):
    """`1 / (1 + exp(-x))`."""

    name = "kina.sigmoid"


@irdl_op_definition
class SigmoidDerivativeOp(UnaryOp):
    """`sigmoid(x) * sigmoid(-x)`. As one op, its own derivative does not cancel near 0."""

    name = "kina.sigmoid_derivative"


@irdl_op_definition
class FloorOp(UnaryOp):
    """`x` rounded down."""

    name = "kina.floor"


@irdl_op_definition
class CeilOp(UnaryOp):
    """`x` rounded up."""

    name = "kina.ceil"


@irdl_op_definition
class RoundOp(UnaryOp):
    """`x` rounded to the nearest integer, ties to even."""

    name = "kina.round"


@irdl_op_definition
class NotOp(UnaryOp):
    """Logical negation."""

    name = "kina.not"
    DTYPES: ClassVar = BOOL


@irdl_op_definition
class StopGradientOp(UnaryOp):
    """`x`, as a constant to every handler."""

    name = "kina.stop_gradient"
    DTYPES: ClassVar = ANY_DTYPE


@irdl_op_definition
class AddOp(BinaryOp):
    """The sum. Integers wrap."""

    name = "kina.add"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class SubOp(BinaryOp):
    """The difference. Integers wrap."""

    name = "kina.sub"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class MulOp(BinaryOp):
    """The product. Integers wrap."""

    name = "kina.mul"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class DivOp(BinaryOp):
    """The quotient. Integers truncate, and give 0 for a divisor of 0."""

    name = "kina.div"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class RemOp(BinaryOp):
    """The remainder, with the sign of `lhs`. Integers give `lhs` for a divisor of 0."""

    name = "kina.rem"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class PowOp(BinaryOp):
    """`lhs` to the power of `rhs`."""

    name = "kina.pow"


@irdl_op_definition
class Atan2Op(BinaryOp):
    """The angle of the point at `rhs` across and `lhs` up, from -pi to pi."""

    name = "kina.atan2"


@irdl_op_definition
class MaximumOp(BinaryOp):
    """The larger operand, or NaN if either is."""

    name = "kina.maximum"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class MinimumOp(BinaryOp):
    """The smaller operand, or NaN if either is."""

    name = "kina.minimum"
    DTYPES: ClassVar = NUMERIC


@irdl_op_definition
class AndOp(BinaryOp):
    """Logical conjunction."""

    name = "kina.and"
    DTYPES: ClassVar = BOOL


@irdl_op_definition
class OrOp(BinaryOp):
    """Logical disjunction."""

    name = "kina.or"
    DTYPES: ClassVar = BOOL


@irdl_op_definition
class BitAndOp(BinaryOp):
    """The bits set in both operands."""

    name = "kina.bit_and"
    DTYPES: ClassVar = INTEGERS


@irdl_op_definition
class BitOrOp(BinaryOp):
    """The bits set in either operand."""

    name = "kina.bit_or"
    DTYPES: ClassVar = INTEGERS


@irdl_op_definition
class BitXorOp(BinaryOp):
    """The bits set in exactly one operand."""

    name = "kina.bit_xor"
    DTYPES: ClassVar = INTEGERS


@irdl_op_definition
class ShiftLeftOp(BinaryOp):
    """`lhs << rhs`. A count that is negative, or the width or more, shifts every bit out."""

    name = "kina.shift_left"
    DTYPES: ClassVar = INTEGERS


@irdl_op_definition
class ShiftRightOp(BinaryOp):
    """`lhs >> rhs`, keeping the sign of a signed type. Counts are as in `shift_left`."""

    name = "kina.shift_right"
    DTYPES: ClassVar = INTEGERS


@irdl_op_definition
class EqOp(ComparisonOp):
    """`lhs == rhs`."""

    name = "kina.eq"
    DTYPES: ClassVar = ANY_DTYPE


@irdl_op_definition
class NeOp(ComparisonOp):
    """`lhs != rhs`."""

    name = "kina.ne"
    DTYPES: ClassVar = ANY_DTYPE


@irdl_op_definition
class LtOp(ComparisonOp):
    """`lhs < rhs`."""

    name = "kina.lt"


@irdl_op_definition
class LeOp(ComparisonOp):
    """`lhs <= rhs`."""

    name = "kina.le"


@irdl_op_definition
class GtOp(ComparisonOp):
    """`lhs > rhs`."""

    name = "kina.gt"


@irdl_op_definition
class GeOp(ComparisonOp):
    """`lhs >= rhs`."""

    name = "kina.ge"


@irdl_op_definition
class WhereOp(ElementwiseOp):
    """`on_true` where `condition` holds, and `on_false` elsewhere."""

    name = "kina.where"
    condition = operand_def()
    on_true = operand_def()
    on_false = operand_def()
    assembly_format = f"operands {SIGNATURE}"

    @classmethod
    def infer(cls, condition: Tensor, on_true: Tensor, on_false: Tensor) -> Tensor:
        expected = [on_true.with_dtype(DType.Bool), on_true, on_true]
        require_types("operands", [condition, on_true, on_false], expected)
        return on_true


@irdl_op_definition
class CastOp(ElementwiseOp):
    """`x` in another dtype. Floats truncate and saturate to integers, with NaN giving 0."""

    name = "kina.cast"
    x = operand_def()
    assembly_format = "$x attr-dict `:` type($x) `to` type($result)"

    def __init__(self, x: SSAValue, dtype: DType):
        super().__init__(x, dtype=dtype)

    @classmethod
    def infer(cls, x: Tensor, dtype: DType) -> Tensor:
        return x.with_dtype(dtype)

    def parameters(self) -> dict[str, Any]:
        return {"dtype": self.type.dtype}


@irdl_op_definition
class ToOp(TensorOp):
    """`x` in another placement."""

    name = "kina.to"
    x = operand_def()
    assembly_format = "$x attr-dict `:` type($x) `to` type($result)"

    def __init__(self, x: SSAValue, placement: Placement):
        super().__init__(x, placement=placement)

    @classmethod
    def infer(cls, x: Tensor, placement: Placement) -> Tensor:
        return x.with_placement(placement)

    def parameters(self) -> dict[str, Any]:
        return {"placement": self.type.placement}
