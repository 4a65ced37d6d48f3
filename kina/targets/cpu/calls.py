"""Lowers the host's steps to calls into the support code."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects import llvm
from xdsl.dialects.builtin import IntegerType, i64
from xdsl.ir import Operation, SSAValue

from kina.codegen.bodies import CompiledBody
from kina.codegen.host_calls import Calls, CopyTable, Frame, unknown
from kina.codegen.symbols import load
from kina.codegen.tables import Place, Table
from kina.dialects import plan
from kina.dialects.builder import INDEX, Builder
from kina.dialects.plan import View
from kina.symbolic import Size, at_most
from kina.targets.cpu.attention.calls import attention_table
from kina.targets.cpu.axes.calls import argsort_table, cumsum_table
from kina.targets.cpu.checked import CheckedArena
from kina.targets.cpu.description import Processor
from kina.targets.cpu.direct.blocking import Registers
from kina.targets.cpu.direct.kernel import DirectProduct
from kina.targets.cpu.entries import as_memref, entry, operand_types
from kina.targets.cpu.gemm.calls import ProductCall
from kina.targets.cpu.small.elements import Cursor
from kina.targets.cpu.small.product_shapes import is_small_product
from kina.targets.cpu.small.products import SmallProduct
from kina.targets.cpu.small.straight_line import emit_unrolled
from kina.targets.cpu.tables import LaunchOperand, LaunchTable, SizeOf, Slot
from kina.targets.cpu.transposition import Transposition
from kina.transforms.plan.rewriting import enclosing_loops

_INLINE_COPY_BYTES = 64
_INLINE_TRAFFIC = 4096
"""In a loop, a kernel that moves no more bytes than this is called directly, and so inlined."""


class CpuCalls(Calls):
    def __init__(self, frame: Frame, processor: Processor):
        super().__init__(frame)
        self._processor = processor
        self._scratch_bytes: list[Size] = []
        self._products: set[str] = set()
        self._checked = CheckedArena(frame) if frame.is_checked else None
        self._support: set[str] = {"checked"} if self._checked else set()
        self._is_parallel = False

    def add_needs(self, body: CompiledBody) -> CompiledBody:
        return body._replace(
            scratch_bytes=self.frame.program.largest(self._scratch_bytes),
            product_types=frozenset(self._products),
            support=frozenset(self._support),
            is_parallel=self._is_parallel or bool(self._products),
        )

    def lower(self, op: Operation, e: Builder) -> None:
        frame = self.frame
        if self._checked:
            self._checked.note_uses(e, op)
        match op:
            case plan.AllocOp() if op.offset is not None:
                frame.places[op.buffer] = self._allocate(e, op.buffer)
            case plan.AllocOp() if op.local is not None:
                self._make_local(op.buffer)
            case plan.PositionsOp():
                frame.places[op.buffer] = Place(Slot.NULL)
            case plan.ConstantOp():
                address = frame.symbols.data(e, bytes.fromhex(op.contents.data))
                frame.pointers[op.buffer] = address
                frame.places[op.buffer] = Place(frame.set_slot(e, frame.reserve_slot(), address))
            case plan.LoadOp():
                op.element.replace_all_uses_with(self._element(e, op.source))
            case plan.CheckIndexOp():
                frame.check_index(e, op, self._element(e, op.index))
            case plan.CopyOp() if op.is_contiguous:
                self._copy(e, op)
            case plan.CopyOp() if transposition := Transposition.of(*op.views):
                self._transpose(e, transposition)
            case plan.KernelOp() if op.unrolled is not None:
                for alloc in op.temporaries:
                    self._make_local(alloc.buffer)
                emit_unrolled(e, op, partial(self._cursor, e))
            case plan.ContractOp() if op.direct:
                registers = Registers(
                    self._processor.vector_bytes, self._processor.vector_registers
                )
                self._direct_product(e, DirectProduct(op, registers))
            case plan.ContractOp() if is_small_product(op):
                self._small_product(e, SmallProduct(op, self._processor))
            case plan.ContractOp():
                self._product(e, op)
            case plan.KernelOp() if op.product:
                self._product(e, op.product, *op.nests)
            case plan.CumsumOp():
                self._run(e, "cumsum", cumsum_table(frame, e, op))
            case plan.ArgsortOp():
                self._run(e, "argsort", argsort_table(frame, e, op))
            case plan.ScoredOp() if op.functions is not None:
                regions = (entry(frame.symbols, e, name.string_value()) for name in op.functions)
                self._run(e, op.name.removeprefix("plan."), attention_table(frame, e, op), *regions)
            case plan.KernelOp() if isinstance(launch := op.body.block.last_op, plan.LaunchOp):
                self._kernel(e, op, launch)
            case _:
                raise unknown(op)

    def _run(self, e: Builder, source: str, table: Table, *functions: SSAValue) -> None:
        """Calls the kernel of a C file of its own, which decides how many threads to use."""
        self._support.add(source)
        self._is_parallel = True
        self.frame.run(e, f"kina_{source}", self.frame.table(e, table), *functions)

    def _allocate(self, e: Builder, buffer: SSAValue) -> Place:
        offset = self.frame.arena.offsets[buffer]
        if self._checked:
            return self._checked.allocate(e, buffer, offset)
        return Place(self.frame.arena_slot, offset)

    def _make_local(self, buffer: SSAValue) -> None:
        """At the start of the function, which is the only place from which LLVM promotes one."""
        e = Builder.before(next(iter(self.frame.function.body.ops)))
        count = self.frame.size(e, plan.size_of(buffer), i64)
        self.frame.pointers[buffer] = e.add(llvm.AllocaOp(count, plan.element_of(buffer))).res

    def _cursor(self, e: Builder, view: View) -> Cursor:
        locate = self._position if plan.is_positions(view.buffer) else self.frame.address
        return Cursor(locate(e, view), plan.element_of(view.buffer))

    def _element(self, e: Builder, view: View) -> SSAValue:
        return load(e, self.frame.address(e, view), plan.element_of(view.buffer))

    def _copy(self, e: Builder, op: plan.CopyOp) -> None:
        frame, (source, target) = self.frame, op.views
        itemsize = plan.itemsize(target.buffer)
        if isinstance(size := target.size * itemsize, int) and size <= _INLINE_COPY_BYTES:
            bits = llvm.LoadOp(frame.address(e, source), IntegerType(8 * size), alignment=itemsize)
            value = e.add(bits).dereferenced_value
            e.add(llvm.StoreOp(value, frame.address(e, target), alignment=itemsize))
            return
        self._is_parallel |= not isinstance(size, int) or size >= SizeOf.LEAST_SHARED_COPY
        table = CopyTable(size, frame.place(e, source), frame.place(e, target))
        frame.run(e, "kina_copy", frame.table(e, table))

    def _product(
        self, e: Builder, op: plan.ContractOp, epilogue: plan.NestOp | None = None
    ) -> None:
        call = ProductCall(self.frame, e, self._place)
        self._products.add(call.emit(op, epilogue, self._processor))

    def _small_product(self, e: Builder, product: SmallProduct) -> None:
        frame, views = self.frame, product.arguments
        name, grid = frame.symbols.shared("product", product.key, product.define), views[0].shape
        if product.tasks == 1 and len(grid) == 1:
            starts = [self._cursor(e, view).start for view in views]
            e.call(name, [*starts, frame.size(e, grid[0]), e.constant(1)])
            return
        self._is_parallel |= product.tasks != 1
        operands = [LaunchOperand.of(self._place(e, view), view, len(grid)) for view in views]
        table = LaunchTable(grid, operands, product.tile, tasks=product.tasks)
        frame.run(e, "kina_launch", frame.table(e, table), entry(frame.symbols, e, name))

    def _direct_product(self, e: Builder, product: DirectProduct) -> None:
        views, counted = product.grid.operands, product.grid.counted
        name = self.frame.symbols.shared("direct", product.key, product.define)
        self._launch_blocks(e, name, views, counted, product.tasks, product.sizes)

    def _transpose(self, e: Builder, copy: Transposition) -> None:
        define, rank = partial(copy.define, self._processor.vector_bytes), len(copy.grid[0].shape)
        name = self.frame.symbols.shared("transpose", copy.key, define)
        self._launch_blocks(e, name, copy.grid, (rank - 2, rank - 1), copy.tasks)

    def _launch_blocks(
        self,
        e: Builder,
        name: str,
        views: Sequence[View],
        counted: Sequence[int],
        tasks: Size,
        sizes: Sequence[Size] = (),
    ) -> None:
        """One call for each point of the grid, which also gets its place on the `counted` axes."""
        frame, grid = self.frame, views[0].shape
        operands = [LaunchOperand.of(self._place(e, view), view, len(grid)) for view in views]
        operands += (LaunchOperand.counting(axis, len(grid)) for axis in counted)
        operands += (LaunchOperand.holding(size, len(grid)) for size in sizes)
        self._is_parallel |= tasks != 1
        table = LaunchTable(grid, operands, tasks=tasks)
        frame.run(e, "kina_launch", frame.table(e, table), entry(frame.symbols, e, name))

    def _kernel(self, e: Builder, kernel: plan.KernelOp, launch: plan.LaunchOp) -> None:
        if any(enclosing_loops(kernel)) and _is_tiny(kernel, launch):
            return self._call_directly(e, launch)
        frame, temporaries = self.frame, [alloc.buffer for alloc in kernel.temporaries]
        for number, buffer in enumerate(temporaries):
            frame.places[buffer] = Place(Slot.TEMPORARY - number)
        sizes = [plan.size_of(buffer) * plan.itemsize(buffer) for buffer in temporaries]
        self._scratch_bytes.append(sum(sizes))
        self._is_parallel |= launch.tasks.data != 1

        views = launch.arguments
        grid = views[0].shape
        operands = [LaunchOperand.of(self._place(e, view), view, len(grid)) for view in views]
        operands += (LaunchOperand.holding(size, len(grid)) for size in _sizes_of(launch))
        band = launch.band.data if launch.band else 1
        table = LaunchTable(grid, operands, launch.tile.data, band, launch.tasks.data, sizes)
        function = entry(frame.symbols, e, launch.kernel.string_value())
        frame.run(e, "kina_launch", frame.table(e, table), function)

    def _place(self, e: Builder, view: View) -> Place:
        """A position is passed as an address, so one that moves borrows a slot too."""
        if not plan.is_positions(view.buffer) or not view.dynamic:
            return self.frame.place(e, view)
        number = e.convert("index_cast", self._position(e, view), IntegerType(64))
        return Place(self.frame.borrow_slot(e, e.add(llvm.IntToPtrOp(number)).output))

    def _call_directly(self, e: Builder, launch: plan.LaunchOp) -> None:
        frame, name, views = self.frame, launch.kernel.string_value(), launch.arguments
        operands = [
            self._position(e, view) if type == INDEX else as_memref(e, frame.address(e, view), type)
            for view, type in zip(views, operand_types(frame.symbols, name), strict=False)
        ]
        sizes = (frame.size(e, size) for size in (*_sizes_of(launch), views[0].size, 0))
        e.call(name, [*operands, *sizes])

    def _position(self, e: Builder, view: View) -> SSAValue:
        position = self.frame.size(e, view.offset)
        for index, stride, _ in view.dynamic:
            position = e("addi", position, e("muli", index, self.frame.size(e, stride)))
        return position


def _sizes_of(launch: plan.LaunchOp) -> tuple[Size, ...]:
    return launch.sizes.data if launch.sizes else ()


def _is_tiny(kernel: plan.KernelOp, launch: plan.LaunchOp) -> bool:
    """Whether it is one small tile that needs no scratch."""
    grid = launch.arguments[0]
    is_one_tile = grid.size == grid.shape[-1] and at_most(grid.size, launch.tile.data)
    is_alone = len(kernel.body.block.ops) == 1
    return is_one_tile and is_alone and at_most(launch.traffic.data, _INLINE_TRAFFIC)
