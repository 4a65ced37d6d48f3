"""What a built-in is given besides its arguments, and how one is declared."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kina.dialects.kina import DType, Tensor
from kina.dialects.kina.types import BOOL, FLOATS, INTEGERS, MULTIPLIABLE, NUMERIC
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import expect, scalars
from kina.frontend.elaborate.context import Context, Invocation, Primitive
from kina.frontend.elaborate.describe import blame, quoted
from kina.frontend.elaborate.values import Arg, Builtin, Operand, Tuple, Value
from kina.frontend.source import Span
from kina.frontend.typed import Var
from kina.symbolic import Size

_FAMILIES = {
    FLOATS: ("a floating tensor", "convert it first: `{}.cast({})`", DType.F32),
    NUMERIC: ("a floating or integer tensor", "convert it first: `{}.cast({})`", DType.I32),
    MULTIPLIABLE: ("a floating or I32 tensor", "convert it first: `{}.cast({})`", DType.I32),
    INTEGERS: ("an integer tensor", "convert it first: `{}.cast({})`", DType.I32),
    BOOL: ("a Bool tensor", "compare it first: `{} != 0`", DType.Bool),
}


class Site(NamedTuple):
    """One call of a built-in, or one use of an operator."""

    ctx: Context
    span: Span
    name: str

    def emit(self, op: Primitive, *operands: Var, **parameters: object) -> Var:
        return self.ctx.emit(self.span, op, *operands, **parameters)

    def apply(self, f: Arg, arguments: Sequence[Arg], form: str) -> Value:
        """Call a function that the built-in was given. `form` shows that call, as in "f(row)"."""
        convention = f"`{self.name}` calls it as `{form}`"
        if any(isinstance(arg.value, Tuple) for arg in arguments):
            convention += ": a tuple is one argument, which the pattern `(a, b)` takes apart"
        return self.ctx.invoke(Invocation(f, arguments, (), self.span, convention))

    def full(self, result: Tensor, number: Operand) -> Var:
        return scalars.full(self.ctx, self.span, result, number)

    def size(self, arg: Arg) -> Size:
        return expect.size(self.ctx, arg)

    def require(self, failure: Callable[[], Failure], *margins: Size) -> None:
        """Each margin must be 0 or more. A call checks those that depend on its sizes."""
        self.ctx.require(failure, *margins)

    def tensor(self, arg: Arg, dtypes: frozenset[DType], beside: DType | None = None) -> Var:
        """`arg` as a tensor of one of `dtypes`. The fix casts to `beside`, if there is one."""
        var = expect.tensor(arg)
        if var.type.dtype not in dtypes:
            wanted, fix, usual = _FAMILIES[dtypes]
            message = f"`{self.name}` needs {wanted} here, but this one is {var.type.dtype.name}"
            help = fix.format(quoted(arg.span), (beside or usual).name)
            raise blame(arg, Code.WRONG_DTYPE, message, help)
        return var


def builtin(name: str, run: Callable[..., Value]) -> Builtin:
    """`run` takes a `Site` and then `Arg`s. Its parameters' names are those of the language."""
    _, *parameters = inspect.signature(run).parameters.values()
    fixed = [p for p in parameters if p.kind is not p.VAR_POSITIONAL]
    required = {p.name: p.default is p.empty for p in fixed}
    return Builtin(name, run, required, is_variadic=len(fixed) < len(parameters))
