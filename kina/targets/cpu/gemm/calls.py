"""Calls a product: chooses its kernels, and writes the tables that `contract.c` reads."""

from collections.abc import Callable, Sequence

from xdsl.dialects import llvm
from xdsl.dialects.builtin import FunctionType, SymbolRefAttr, UnrealizedConversionCastOp, f32, i32
from xdsl.ir import SSAValue

from kina.codegen.host_calls import Frame, unknown
from kina.codegen.symbols import POINTER
from kina.codegen.tables import Place, Table
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.dialects.plan import ContractOp, NestOp, View
from kina.symbolic import at_most
from kina.targets.cpu.description import Processor
from kina.targets.cpu.entries import ENTRY, entry
from kina.targets.cpu.gemm import BYTES, dots, operands
from kina.targets.cpu.gemm.block_kernels import (
    BlockKernel,
    define_kernel,
    is_local,
    kernel_of_epilogue,
    kernel_of_operand,
)
from kina.targets.cpu.gemm.byte_formats import ScaledBytes, byte_operands
from kina.targets.cpu.gemm.operands import Operand
from kina.targets.cpu.gemm.tables import (
    BlockKernelTable,
    ByteProductTable,
    MatrixTable,
    ProductTable,
    Storage,
)
from kina.targets.cpu.tables import LaunchOperand, LaunchTable


def _variant(op: ContractOp, a: Operand, b: Operand, processor: Processor) -> str:
    if not at_most(a.extent, dots.MOST_ROWS):  # `gemm.c` hands so few to the variant without pairs
        may_have_dots = op.accumulator == f32 and "avx512f" in processor.features
        if may_have_dots and all(map(operands.is_exact_in_bf16, (a, b))):
            return "bf16"
        has_dots = op.accumulator == i32 and "sse2" in processor.features
        if has_dots and all(map(operands.is_exact_in_i16, (a, b))):
            return "i16"
    return str(op.accumulator)


def _runs_bytes(scaled: Sequence[ScaledBytes], processor: Processor) -> bool:
    has_f16 = any(operand.scale_storage is Storage.F16 for operand in scaled)
    has_dots = bool(processor.features & {"ssse3", "neon"})
    return has_dots and (processor.widens_f16 or not has_f16)


class ProductCall:
    """`place` says where a view starts, for a table."""

    def __init__(self, frame: Frame, e: Builder, place: Callable[[Builder, View], Place]):
        self._frame, self._e, self._place = frame, e, place

    def emit(self, op: ContractOp, epilogue: NestOp | None, processor: Processor) -> str:
        """Gives the kind of product that it has called."""
        (a, b), sums = Operand.both(op), operands.result_matrix(op, op.outputs[0])
        if op.has_epilogue or sums is None:
            raise unknown(op)
        _, m, n, k = op.loops.sizes
        c = self._matrix(sums, Storage.NOTHING if is_local(sums) else Storage.ACCUMULATOR_TYPE)
        kernels = [epilogue and kernel_of_epilogue(op, epilogue)]
        if (scaled := byte_operands(a, b)) and _runs_bytes(scaled, processor):
            x, y = scaled
            codes = self._matrices((x.codes, Storage.BYTES), (y.codes, Storage.BYTES))
            scales = self._matrices((x.scales, x.scale_storage), (y.scales, y.scale_storage))
            product = ProductTable(m, n, k, op.loops.batch, *codes, c)
            table = ByteProductTable(product, *scales, x.format, y.format)
            self._call("kina_contract_bytes", table, BYTES, 4, kernels)
            return BYTES
        right = (b.stored()[0], Storage.PANELS) if op.packed else b.stored()
        table = ProductTable(m, n, k, op.loops.batch, *self._matrices(a.stored(), right), c)
        kernels += [
            None if operand.plain() else kernel_of_operand(operand, operand is a)
            for operand in (a, b)
        ]
        variant = _variant(op, a, b, processor)
        self._call("kina_contract", table, variant, 2, kernels)
        for kernel in filter(None, kernels[1:]):
            kernel.nest.erase()  # it is in no block, but it uses the buffers
        return variant

    def _matrix(self, view: View, storage: Storage) -> MatrixTable:
        *batch_strides, row, column = view.strides
        place = Place(0) if storage is Storage.NOTHING else self._place(self._e, view)
        return MatrixTable(place, storage, row, column if view.shape[-1] != 1 else 1, batch_strides)

    def _matrices(
        self, a: tuple[View, Storage], b: tuple[View, Storage]
    ) -> tuple[MatrixTable, MatrixTable]:
        """Each view ends with the operand's indices and then k, which counts the rows of B."""
        *batch, indices, steps = b[0].axes
        return self._matrix(*a), self._matrix(b[0].with_axes([*batch, steps, indices]), b[1])

    def _table_and_entry(self, kernel: BlockKernel | None) -> list[SSAValue]:
        """Its table and its kernel."""
        e, symbols = self._e, self._frame.symbols
        if kernel is None:
            null = e.add(llvm.ZeroOp(result_types=[POINTER])).res
            return [null, e.add(UnrealizedConversionCastOp.get([null], [ENTRY])).results[0]]
        views, rank, local = kernel.arguments, kernel.grid_rank, kernel.local
        places = [
            LaunchOperand.of(Place(0) if view == local else self._place(e, view), view, rank)
            for view in views
        ]
        name, sizes = define_kernel(symbols, kernel)
        places += (LaunchOperand.holding(size, rank) for size in sizes)
        launch = LaunchTable(kernel.nest.shape[:rank], places)
        table = BlockKernelTable(
            launch, kernel.line_rank, kernel.unit_rank, kernel.unit, kernel.is_along_k
        )
        if local:
            itemsize = plan.itemsize(local.buffer)
            table = table._replace(local=views.index(local), pitch=kernel.pitch, itemsize=itemsize)
        return [self._frame.table(e, table), entry(symbols, e, name)]

    def _call(
        self, name: str, table: Table, kind: str, arity: int, kernels: Sequence[BlockKernel | None]
    ) -> None:
        e, symbols = self._e, self._frame.symbols
        symbol = SymbolRefAttr(symbols.declare(f"kina_gemm_{kind}", [POINTER] * arity))
        type = FunctionType.from_lists([POINTER] * arity, [])
        gemm = e.value("func.constant", [], type, value=symbol)
        arguments = [value for kernel in kernels for value in self._table_and_entry(kernel)]
        self._frame.run(e, name, self._frame.table(e, table), gemm, *arguments)
