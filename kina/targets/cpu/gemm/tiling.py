"""The block of the result that the inner loop keeps in registers."""

from dataclasses import dataclass

from kina.targets.cpu.description import Target

CACHE_LINE_BYTES = 64
_ELEMENT_BYTES = {"f32": 4, "f64": 8}


@dataclass(frozen=True)
class Tiling:
    element: str
    vector_bytes: int
    has_fma: bool
    rows: int
    vectors: int
    """The tile's width."""

    @staticmethod
    def of(target: Target, element: str) -> "Tiling":
        # Three quarters of the registers hold sums, and the rest a row of B and an element of A.
        rows = 6
        vectors = target.vector_registers * 3 // 4 // rows
        return Tiling(element, target.vector_bytes, target.has_fma, rows, vectors)

    @property
    def element_bytes(self) -> int:
        return _ELEMENT_BYTES[self.element]

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.element_bytes

    @property
    def line_elements(self) -> int:
        return CACHE_LINE_BYTES // self.element_bytes

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def sliver_pitch(self) -> int:
        """The room for a tile's rows in packed A: a power of two, so that one move fills it."""
        return 1 << (self.rows - 1).bit_length()
