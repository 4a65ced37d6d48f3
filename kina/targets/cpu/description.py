"""The machine that a library is built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    """LLVM's name for the processor, never `native`."""
    features: frozenset[str]
    """LLVM's names for the instruction set extensions that the library may use."""

    @property
    def vector_bytes(self) -> int:
        if "avx512f" in self.features:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.features & {"avx512f", "neon"} else 16

    @property
    def has_fma(self) -> bool:
        return bool(self.features & {"fma", "neon"})

    @property
    def widens_f16(self) -> bool:
        """Whether one instruction makes F32 of F16."""
        return bool(self.features & {"f16c", "neon"})
