"""Refuses a tensor that a `map` or a loop's gradient has made too large."""

from xdsl.ir import Operation

from kina import limits
from kina.dialects import kina as k
from kina.transforms.errors import TransformError

_HELP = (
    "`map` holds the values of all its rows at once, where `scan` holds those of one, "
    "and the gradient of a loop holds those of every step, unless `checkpoint` recomputes them"
)


def require_computable(root: Operation) -> None:
    for op in root.walk():
        for tensor in map(k.Tensor.of, op.results):
            if tensor.nominal_bytes > limits.MAPPED_BYTES:
                message = f"this becomes a `{tensor}`, past the limit of {limits.MAPPED_BYTES:,}"
                raise TransformError(op, "K907", f"{message} bytes", _HELP)


def require_storable(maker: Operation, size: int) -> None:
    if size > limits.TENSOR_BYTES:
        message = f"this stores {size:,} bytes, past the limit of {limits.TENSOR_BYTES:,}"
        raise TransformError(maker, "K907", message, _HELP)
