"""The support code that a library needs for the GPU."""

from kina.backend.native import CObject

DEVICE_OBJECTS = [
    CObject.of(source, is_baseline=True)
    for source in ("device", "device_context", "device_queue", "device_trees")
]
