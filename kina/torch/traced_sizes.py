"""Sizes that `torch.compile` may be tracing, and so are symbols of PyTorch's and not numbers."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from kina.runtime.argument_keys import Key
from kina.symbolic import Maximum, Quotient, Size, Variable
from kina.torch.modules import torch

concrete = importlib.import_module("torch.fx.experimental.symbolic_shapes").guard_scalar
"""Makes `torch.compile` trace again for another value of a number, and not keep it symbolic."""


def concrete_sizes(key: Key) -> Key:
    """A traced size that is still in a key is one that the build depends on."""
    return tuple(
        [
            concrete_sizes(cast(Key, part))
            if isinstance(part, tuple)
            else (concrete(part) if isinstance(part, int | torch.SymInt) else part)
            for part in key
        ]
    )


def shape_at(shape: Sequence[Size], values: Mapping[str, Any]) -> list[Any]:
    """A negative size becomes 0. It breaks a requirement, which the call then names."""
    sizes = [_evaluate(size, values) for size in shape]
    return [max(size, 0) if isinstance(size, int) else size for size in sizes]


def _evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """As `kina.symbolic.evaluate`, but a value may be a size that PyTorch is tracing."""
    if isinstance(size, int):
        return size
    total: Any = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if isinstance(atom, Variable):
                term *= values[atom.name]
                continue
            left, right = _evaluate(atom.left, values), _evaluate(atom.right, values)
            if isinstance(atom, Quotient):
                term *= left // right if right else 0
            else:
                term *= (torch.sym_max if isinstance(atom, Maximum) else torch.sym_min)(left, right)
        total += term
    return total
