"""Definitions of the math functions in `arith` ops, for scalars and vectors of F32 and F64.

| Module | Holds |
|---|---|
| `exponential` | `exp`, and the functions made of it: `expm1`, `sinh`, `erf` and their kin |
| `logarithm` | `log`, `log2`, `log1p` and `pow` |
| `trigonometry` | `sin`, `cos`, `tan` and their inverses |
| `gamma` | `lgamma` |
| `remainder` | `%` |
| `notation` | The notation that they are written in |
| `pairs` | Arithmetic in twice the precision |
| `coefficients` | Their polynomials, which `scripts/fit_polynomials.py` generates |

Each lane's result depends on that lane alone. `docs/numerics.md` has the measured errors.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Attribute, SSAValue

from kina.codegen.math import exponential, logarithm, remainder, trigonometry
from kina.codegen.math.notation import Lanes
from kina.dialects.builder import Builder


class MathFunction(NamedTuple):
    name: str
    """Its name in the C library, for F64."""
    definition: Callable[..., Lanes]
    without_fma: tuple[Attribute, ...] = ()
    """The types in which it stays accurate when each `math.fma` is a product and a sum."""

    def emit(self, e: Builder, operands: Sequence[SSAValue]) -> SSAValue:
        return self.definition(*(Lanes(operand, e) for operand in operands)).value


FUNCTIONS = {
    "math.exp": MathFunction("exp", exponential.exp, (f32, f64)),
    "math.expm1": MathFunction("expm1", exponential.expm1, (f32, f64)),
    "math.sinh": MathFunction("sinh", exponential.sinh, (f32, f64)),
    "math.cosh": MathFunction("cosh", exponential.cosh, (f32, f64)),
    "math.tanh": MathFunction("tanh", exponential.tanh, (f32, f64)),
    "math.erf": MathFunction("erf", exponential.erf, (f32, f64)),
    "math.erfc": MathFunction("erfc", exponential.erfc),
    "math.log": MathFunction("log", logarithm.log, (f32, f64)),
    "math.log2": MathFunction("log2", logarithm.log2, (f32, f64)),
    "math.log1p": MathFunction("log1p", logarithm.log1p, (f32, f64)),
    "math.powf": MathFunction("pow", logarithm.power),
    "math.sin": MathFunction("sin", trigonometry.sin),
    "math.cos": MathFunction("cos", trigonometry.cos),
    "math.tan": MathFunction("tan", trigonometry.tan),
    "math.asin": MathFunction("asin", trigonometry.asin, (f32, f64)),
    "math.acos": MathFunction("acos", trigonometry.acos, (f32, f64)),
    "math.atan": MathFunction("atan", trigonometry.atan, (f32, f64)),
    "math.atan2": MathFunction("atan2", trigonometry.atan2, (f32, f64)),
    "arith.remf": MathFunction("fmod", remainder.remainder),
}
"""By the name of the upstream op that each defines."""
