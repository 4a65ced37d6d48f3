"""Fixes for what is right in Python, NumPy or PyTorch, and wrong in Kina."""

import re
from collections.abc import Sequence

from kina.frontend.syntax.lexer import Token

_FUNCTION = "a function is written `let f = fn(x) { ... } in`"
_LOOP = "loop with `fold` or `scan`"
_IF = "write `if condition then a else b`"
_IMPORT = 'write `import nn in` or `import "model.kina" as model in`'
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
    "return": _RETURN,
    "np jnp numpy jax torch math": "the built-ins have no prefix: write `exp(x)` or `x.exp()`",
    "None": "there is no `None`: leave the argument out",
    "print": "a program is pure: return the value, and see it with `kinac --run`",
    "Tensor Array": "a type is written as in `tensor<F32, [4, 8]>`",
    "float16 bfloat16 float32 float64 int32 int64 uint32": (
        "the dtypes are F16, BF16, F32, F64, I32, I64, U32, Bool"
    ),
    "astype float int half long": "convert a tensor as in `x.cast(F32)`",
    "view squeeze unsqueeze expand_dims flatten": "write `x.reshape(shape)`",
    "expand broadcast_to": "write `x.broadcast(shape)`",
    "permute swapaxes": "write `x.transpose()`, or `x.transpose(perm)`",
    "cat concatenate": "write `concat((a, b), axis)`",
    "stack": "give each part a new axis with `reshape`, and join them with `concat`",
    "dot mm bmm einsum": "write `matmul(a, b)`, or `sum(a * b)` for two vectors",
    "clip clamp": "write `minimum(maximum(x, low), high)`",
    "arange": "write `iota(I32, [n], 0)` for a tensor, or `range(n)` for a list",
    "cumsum": "carry a running total through `scan`",
    "detach": "write `stop_gradient(x)`",
    "ndim": "write `rank(x)`",
    "numel": "write `size(x)`",
}
NAME_FIXES = {name: fix for names, fix in _NAMES.items() for name in names.split()}
FIELD_FIXES = {**NAME_FIXES, "T": "write `x.transpose()`"}
