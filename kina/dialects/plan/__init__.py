"""The `plan` dialect: work on strided views of flat buffers, between linalg and a target's code.

Broadcasts, transposes, reshapes, slices and windows are only strides here, so fusion, copy elision
and memory planning need no case for any of them. The dialect is internal: its text is not a stable
format.
"""

# Whatever these modules define is part of the package, so that no op has to be listed.
# ruff: noqa: F403

from kina.dialects.kina.base import dialect_of
from kina.dialects.plan.access import *
from kina.dialects.plan.attention import *
from kina.dialects.plan.axes import *
from kina.dialects.plan.buffers import *
from kina.dialects.plan.contraction import *
from kina.dialects.plan.gpu import *
from kina.dialects.plan.nest import *
from kina.dialects.plan.ops import *
from kina.dialects.plan.scalars import *
from kina.dialects.plan.views import *

Plan = dialect_of("plan", globals().values())
