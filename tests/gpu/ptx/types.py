"""PTX's types, as NumPy's."""

import numpy as np
from ml_dtypes import bfloat16

_FLOATS = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
_INTEGERS = {
    f"{letter}{8 * size}": f"{kind}{size}"
    for letter, kind in {"b": "u", "u": "u", "s": "i"}.items()
    for size in (1, 2, 4, 8)
}
_SCALARS = {name: np.dtype(each) for name, each in {"pred": bool, **_FLOATS, **_INTEGERS}.items()}

PAIRS = {f"{name}x2": _SCALARS[name] for name in ("f16", "bf16", "s16", "u16")}
"""Two elements in one register of 32 bits."""
DTYPES = _SCALARS | PAIRS
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def is_float(type):
    return type.removesuffix("x2") in _FLOATS


def register_dtype(type):
    """That of the bits of a register which holds the type."""
    if type == "pred":
        return DTYPES[type]
    return UNSIGNED[4 if type in PAIRS else DTYPES[type].itemsize]
