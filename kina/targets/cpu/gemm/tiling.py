"""The variants of the product, and the block of the result that each keeps in registers."""

from dataclasses import dataclass

from xdsl.dialects.builtin import f32, f64, i32
from xdsl.ir import Attribute

from kina.sizes import CACHE_LINE_BYTES
from kina.targets.cpu.description import Processor

PAIRED = {"bf16": "f32", "i16": "i32"}
"""The variants whose operands hold two steps of k in each element, and their accumulators."""


@dataclass(frozen=True)
class Tiling:
    variant: str
    """`f32`, `f64`, `i32`, or one of `PAIRED`."""
    target: Processor

    rows = 6

    @property
    def vectors(self) -> int:
        """The tile's width."""
        # Three quarters of the registers hold sums, and the rest a row of B and an element of A.
        return self.target.vector_registers * 3 // 4 // self.rows

    @property
    def element(self) -> Attribute:
        return {"f32": f32, "f64": f64, "i32": i32}[PAIRED.get(self.variant, self.variant)]

    @property
    def element_bytes(self) -> int:
        return 8 if self.element == f64 else 4

    @property
    def halves(self) -> list[str]:
        """The half types that the dot products can widen as they read them."""
        return ["bf16", *["f16"] * self.target.widens_f16] if self.variant == "f32" else []

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.element_bytes

    @property
    def line_elements(self) -> int:
        return CACHE_LINE_BYTES // self.element_bytes

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def micro_panel_pitch(self) -> int:
        """The room for a tile's rows in packed A: a power of two, so that one move fills it."""
        return 1 << (self.rows - 1).bit_length()
