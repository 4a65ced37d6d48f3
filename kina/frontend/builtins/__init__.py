"""The built-in functions. Each module here has one group of them, in its `BUILTINS`."""

from kina.dialects.kina import DType
from kina.frontend.builtins import (
    axes,
    constructors,
    einsum,
    elementwise,
    indexing,
    loops,
    printing,
    queries,
    reductions,
    shapes,
    transformations,
    trees,
)
from kina.frontend.builtins.site import builtin
from kina.frontend.elaborate.values import NONE, Value

_GROUPS = (
    queries,
    constructors,
    elementwise,
    shapes,
    indexing,
    axes,
    reductions,
    einsum,
    loops,
    transformations,
    trees,
    printing,
)

BUILTINS = {name: builtin(name, run) for group in _GROUPS for name, run in group.BUILTINS.items()}

PREDEFINED: dict[str, Value] = {**BUILTINS, "none": NONE, **DType.__members__}
"""The names that have a value until a program defines them itself."""
