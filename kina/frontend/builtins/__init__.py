"""The built-in functions. Each module here has one group of them, in its `BUILTINS`."""

import math

from kina.dialects.kina import DType
from kina.frontend.builtins import (
    arrays,
    axes,
    constructors,
    einsum,
    elementwise,
    indexing,
    loops,
    modes,
    padding,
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
    padding,
    arrays,
    reductions,
    einsum,
    loops,
    transformations,
    modes,
    trees,
    printing,
)

BUILTINS = {name: builtin(name, run) for group in _GROUPS for name, run in group.BUILTINS.items()}

PREDEFINED: dict[str, Value] = {**BUILTINS, "none": NONE, "pi": math.pi, **DType.__members__}
"""The names that have a value until a program defines them itself."""
