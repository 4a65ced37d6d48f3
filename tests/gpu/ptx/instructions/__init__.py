"""What each instruction does. Importing a module adds its opcodes to the table."""

from gpu.ptx.instructions import (
    conversions,
    floats,
    integers,
    loads_and_stores,
    moves,
    tensor_copies,
    tensor_cores,
    warps,
)
from gpu.ptx.instructions.table import meaning_of

__all__ = [
    "conversions",
    "floats",
    "integers",
    "loads_and_stores",
    "meaning_of",
    "moves",
    "tensor_copies",
    "tensor_cores",
    "warps",
]
