"""Refuses a tensor that a `map` or a loop's gradient has made too large.

What is too large only at some run-time sizes is refused by a call at those.
"""

from xdsl.ir import Operation

from kina import limits
from kina.dialects import kina as k
from kina.symbolic import Size, less
from kina.transforms.errors import TransformError

_HELP = (
    "`map` holds the values of all its rows at once, where `scan` holds those of one, "
    "and the gradient of a loop holds those of every step, unless `checkpoint` recomputes them"
)


def require_computable(root: Operation) -> None:
    for op in root.walk():
        for tensor in map(k.Tensor.of, op.results):
            if less(limits.MAPPED_BYTES, tensor.nominal_bytes):
                message = f"this becomes a `{tensor}`, past the limit of {limits.MAPPED_BYTES:,}"
                raise TransformError(op, "K907", f"{message} bytes", _HELP)


def require_storable(maker: Operation, size: Size) -> None:
    if less(limits.TENSOR_BYTES, size):
        count = f"{size:,}" if isinstance(size, int) else size
        message = f"this stores {count} bytes, past the limit of {limits.TENSOR_BYTES:,}"
        raise TransformError(maker, "K907", message, _HELP)
