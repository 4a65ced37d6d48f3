"""What `kina.print` writes. `backend/support/print.c` writes the same."""

import numpy as np

from kina.runtime.arrays import Array

_SHOWN = 8
_SHOWN_AT_EACH_END = 3


def short_view(x: Array) -> str:
    items = x.reshape(-1)
    if not x.shape:
        return _element(items[0])
    if x.size <= _SHOWN:
        return f"[{', '.join(map(_element, items))}]"
    ends = items[:_SHOWN_AT_EACH_END], items[-_SHOWN_AT_EACH_END:]
    first, last = (", ".join(map(_element, end)) for end in ends)
    return f"[{first}, ..., {last}] ({_summary(items.astype(np.float64))})"


def _element(item: np.generic) -> str:
    if item.dtype.kind in "iub":
        return str(item.item()).lower()
    return f"{float(item.item()):g}"


def _summary(items: Array) -> str:
    numbers = items[~np.isnan(items)]
    parts = [f"{items.size - numbers.size} nan"] if numbers.size < items.size else []
    if numbers.size:
        parts.insert(0, f"min {numbers.min():g}, max {numbers.max():g}, mean {numbers.mean():g}")
    return ", ".join(parts)
