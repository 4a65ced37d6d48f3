"""PyTorch and SymPy, imported by name so that Kina's types do not depend on their being there."""

import importlib
from typing import Any

from kina.errors import KinaError
from kina.runtime.arrays import Array, numpy_dtype
from kina.signature import ELEMENTS

try:
    torch: Any = importlib.import_module("torch")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'kina[torch]'", name=error.name) from None
sympy: Any = importlib.import_module("sympy")

TORCH_DTYPES = {name: getattr(torch, element.numpy_name) for name, element in ELEMENTS.items()}
KINA_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def as_numpy(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        return as_numpy(tensor.detach().resolve_neg().view(torch.int16)).view(numpy_dtype("BF16"))
    return tensor.numpy(force=True)


class Refusal(KinaError):
    """An op has no translation. The text says for which of its arguments, if not for all."""
