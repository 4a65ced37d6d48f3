"""Elementwise ops, with PyTorch's type promotion and broadcasting."""

import math

from kina.torch.modules import KINA_DTYPES, TORCH_DTYPES, torch
from kina.torch.rules.table import Result, floating, require, rule
from kina.torch.sizes import Scalar, Symbolic, element, number
from kina.torch.tensors import HALF_TYPES, Operand, Tensor, elementwise, full, is_floating, where


def converted(x: Operand, dtype: str) -> Operand:
    if isinstance(x, Tensor):
        return x.cast(dtype)
    return full(dtype, [], x) if dtype == "Bool" else x


def operands(dtype: str, *given: Operand) -> list[Operand]:
    """At least one is a tensor. Beside a half type, a number keeps the precision of F32."""
    if dtype in HALF_TYPES and not all(_is_exact(x, dtype) for x in given):
        dtype = "F32"
    first, *rest = [converted(x, dtype) for x in given]
    if not any(isinstance(x, Tensor) for x in rest) and not isinstance(first, Tensor):
        first = full(dtype, [], first)
    return [first, *rest]


def _is_exact(x: Operand, dtype: str) -> bool:
    if isinstance(x, Tensor):
        return x.rank > 0 or x.dtype == dtype
    if isinstance(x, Symbolic):
        return False
    mantissa, _ = math.frexp(x)
    return (mantissa * (256 if dtype == "BF16" else 2048)).is_integer()


def _wide(dtype: str) -> str:
    return "F32" if dtype in HALF_TYPES else dtype


def _promoted(a: Operand, b: Operand) -> str:
    def example(x: Operand) -> object:
        if isinstance(x, Tensor):
            return torch.empty([1] * min(x.rank, 1), dtype=TORCH_DTYPES[x.dtype], device="meta")
        return x if not isinstance(x, Symbolic) else 1 if x.expression.is_integer else 1.0

    return KINA_DTYPES[torch.result_type(example(a), example(b))]


def _same_name(name: str, widens: bool) -> None:
    @rule(name)
    def _(out: Result, x: Tensor) -> Tensor:
        x = x.cast(out.dtype)
        return (x.wide() if widens else x).apply(f"{name}($)")


def _rounding(name: str) -> None:
    @rule(name)
    def _(out: Result, x: Tensor) -> Tensor:
        return x.apply(f"{name}($)") if is_floating(x.dtype) else x


def _comparison(name: str, symbol: str) -> None:
    @rule(f"{name}.Tensor {name}.Scalar")
    def _(out: Result, a: Tensor, b: Operand) -> Tensor:
        dtype = _promoted(a, b)
        if a.array.limit is not None and (name, b) == ("ge", 0):
            return full("Bool", out.shape, True)
        if dtype == "Bool":
            dtype = "U8"
        return elementwise(f"$ {symbol} $", a.cast(dtype), converted(b, dtype), dtype="Bool")


def _logic(name: str, symbol: str) -> None:
    @rule(f"logical_{name} bitwise_{name}.Tensor bitwise_{name}.Scalar")
    @rule(f"bitwise_{name}.Scalar_Tensor")
    def _(out: Result, a: Operand, b: Operand) -> Tensor:
        both = operands(out.dtype, a, b)
        if out.dtype != "Bool":
            return elementwise(f"bit_{name}($, $)", *both)
        for x, other in both, both[::-1]:
            is_neutral = isinstance(other, Tensor) and other.array.fill == (name == "and")
            if is_neutral and isinstance(x, Tensor):
                return x.broadcast(out.shape)
        return elementwise(f"$ {symbol} $", *both)


def _binary(names: str, template: str, for_bool: str = "", *, widens: bool = False) -> None:
    @rule(names)
    def _(out: Result, a: Operand, b: Operand) -> Tensor:
        require(for_bool or out.dtype != "Bool", "of Bool")
        both = operands(_wide(out.dtype) if widens else out.dtype, a, b)
        return elementwise(for_bool if out.dtype == "Bool" else template, *both)


_BUILT_IN = """sqrt rsqrt exp expm1 log log1p log2 sin cos tan asin acos atan sinh cosh tanh
erf erfc sigmoid lgamma"""
for _name in _BUILT_IN.split():
    _same_name(_name, widens=False)
for _name in "asinh", "acosh", "atanh":
    _same_name(_name, widens=True)
for _name in "floor", "ceil", "round", "trunc":
    _rounding(_name)
for _name, _symbol in {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}.items():
    _comparison(_name, _symbol)
for _name, _symbol in {"and": "&&", "or": "||", "xor": "!="}.items():
    _logic(_name, _symbol)
_binary("mul.Tensor mul.Scalar", "$ * $", "$ && $")
_binary("maximum", "maximum($, $)", "$ || $")
_binary("minimum", "minimum($, $)", "$ && $")
_binary("fmod.Tensor fmod.Scalar", "$ % $")
_binary("atan2", "atan2($, $)")
_binary("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", "remainder($, $)")
_binary("floor_divide floor_divide.Scalar", "floor_divide($, $)", widens=True)
_binary("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar", "shift_left($, $)")
_binary("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar", "shift_right($, $)")
_binary("__lshift__.Tensor __lshift__.Scalar", "shift_left($, $)")
_binary("__rshift__.Tensor __rshift__.Scalar", "shift_right($, $)")


def _sum(symbol: str, out: Result, a: Operand, b: Operand, alpha: Scalar) -> Tensor:
    if out.dtype == "Bool":
        return elementwise("$ || $", *operands("Bool", a, b if alpha else False))
    if alpha != 1:
        a, b = (
            converted(a, _wide(out.dtype)),
            elementwise("$ * $", *operands(_wide(out.dtype), b, alpha)),
        )
        return elementwise(f"$ {symbol} $", a, b)
    if b == 0 and isinstance(a, Tensor) and not is_floating(out.dtype):
        return a
    return elementwise(f"$ {symbol} $", *operands(out.dtype, a, b))


@rule("add.Tensor add.Scalar")
def add(out: Result, a: Operand, b: Operand, alpha: Scalar) -> Tensor:
    return _sum("+", out, a, b, alpha)


@rule("sub.Tensor sub.Scalar")
def subtract(out: Result, a: Operand, b: Operand, alpha: Scalar) -> Tensor:
    return _sum("-", out, a, b, alpha)


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(out: Result, a: Operand, b: Operand, mode: str | None = None) -> Tensor:
    if mode == "floor":
        return elementwise("floor_divide($, $)", *operands(_wide(out.dtype), a, b))
    quotient = elementwise("$ / $", *operands(out.dtype, a, b))
    if mode and is_floating(out.dtype):
        return quotient.cast(out.dtype).apply("trunc($)")
    return quotient


@rule("pow.Tensor_Scalar pow.Scalar pow.Tensor_Tensor")
def power(out: Result, a: Operand, b: Operand) -> Tensor:
    if is_floating(out.dtype):
        if isinstance(a, Tensor) and b in (0.5, -0.5):
            return a.cast(out.dtype).apply("sqrt($)" if b == 0.5 else "rsqrt($)")
        return elementwise("pow($, $)", *operands(out.dtype, a, b))
    require(isinstance(b, int) and out.dtype != "Bool", "of integers, to a power that varies")
    assert isinstance(a, Tensor) and isinstance(b, int)
    result = full(out.dtype, out.shape, 1)
    for bit in f"{b:b}":
        result = result * result if result.array.fill is None else result
        result = result * a.cast(out.dtype) if bit == "1" else result
    return result


@rule("neg")
def negate(out: Result, x: Tensor) -> Tensor:
    return x.apply("-$")


@rule("abs")
def absolute(out: Result, x: Tensor) -> Tensor:
    return x if x.dtype == "Bool" else x.apply("abs($)")


@rule("sign")
def sign(out: Result, x: Tensor) -> Tensor:
    if x.dtype == "Bool":
        return x
    return where(is_nan(out, x), 0, x.apply("sign($)"))


@rule("reciprocal")
def reciprocal(out: Result, x: Tensor) -> Tensor:
    return 1 / x.cast(out.dtype)


@rule("log10")
def log10(out: Result, x: Tensor) -> Tensor:
    return x.cast(_wide(out.dtype)).apply("log($)") / math.log(10)


@rule("exp2")
def exp2(out: Result, x: Tensor) -> Tensor:
    return x.cast(out.dtype).apply("pow(2, $)")


@rule("isnan")
def is_nan(out: Result, x: Tensor) -> Tensor:
    return x.apply("isnan($)", dtype="Bool") if is_floating(x.dtype) else full("Bool", x.shape, 0)


@rule("isinf")
def is_infinite(out: Result, x: Tensor) -> Tensor:
    return x.apply("abs($)").equals(math.inf) if is_floating(x.dtype) else full("Bool", x.shape, 0)


@rule("logical_not bitwise_not")
def invert(out: Result, x: Tensor) -> Tensor:
    return x.cast("Bool").apply("!$") if out.dtype == "Bool" else elementwise("$ - $", -1, x)


@rule("where.self")
def select(out: Result, mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(mask.cast("Bool"), a.cast(out.dtype), b.cast(out.dtype))


@rule("clamp clamp.Tensor")
def clamp(out: Result, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    require(out.dtype != "Bool", "of Bool")
    bounds = ", ".join("none" if bound is None else "$" for bound in (low, high))
    given = [converted(bound, out.dtype) for bound in (low, high) if bound is not None]
    return elementwise(f"clip($, {bounds})", x.cast(out.dtype), *given)


@rule("clamp_min clamp_min.Tensor")
def clamp_min(out: Result, x: Tensor, low: Operand) -> Tensor:
    return clamp(out, x, low, None)


@rule("clamp_max clamp_max.Tensor")
def clamp_max(out: Result, x: Tensor, high: Operand) -> Tensor:
    return clamp(out, x, None, high)


@rule("relu")
def relu(out: Result, x: Tensor) -> Tensor:
    return x.apply("nn.relu($)")


@rule("silu")
def silu(out: Result, x: Tensor) -> Tensor:
    return x.apply("nn.silu($)")


@rule("gelu")
def gelu(out: Result, x: Tensor, approximate: str) -> Tensor:
    return x.apply("nn.gelu($, exact = true)" if approximate == "none" else "nn.gelu($)")


@rule("hardtanh")
def hardtanh(out: Result, x: Tensor, low: float, high: float) -> Tensor:
    require(low <= high, "whose bounds are crossed")
    return x.apply("hardtanh($, $, $)", element(low, x.dtype), element(high, x.dtype))


@rule("leaky_relu")
def leaky_relu(out: Result, x: Tensor, slope: float) -> Tensor:
    return floating(x).wide().apply("leaky_relu($, $)", number(slope, "slope"))


@rule("elu")
def elu(out: Result, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = x.wide()
    negative = scaled(scaled(x, input_scale).apply("expm1($)"), alpha * scale)
    return where(x > 0, scaled(x, scale), negative)


def scaled(x: Tensor, factor: Scalar) -> Tensor:
    return x if factor == 1 else x * factor
