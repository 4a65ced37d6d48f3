"""PyTorch in both directions: Kina functions as its layers, and its models as Kina source."""

from kina.torch.conversion import convert
from kina.torch.functions import function, restore

__all__ = ["convert", "function"]

# Stored pickles name this function, so it cannot be renamed or moved.
_restore = restore
restore.__module__, restore.__qualname__ = __name__, "_restore"
