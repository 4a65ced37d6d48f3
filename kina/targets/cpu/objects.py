"""How the tools build for a processor, and what support code a library needs on it."""

from collections.abc import Iterable, Iterator
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from kina.backend.native import CObject, Machine, MlirObject
from kina.backend.toolchain import Toolchain
from kina.codegen.host_calls import ProfiledStep
from kina.codegen.print_calls import PrintTable
from kina.codegen.tables import c_header
from kina.dialects import kina as k
from kina.targets.cpu import gemm, processors
from kina.targets.cpu.axes.calls import ArgsortTable, CumsumTable
from kina.targets.cpu.description import Processor
from kina.targets.cpu.gemm.tables import BlockKernelTable, ByteProductTable
from kina.targets.cpu.tables import CopyTable, LaunchTable, Slot

TABLES = (
    Slot,
    LaunchTable,
    CopyTable,
    ByteProductTable,
    BlockKernelTable,
    CumsumTable,
    ArgsortTable,
    PrintTable,
    ProfiledStep,
)
"""What the support code finds in `tables.h`."""


def machine_of(processor: Processor, toolchain: Toolchain) -> Machine:
    return Machine(
        architecture=processor.triple.partition("-")[0],
        llvm_flags=processors.llvm_flags(processor, toolchain),
        c_flags=processors.c_flags(processor, baseline=False),
        baseline_c_flags=processors.c_flags(processor, baseline=True),
        defines=gemm.c_defines(processor),
        tables=c_header(TABLES),
    )


def support_objects(
    processor: Processor, product_types: Iterable[str]
) -> Iterator[CObject | MlirObject]:
    """What runs kernels and these kinds of product. The slowest to build come first."""
    kinds = sorted(product_types)
    for variant in gemm.kernel_variants(kinds):
        text = partial(gemm.kernels_mlir, processor, variant)
        extensions = gemm.EXTENSION_FLAGS.get(variant, ())
        yield MlirObject(f"kernels_{variant}", text, gemm.TO_LLVM, extensions)
    yield from gemm.c_objects(processor, kinds)
    yield CObject.of("launch")
    yield CObject.of("pool", is_baseline=True)


def named_object(name: str) -> CObject:
    """One that a body asks for. Each is a C file as it is, but for attention's streams."""
    source, _, element = name.rpartition("_")
    if source != "attention_streams":
        return CObject.of(name)
    flags = f"-DSTREAMED_TYPE={element.upper()}", f"-DSTREAMED_NAME=kina_{name}"
    return CObject(name, source, flags)


def likely_product_types(module: ModuleOp) -> set[str]:
    """Known before lowering, so that their kernels can be built meanwhile."""
    types = {op.type for op in module.walk() if isinstance(op, k.MatmulOp)}
    dtypes = {type.dtype for type in types if type.placement is k.Placement.HOST}
    return {{k.DType.F64: "f64", k.DType.I32: "i32"}.get(dtype, "f32") for dtype in dtypes}


def attention_objects(module: ModuleOp) -> list[CObject]:
    """Known once the module is differentiated, and as slow to build as the rest of the lowering."""
    ops = (op for op in module.walk() if isinstance(op, k.ScoredOp))
    names = {op.name for op in ops if op.score_type.placement is k.Placement.HOST}
    return [CObject.of(name.removeprefix("kina.")) for name in sorted(names)]
