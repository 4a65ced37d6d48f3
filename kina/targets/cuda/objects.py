"""The support code that a library needs for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from kina.backend.native import CObject
from kina.codegen.tables import Place


class DeviceLaunch(NamedTuple):
    kernel: int
    blocks: int
    threads: int
    operands: Sequence[Place]


DEVICE_OBJECTS = [
    CObject.of(source, is_baseline=True)
    for source in ("device", "device_context", "device_queue", "device_trees")
]
