"""The upstream tools, from the `gpu` dialect through NVVM to PTX. Their every flag is here."""

from pathlib import Path

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp

from kina.backend.toolchain import Toolchain, run_tool
from kina.codegen.printing import to_text
from kina.targets.cuda.description import ARCHITECTURES, Gpu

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


def write_ptx(kernels: gpu.ModuleOp, target: Gpu, toolchain: Toolchain, folder: Path) -> str:
    """Leaves the kernels in `folder` as `device.mlir`, and their LLVM IR as `device.ll`."""

    def run(tool: str, *arguments: str, text: str = "") -> str:
        return run_tool([toolchain.tools[tool], *arguments], folder, text)

    (folder / "device.mlir").write_text(to_text(ModuleOp([kernels])), "utf-8")
    nvvm = run("mlir-opt", "device.mlir", f"--pass-pipeline={_TO_NVVM}", "--mlir-print-local-scope")
    # The conversion wants a module around the kernels', and the translation wants none.
    inner = "\n".join(nvvm.strip().splitlines()[1:-1])
    run("mlir-translate", "--no-implicit-module", "--mlir-to-llvmir", "-o=device.ll", text=inner)

    ops = list(kernels.body.block.ops)
    version = ARCHITECTURES[target.architecture]
    if any(len(op.body.block.args) > _USUAL_PARAMETERS for op in ops if isinstance(op, gpu.FuncOp)):
        version = max(version, _PTX_FOR_MORE_PARAMETERS)
    machine = ("-mtriple=nvptx64-nvidia-cuda", f"-mcpu=sm_{target.capability}")
    machine += (f"-mattr=+ptx{version}",)
    run("opt", *_OPT, *machine, "device.ll", "-o=device.opt")
    return run("llc", *_LLC, *machine, "device.opt", "-o=-")
