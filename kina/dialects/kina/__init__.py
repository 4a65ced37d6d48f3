"""The `kina` dialect: pure ops on tensors of known dtype, shape and placement.

There is no tuple type. A tree is its leaves, and an op or function with a tree for its value has a
result for each leaf. Functions and calls are those of the `func` dialect.
"""

# Whatever these modules define is part of the package, so that no op has to be listed.
# ruff: noqa: F403

from kina.dialects.kina.attention import *
from kina.dialects.kina.axes import *
from kina.dialects.kina.base import *
from kina.dialects.kina.base import dialect_of
from kina.dialects.kina.constants import *
from kina.dialects.kina.control import *
from kina.dialects.kina.elementwise import *
from kina.dialects.kina.handlers import *
from kina.dialects.kina.indexing import *
from kina.dialects.kina.printing import *
from kina.dialects.kina.reductions import *
from kina.dialects.kina.shapes import *
from kina.dialects.kina.transformations import *
from kina.dialects.kina.types import *

Kina = dialect_of("kina", globals().values())
