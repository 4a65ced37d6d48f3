"""The `plan` dialect: work on strided views of flat buffers, between linalg and a target's code.

Broadcasts, transposes, reshapes, slices and windows are only strides here, so fusion, copy elision
and memory planning need no case for any of them. The dialect is internal: its text is not a stable
format.
"""

from xdsl.ir import Dialect

from kina.dialects.plan.access import AccessOp, LayoutsAttr
from kina.dialects.plan.attention import AttentionGradientOp, AttentionOp, ScoredOp
from kina.dialects.plan.axes import ArgsortOp, CumsumOp
from kina.dialects.plan.buffers import (
    DEVICE,
    HOST,
    AllocOp,
    ConstantOp,
    PositionsOp,
    buffer_type,
    element_of,
    is_positions,
    itemsize,
    placement_of,
    size_of,
    space_of,
)
from kina.dialects.plan.contraction import ContractOp
from kina.dialects.plan.gpu import (
    AddRunsOp,
    KeepOp,
    KeyGradientOp,
    MergeRunsOp,
    QueryGradientOp,
    StatusOp,
)
from kina.dialects.plan.nest import KernelOp, NestOp
from kina.dialects.plan.ops import CheckIndexOp, CopyOp, LaunchOp, LoadOp, PrintOp, ScatterAddOp
from kina.dialects.plan.scalars import STORE, YieldOp
from kina.dialects.plan.views import DynamicOffset, View, coalesced, moved_to_front
from kina.dialects.reshaping import row_major

Plan = Dialect(
    "plan",
    [
        AllocOp,
        ArgsortOp,
        AttentionOp,
        AttentionGradientOp,
        CheckIndexOp,
        ConstantOp,
        ContractOp,
        CopyOp,
        CumsumOp,
        KernelOp,
        LaunchOp,
        LoadOp,
        NestOp,
        PositionsOp,
        PrintOp,
        ScatterAddOp,
        YieldOp,
        AddRunsOp,
        KeepOp,
        KeyGradientOp,
        MergeRunsOp,
        QueryGradientOp,
        StatusOp,
    ],
    [LayoutsAttr],
)

__all__ = [
    "DEVICE",
    "HOST",
    "STORE",
    "AccessOp",
    "AddRunsOp",
    "AllocOp",
    "ArgsortOp",
    "AttentionGradientOp",
    "AttentionOp",
    "CheckIndexOp",
    "ConstantOp",
    "ContractOp",
    "CopyOp",
    "CumsumOp",
    "DynamicOffset",
    "KeepOp",
    "KernelOp",
    "KeyGradientOp",
    "LaunchOp",
    "LoadOp",
    "MergeRunsOp",
    "NestOp",
    "Plan",
    "PositionsOp",
    "PrintOp",
    "QueryGradientOp",
    "ScatterAddOp",
    "ScoredOp",
    "StatusOp",
    "View",
    "YieldOp",
    "buffer_type",
    "coalesced",
    "element_of",
    "is_positions",
    "itemsize",
    "moved_to_front",
    "placement_of",
    "row_major",
    "size_of",
    "space_of",
]
