"""Fixes for what is right in Python, NumPy or PyTorch, and wrong in Kina."""

import math
import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from kina.dialects.kina import DType
from kina.frontend.syntax.lexer import Token

_FUNCTION = "a function is written `let f = fn(x) { ... } in`"
_LOOP = "loop with `fold` or `scan`"
_IF = "write `if condition then a else b`"
_IMPORT = 'write `import nn in` or `import "model.kina" as model in`'
_MARK = f"`?` marks a generic, as in `fn<?n>(x: tensor<F32, [n]>)`; for a choice, {_IF}"
_RETURN = "there is no `return`: a function's value is that of its body"

_PREFIX_WORDS = {
    "def": _FUNCTION,
    "lambda": "a function is written `fn(x) { ... }`",
    "return": _RETURN,
    "for": _LOOP,
    "from": _IMPORT,
    "not": "write `!`",
    "assert": 'write `let _ = static_assert(condition, "message") in`',
    "class": "name a record type, as in `type Params = {w: tensor<F32, [4, 8]>} in`",
}
_INFIX_WORDS = {
    "and": "write `&&`",
    "or": "write `||`",
    "elif": "write `else if`",
    "for": _LOOP,
    "if": _IF,
    "as": _IMPORT,
}
_PAIRS = {
    "<<": "write `shift_left(a, b)`",
    ">>": "write `shift_right(a, b)`",
    **{f"{op}=": f"nothing is changed in place: write `let x = x {op} y in`" for op in "+-*/%"},
}
_IN_PLACE_OF = {
    ("`=`", ","): "a tuple pattern has parentheses: `let (a, b) = pair in`",
    ("`}`", ","): "a tuple has parentheses: `(a, b)`",
    ("`{`", ":"): "a result's type follows `->`",
    ("`then`", "="): "compare with `==`",
    ("`,` or `}`", "="): "a record is written `{name: value}`",
    ("`}`", "="): "a name is defined by `let name = value in`",
    ("an expression", "}"): "a body ends with its value, after the last `in`",
}
# The rest of a line that was meant as code: it closes a bracket, or ends a `let`.
_FLOOR_DIVISION = re.compile(r"[ \t]*//(?:[^\r\n(\[]*[)\]]|[^\r\n]* in[ \t]*(?:[\r\n]|\Z))")


def syntax_fix(tokens: Sequence[Token], position: int, wanted: str) -> str:
    """The fix, if a known habit explains why `tokens[position]` is not what was `wanted`."""
    if position == 0:
        return ""
    previous, token = tokens[position - 1], tokens[position]
    if token.kind == "?":
        return _MARK
    text = token.span.source.text
    ends_operand = previous.kind in ("name", "literal", ")", "]")
    if ends_operand and _FLOOR_DIVISION.match(text, previous.span.end):
        return "`//` starts a comment: to divide and round down, write `floor(a / b)`"
    gap = text[previous.span.end : token.span.start]
    if not gap.strip(" \t"):  # on a new line, the word more likely follows a missing `in`
        if previous.text in _PREFIX_WORDS and token.kind in ("name", "literal"):
            return _PREFIX_WORDS[previous.text]
        if ends_operand and token.text in _INFIX_WORDS:
            return _INFIX_WORDS[token.text]
    if not gap and (fix := _PAIRS.get(previous.kind + token.kind)):
        return fix
    if previous.kind == "let" and token.kind == "[":
        return "a list is taken apart by position: `let rows = shape(x)[0] in`"
    return _IN_PLACE_OF.get((wanted, token.kind), "")


_NAMES = {
    "fst snd": "take a tuple apart with a pattern: `let (a, b) = pair in`",
    "sgd": "write `w - lr.broadcast(shape(w)) * g`, or `import optim in` for `optim.sgd`",
    "grad value_and_grad vjp backward": "ask for a gradient with `handle f(x) with reverseMode`",
    "jvp": "write `handle f(x) with forwardMode(tangent)`",
    "jacrev jacfwd": "write `ad.jacobian(f)`, after `import ad in`",
    "vmap vectorize": "write `map(f, xs)`, which applies `f` to each row of `xs`",
    "remat": "write `checkpoint(f)`",
    "cond": _IF,
    "fori_loop": "write `fold(fn(carry, i) { ... }, init, iota(I32, [n], 0))`",
    "jit": "every export is compiled: give each parameter a type, or call it through `kina.jit`",
    "return": _RETURN,
    "np jnp numpy jax lax torch math": "the built-ins have no prefix: write `exp(x)` or `x.exp()`",
    "None newaxis": "write `none`",
    "Tensor Array": "a type is written as in `tensor<F32, [4, 8]>`",
    "array asarray": "write `constant(F32, [1, 2])`",
    "float16 bfloat16 float32 float64 int8 int32 int64 uint8 uint32": (
        f"the dtypes are {', '.join(DType.__members__)}"
    ),
    "astype float int half long": "convert a tensor as in `x.cast(F32)`",
    "view flatten ravel": "write `x.reshape(shape)`, where one size may be -1",
    "squeeze": "index the axis of size 1, as in `x[:, 0]`",
    "unsqueeze expand_dims": "add an axis with `none`, as in `x[:, none]`",
    "expand broadcast_to": "write `x.broadcast(shape)`",
    "permute swapaxes moveaxis": "write `x.transpose(perm)`, with every axis in its new order",
    "cat concatenate": "write `concat((a, b), axis)`",
    "chunk narrow": "take slices, as in `x[:, :n]` and `x[:, n:]`",
    "take index_select": "write `x.gather(i, axis)`",
    "dynamic_slice": "write `x.slice(axis, start, size)`",
    "dynamic_update_slice": "write `x.update_slice(axis, start, y)`",
    "unfold sliding_window_view": "write `x.windows(axis, size)`: the new axis follows `axis`",
    "dot mm bmm": "write `matmul(a, b)`, or `sum(a * b)` for two vectors",
    "outer tensordot": 'write it with `einsum`, as in `einsum("i,j->ij", a, b)`',
    "clamp": "write `clip(x, low, high)`",
    **{f"arc{name}": f"write `a{name}(...)`" for name in ("sin", "cos", "tan", "tan2")},
    "gammaln": "write `lgamma(x)`",
    "digamma": "write `ad.grad(lgamma)(x)`, after `import ad in`",
    "power": "write `pow(a, b)`",
    "identity": "write `eye(F32, n)`",
    "cumulative_prod": "write `cumprod(x, axis)`",
    "interpolate upsample": "write `nn.resize(x, size)`, after `import nn in`",
    "masked_fill": "write `where(mask, value, x)`",
    "amax amin": "write `max(x, axis)` or `min(x, axis)`",
    "rint": "write `round(x)`",
    "cumulative_sum": "write `cumsum(x, axis)`",
    "topk": "write `nn.top_k(x, k)`, after `import nn in`",
    "arange": "write `iota(I32, [n], 0)` for a tensor, or `range(n)` for a list",
    "detach": "write `stop_gradient(x)`",
    "hasattr": 'write `has_field(x, "name")`',
    "ndim": "write `rank(x)`",
    "numel": "write `size(x)`",
}
NAME_FIXES = {name: fix for names, fix in _NAMES.items() for name in names.split()}
FIELD_FIXES = {
    **NAME_FIXES,
    "T": "write `x.transpose()`",
    "at": "write `x.update_slice(axis, start, y)`, or `x.scatter_add(i, updates)`",
}

_NOT_IN_NUMPY = """
    erfinv erfcinv erfcx logit expit polygamma xlogy elu selu celu glu mish softplus softmin
    softsign hardtanh hardsigmoid logsigmoid cummax cummin logcumsumexp lu expm logm sqrtm
    scatter_max scatter_min scatter_mul instance_norm adam adamax rmsprop randint
"""


@cache
def _functions_elsewhere() -> set[str]:
    return set(_NOT_IN_NUMPY.split()).union(*map(dir, (np, np.linalg, np.fft, math)))


def is_another_function(name: str, offered: str) -> bool:
    """Whether `name` means a function other than `offered`, and so is no misspelling of it."""
    return name in _functions_elsewhere() or re.findall(r"\d", name) != re.findall(r"\d", offered)
