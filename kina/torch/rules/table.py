"""The table of ops.

A rule takes the type of the op's result, or a list of them, and then the op's arguments in the
order of its schema. It gives the result, which is then cast and reshaped to that type.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from kina.torch.modules import Refusal
from kina.torch.sizes import Shape
from kina.torch.tensors import Tensor, is_floating


class Result(NamedTuple):
    dtype: str
    shape: Shape
    is_used: bool
    node: Any


Results: TypeAlias = Sequence[Result]
Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor | None]]
SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[str, Rule] = {}
"""By the op's full name, such as `aten.add.Tensor`."""


def rule(names: str) -> Callable[[SomeRule], SomeRule]:
    """`names` lists ATen's overloads. The default one is just the op's name."""

    def register(function: SomeRule) -> SomeRule:
        for name in names.split():
            full_name = name if name.count(".") == 2 else f"aten.{name}"
            RULES[full_name if "." in name else f"{full_name}.default"] = function
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def floating(x: Tensor) -> Tensor:
    require(is_floating(x.dtype), f"of {x.dtype}")
    return x


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """No axis stands for all, and a tensor of rank 0 has none."""
    named = [dims] if isinstance(dims, int) else dims
    return [dim % x.rank for dim in named or range(x.rank)] if x.rank else []
