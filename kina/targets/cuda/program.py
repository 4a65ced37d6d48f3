"""All of a library's code for the GPU, and the C that embeds it."""

from collections.abc import Iterator
from pathlib import Path

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr

from kina.backend.toolchain import Toolchain
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.outline import (
    CONSTANTS_ATTRIBUTE,
    KERNEL_PREFIX,
    kernels_of,
    tile_kernels_of,
)
from kina.targets.cuda.simt.ptx import write_ptx
from kina.targets.cuda.tile import dialect as tt
from kina.targets.cuda.tile.compile import compile_kernels


class DeviceCode:
    """Takes the kernels out of a lowered module, which is then all host code."""

    def __init__(self, module: ModuleOp, target: Gpu):
        self._kernels = kernels = kernels_of(module)
        kernels.detach()
        constants = kernels.attributes.pop(CONSTANTS_ATTRIBUTE)
        assert isinstance(constants, StringAttr)
        self._constants = bytes.fromhex(constants.data)
        self._gpu = target
        (tiles := tile_kernels_of(module)).detach()
        self._tiles = [op for op in tiles.ops if isinstance(op, tt.FuncOp)]
        simt = [op for op in kernels.body.block.ops if isinstance(op, gpu.FuncOp)]
        self._count = len(simt) + len(self._tiles)

    def _simt_ptx(self, toolchain: Toolchain, folder: Path) -> str:
        has_any = self._count > len(self._tiles)
        return write_ptx(self._kernels, self._gpu, toolchain, folder) if has_any else ""

    def ptx(self, toolchain: Toolchain, folder: Path) -> str:
        """The text of every module, one after another."""
        compiled = zip(self._tiles, compile_kernels(self._tiles, self._gpu, folder), strict=True)
        texts = [f"// {kernel.sym_name.data}\n{code.ptx}" for kernel, code in compiled]
        return "\n".join(filter(None, [self._simt_ptx(toolchain, folder), *texts]))

    def write_source(self, toolchain: Toolchain, folder: Path) -> Path:
        """The C that defines what `support/device.h` declares, to be compiled in `folder`."""
        source = folder / "device_program.c"
        source.write_text("".join(f"{line}\n" for line in self._lines(toolchain, folder)))
        return source

    def _lines(self, toolchain: Toolchain, folder: Path) -> Iterator[str]:
        def embedded(symbol: str, contents: bytes) -> str:
            (folder / symbol).write_bytes(contents)
            return f'KINA_EMBED({symbol}, "{symbol}");'

        yield '#include "device.h"'
        yield embedded("kina_device_ptx", self._simt_ptx(toolchain, folder).encode())
        yield embedded("kina_device_constants", self._constants)
        rows, scratch = ["{0}"] * (self._count + 1), 0
        compiled = compile_kernels(self._tiles, self._gpu, folder)
        for kernel, code in zip(self._tiles, compiled, strict=True):
            number = int(kernel.sym_name.data.removeprefix(KERNEL_PREFIX))
            symbol = f"kina_device_module_{number}"
            yield embedded(symbol, code.cubin if self._gpu.is_specific else code.ptx.encode())
            rows[number] = f"{{{symbol}, {code.shared_bytes}}}"
            scratch = max(scratch, code.scratch_bytes * kernel.blocks.value.data)
        yield f"const kina_kernel kina_device_kernels[] = {{{', '.join(rows)}}};"
        yield f"const int64_t kina_device_kernel_count = {self._count};"
        yield f"const int64_t kina_device_constant_bytes = {len(self._constants)};"
        yield f"const int64_t kina_device_scratch_bytes = {scratch};"
        yield f"const int32_t kina_device_architecture = {self._gpu.capability};"
        yield f"const int32_t kina_device_is_specific = {int(self._gpu.is_specific)};"
