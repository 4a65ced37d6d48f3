"""How the tools build for a processor, and what support code a library needs on it."""

from collections.abc import Iterable, Iterator
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from kina.backend.native import CObject, Machine, MlirObject
from kina.backend.toolchain import Toolchain
from kina.codegen.host_calls import CopyTable, ProfiledStep
from kina.codegen.print_calls import PrintTable
from kina.codegen.size_program import SizeOperation
from kina.codegen.tables import c_header
from kina.dialects import kina as k
from kina.targets.cpu import gemm, processors
from kina.targets.cpu.attention.calls import GradientTable, RegionArgument, ScoreTile
from kina.targets.cpu.attention.inner_loops import inner_loops_mlir
from kina.targets.cpu.axes.calls import ArgsortTable, CumsumTable
from kina.targets.cpu.description import Processor
from kina.targets.cpu.gemm.tables import BlockKernelTable, ByteProductTable
from kina.targets.cpu.tables import LaunchTable, SizeOf, Slot

TABLES = (
    SizeOf,
    SizeOperation,
    Slot,
    LaunchTable,
    CopyTable,
    ByteProductTable,
    BlockKernelTable,
    CumsumTable,
    ArgsortTable,
    GradientTable,
    RegionArgument,
    ScoreTile,
    PrintTable,
    ProfiledStep,
)
"""What the support code finds in `tables.h`."""


def machine_of(processor: Processor, toolchain: Toolchain, *more_tables: type) -> Machine:
    return Machine(
        architecture=processor.triple.partition("-")[0],
        llvm_flags=processors.llvm_flags(processor, toolchain),
        c_flags=processors.c_flags(processor, baseline=False),
        baseline_c_flags=processors.c_flags(processor, baseline=True),
        defines=gemm.c_defines(processor),
        tables=c_header([*TABLES, *more_tables]),
    )


def support_objects(
    processor: Processor, product_types: Iterable[str]
) -> Iterator[CObject | MlirObject]:
    """What runs kernels and these kinds of product. The slowest to build come first."""
    kinds = sorted(product_types)
    for variant in gemm.kernel_variants(kinds):
        yield _product_kernels(processor, variant)
    yield from gemm.c_objects(processor, kinds)
    yield CObject.of("launch")
    yield CObject.of("pool", is_baseline=True)


def _product_kernels(processor: Processor, variant: str) -> MlirObject:
    text = partial(gemm.kernels_mlir, processor, variant)
    return MlirObject(
        f"kernels_{variant}", text, gemm.TO_LLVM, gemm.EXTENSION_FLAGS.get(variant, ())
    )


def named_objects(processor: Processor, names: Iterable[str]) -> Iterator[CObject | MlirObject]:
    """The C files that bodies ask for, and the generated loops that those call."""
    for name in sorted(names):
        if name.startswith("attention"):
            yield MlirObject(
                "attention_loops", partial(inner_loops_mlir, processor), gemm.TO_LLVM, ()
            )
            yield _product_kernels(processor, "f32")
        yield CObject.of(name)


def likely_product_types(module: ModuleOp) -> set[str]:
    """Known before lowering, so that their kernels can be built meanwhile."""
    types = {op.type for op in module.walk() if isinstance(op, k.MatmulOp)}
    dtypes = {type.dtype for type in types if type.placement is k.Placement.HOST}
    return {{k.DType.F64: "f64", k.DType.I32: "i32"}.get(dtype, "f32") for dtype in dtypes}


def attention_sources(module: ModuleOp) -> set[str]:
    """Known once the module is differentiated, and as slow to build as the rest of the lowering."""
    ops = (op for op in module.walk() if isinstance(op, k.ScoredOp))
    on_host = (op for op in ops if op.score_type.placement is k.Placement.HOST)
    return {op.name.removeprefix("kina.") for op in on_host}
