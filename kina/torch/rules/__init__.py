"""A rule for each op of PyTorch that Kina translates, in a module for each family."""

from kina.torch.rules import (
    arithmetic,
    attention,
    convolutions,
    creation,
    indexing,
    norms,
    pools,
    products,
    reductions,
    shapes,
)
from kina.torch.rules.table import RULES, Result

__all__ = [
    "RULES",
    "Result",
    "arithmetic",
    "attention",
    "convolutions",
    "creation",
    "indexing",
    "norms",
    "pools",
    "products",
    "reductions",
    "shapes",
]
