"""The upstream tools, from the `gpu` dialect through NVVM to PTX. Their every flag is here."""

from pathlib import Path

from xdsl.dialects import func, gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr

from kina.backend.toolchain import Toolchain, run_tool
from kina.codegen.printing import to_text
from kina.errors import CompileError
from kina.targets.cuda.calls import CONSTANTS_ATTRIBUTE
from kina.targets.cuda.description import ARCHITECTURES
from kina.targets.cuda.libdevice import find_libdevice, missing_libdevice
from kina.targets.cuda.outline import kernels_of
from kina.targets.cuda.simt.expand_math import LIBDEVICE_PREFIX

_TO_NVVM = (
    "builtin.module(gpu.module(convert-scf-to-cf,"
    "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=true},reconcile-unrealized-casts))"
)
# A call would make a product's accumulators leave their registers.
_OPT = (
    "-passes=internalize,default<O2>",
    "-internalize-public-api-list=kernel_*",
    "-inline-threshold=10000",
)
# A separate product and sum come out with `.rn`, which forbids the assembler to fuse them too.
_LLC = ("-O2", "-nvptx-fma-level=0")

_USUAL_PARAMETERS, _PTX_FOR_MORE_PARAMETERS = 4096 // 8, 81


class DeviceCode:
    """Takes the kernels out of a lowered module, which is then all host code."""

    def __init__(self, module: ModuleOp, architecture: str):
        kernels = kernels_of(module)
        kernels.detach()
        constants = kernels.attributes.pop(CONSTANTS_ATTRIBUTE)
        assert isinstance(constants, StringAttr)
        self._constants = bytes.fromhex(constants.data)
        self._architecture = architecture
        ops = list(kernels.body.block.ops)
        self._arities = [len(op.body.block.args) for op in ops if isinstance(op, gpu.FuncOp)]
        names = (op.sym_name.data for op in ops if isinstance(op, func.FuncOp))
        self._from_libdevice = sorted(name for name in names if name.startswith(LIBDEVICE_PREFIX))
        self._mlir = to_text(ModuleOp([kernels]))

    def write_ptx(self, toolchain: Toolchain, folder: Path) -> Path:
        """Leaves the kernels' LLVM IR beside it, as `device.ll`."""

        def run(tool: str, *arguments: str, text: str = "") -> str:
            return run_tool([toolchain.tools[tool], *arguments], folder, text)

        (folder / "device.mlir").write_text(self._mlir, "utf-8")
        nvvm = run(
            "mlir-opt", "device.mlir", f"--pass-pipeline={_TO_NVVM}", "--mlir-print-local-scope"
        )
        # The conversion wants a module around the kernels', and the translation wants none.
        inner = "\n".join(nvvm.strip().splitlines()[1:-1])
        run(
            "mlir-translate", "--no-implicit-module", "--mlir-to-llvmir", "-o=device.ll", text=inner
        )

        source = "device.ll"
        if self._from_libdevice:
            if (libdevice := find_libdevice()) is None:
                names = [
                    f"`{name.removeprefix(LIBDEVICE_PREFIX)}`" for name in self._from_libdevice
                ]
                raise CompileError(missing_libdevice(names))
            run(
                "llvm-link",
                "--only-needed",
                "--internalize",
                source,
                str(libdevice),
                "-o=device.bc",
            )
            source = "device.bc"
        version = ARCHITECTURES[self._architecture]
        if max(self._arities, default=0) > _USUAL_PARAMETERS:
            version = max(version, _PTX_FOR_MORE_PARAMETERS)
        target = (
            "-mtriple=nvptx64-nvidia-cuda",
            f"-mcpu={self._architecture}",
            f"-mattr=+ptx{version}",
        )
        run("opt", *_OPT, *target, source, "-o=device.opt")
        run("llc", *_LLC, *target, "device.opt", "-o=device.ptx")
        return folder / "device.ptx"

    def write_source(self, toolchain: Toolchain, folder: Path) -> Path:
        """The C that defines what `support/device.h` declares, to be compiled in `folder`."""
        ptx, constants = self.write_ptx(toolchain, folder), folder / "device.constants"
        constants.write_bytes(self._constants)
        source = folder / "device_program.c"
        source.write_text(
            '#include "device.h"\n'
            f'KINA_EMBED(kina_device_ptx, "{ptx.name}");\n'
            f'KINA_EMBED(kina_device_constants, "{constants.name}");\n'
            f"const int64_t kina_device_kernel_count = {len(self._arities)};\n"
            f"const int64_t kina_device_constant_bytes = {len(self._constants)};\n"
            f"const int32_t kina_device_architecture = {self._architecture.removeprefix('sm_')};\n"
        )
        return source
