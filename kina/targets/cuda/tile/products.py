"""The tile kernel for a `plan.contract` whose operands are half types or bytes, on tensor cores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, TensorType, bf16, f32, i8, i32, i64
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue

from kina.dialects import plan
from kina.dialects.plan import ContractOp, View
from kina.dialects.plan.scalars import yielded
from kina.sizes import ceil_div, clamp, next_power_of_two
from kina.symbolic import all_fixed
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.operands import alignment_of, may_be_one
from kina.targets.cuda.tile import dialect as tt
from kina.targets.cuda.tile.approximations import HALF_TYPES
from kina.targets.cuda.tile.builder import Carry, TileBuilder, element_of, shape_of, tile_type
from kina.targets.cuda.tile.memory import LONGEST_AXIS, Memory, Positions, merged_axes, positions
from kina.targets.cuda.tile.product_tiles import Problem, best_tile
from kina.targets.cuda.tile.scalars import evaluate
from kina.transforms.plan.estimates import operations_of

PARTS_ATTRIBUTE = "cuda.parts"
"""On a contraction whose first batch loop counts that many parts of its reduction."""

_BAND = 8
"""Tiles go down this many rows before they go across, so that neighbours share operands in L2."""
_FINISHED_IN_HALVES = 128 * 128
_LIGHT_EPILOGUE = 12
_TMA_ALIGNMENT = 16
_BYTE_PRODUCTS_TO_OVERFLOW = 2**31 // 128**2
"""Triton has tensor cores saturate, where integers must wrap, so longer sums are made outside."""


def _widening(body: Block) -> Operation | None:
    """The op that ends an operand, if it only widens a value that tensor cores can take."""
    (value,) = yielded(body)
    if not isinstance(op := value.owner, Operation) or len(op.operands) != 1:
        return None
    narrow = op.operands[0].type
    is_half = op.name == "arith.extf" and narrow in HALF_TYPES and value.type == f32
    is_byte = narrow == i8 and (op.name, value.type) in _WIDENINGS_OF_BYTES
    return op if is_half or is_byte else None


_WIDENINGS_OF_BYTES = {("arith.extsi", i32), ("arith.sitofp", f32), ("arith.uitofp", f32)}


def operand_type(op: ContractOp) -> Attribute | None:
    """A type of tensor cores that holds both operands exactly. Either half type holds any byte."""
    left, right = _widening(op.lhs_body.block), _widening(op.rhs_body.block)
    if left is None or right is None or max(all_fixed(op.loops.sizes)) >= LONGEST_AXIS:
        return None
    if op.accumulator == i32:
        return i8
    halves = {left.operands[0].type, right.operands[0].type} - {i8}
    return None if len(halves) > 1 else next(iter(halves), bf16)


class _Operand(NamedTuple):
    views: list[View]
    body: Block
    split: int
    """Where the axes of its first kind end, after those of the batch."""

    @property
    def narrow(self) -> SSAValue:
        widening = _widening(self.body)
        assert widening is not None
        return widening.operands[0]

    def is_stored_as(self, type: Attribute) -> bool:
        """Whether its tiles can go from memory to the tensor cores untouched."""
        return (
            len(self.views) == 1 and self.narrow is self.body.args[0] and self.narrow.type == type
        )


class _Matrix(NamedTuple):
    """A view as TMA sees it."""

    sizes: tuple[int, int]
    row_stride: int
    is_transposed: bool


def _as_tma_matrix(view: View, first: int, split: int) -> _Matrix | None:
    """The axes before `first` are those of the batch."""
    groups = merged_axes(view, first, split), merged_axes(view, split, len(view.shape))
    if any(len(axes) != 1 for axes in groups) or any(view.strides[:first]):
        return None
    (down,), (across,) = groups
    (height, stride), (width, unit) = sorted((down, across), key=lambda axis: -axis[1])
    is_aligned = math.gcd(alignment_of(view), stride * plan.itemsize(view.buffer)) == _TMA_ALIGNMENT
    if not is_aligned or unit != 1 or stride < width:
        return None
    return _Matrix((height, width), stride, down[1] == 1)


def _operands(op: ContractOp) -> tuple[_Operand, _Operand]:
    batch, rows, _, reduction = op.ranks.data
    lhs = _Operand(op.lhs, op.lhs_body.block, batch + rows)
    return lhs, _Operand(op.rhs, op.rhs_body.block, batch + reduction)


def problem_of(op: ContractOp, has_epilogue: bool = True) -> Problem:
    type, operands, (batch, m, n, k) = operand_type(op), _operands(op), all_fixed(op.loops.sizes)
    assert type is not None
    are_stored = all(operand.is_stored_as(type) for operand in operands)
    batch //= parts_of(op)
    matrices = (
        _as_tma_matrix(operand.views[0], op.ranks.data[0], operand.split) for operand in operands
    )
    # A tile of a whole matrix, read in the epilogue, takes as many registers as the sums.
    rank = op.ranks.data[0] + op.ranks.data[1]
    reads_matrix = any(any(v.strides[:rank]) and any(v.strides[rank:]) for v in op.inputs)
    is_heavy = reads_matrix or operations_of(op.epilogue.block) > _LIGHT_EPILOGUE
    is_light = are_stored and not (has_epilogue and (is_heavy or len(op.outputs) > 1))
    return Problem(batch, m, n, k, are_stored and batch == 1 and all(matrices), is_light)


def parts_of(op: Operation) -> int:
    parts = op.attributes.get(PARTS_ATTRIBUTE)
    return parts.value.data if isinstance(parts, IntegerAttr) else 1


class _Descriptor(NamedTuple):
    value: SSAValue
    is_transposed: bool


class _Corner(NamedTuple):
    """Where a tile lies."""

    batch: Positions
    part: SSAValue
    row: SSAValue
    column: SSAValue


class Product:
    def __init__(self, op: ContractOp, gpu: Gpu):
        self._op, self._loops, self._operands = op, op.loops, _operands(op)
        self._problem, self._parts = problem_of(op), parts_of(op)
        type, tile = operand_type(op), best_tile(self._problem, self._parts, gpu)
        assert type is not None
        _, m, n, k, *_ = self._problem
        # A step reads the same bytes whatever the type, and tensor cores take at least 32.
        scale = 2 if type == i8 else 1
        depth = clamp(next_power_of_two(k), 16 * scale, tile.k * scale)
        self._type, self._tile = type, tile._replace(k=depth)
        self._grid = ceil_div(m, tile.m), ceil_div(n, tile.n)
        self._tiles = math.prod(all_fixed(self._loops.batch)) * math.prod(self._grid)
        self._steps = ceil_div(k, depth * self._parts)
        self.blocks = min(self._tiles, gpu.multiprocessors) if tile.uses_tma else self._tiles
        self.warps, self.stages, self.uses_tma = tile.warps, tile.stages, tile.uses_tma

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        self._memory = memory
        if not self._tile.uses_tma:
            corner = self._corner(b, block)
            sums = self._sums(b, corner, ())
            is_large = self._tile.m * self._tile.n >= _FINISHED_IN_HALVES
            return (self._finish_halves if is_large else self._finish)(b, corner, sums, None)
        tile, batch_rank = self._tile, len(self._loops.batch)
        boxes = zip(self._operands, [(tile.m, tile.k), (tile.k, tile.n)], strict=True)
        sources = [
            self._describe(
                b,
                operand.views[0],
                _as_tma_matrix(operand.views[0], batch_rank, operand.split),
                box,
            )
            for operand, box in boxes
        ]
        target = self._describe(
            b, self._op.outputs[0], self._result_matrix(), (tile.m, tile.n // 2)
        )

        def one_tile(b: TileBuilder, number: SSAValue, carry: Carry) -> Carry:
            sums = self._sums(b, self._corner(b, number), [each for each in sources if each])
            # With a count of its own for the epilogue, the two loops can be pipelined as one.
            again = b("addi", carry[0], self.blocks)
            self._finish_halves(b, self._corner(b, again), sums, target)
            return [again]

        before = [b("subi", block, self.blocks)]
        b.repeat(block, self._tiles, self.blocks, one_tile, before, flatten=True)

    def _result_matrix(self) -> _Matrix | None:
        """The parts of a split product lie one below another."""
        (view,), (batch, rows, _, _) = self._op.outputs, self._op.ranks.data
        if self._parts > 1 and self._problem.m % self._tile.m:
            return None
        matrix = _as_tma_matrix(view, 0, batch + rows)
        if matrix is None or matrix.is_transposed:
            return None
        # Nothing promises that a store stops within 16 bytes, and the next may be another view's.
        return None if matrix.sizes[1] * plan.itemsize(view.buffer) % _TMA_ALIGNMENT else matrix

    def _describe(
        self, b: TileBuilder, view: View, matrix: _Matrix | None, box: tuple[int, int]
    ) -> _Descriptor | None:
        if matrix is None:
            return None
        sizes = [b.constant(size) for size in matrix.sizes]
        strides = [b.constant(stride, i64) for stride in (matrix.row_stride, 1)]
        tile = TensorType(plan.element_of(view.buffer), box[::-1] if matrix.is_transposed else box)
        operands = [self._memory.start(b, view), *sizes, *strides]
        value = b.value("tt.make_tensor_descriptor", operands, tt.DescriptorType(tile))
        return _Descriptor(value, matrix.is_transposed)

    def _corner(self, b: TileBuilder, number: SSAValue) -> _Corner:
        down, across = self._grid
        matrix, number = b("divsi", number, down * across), b("remsi", number, down * across)
        top = b("muli", b("divsi", number, _BAND * across), _BAND)
        height = b("minsi", b("subi", down, top), _BAND) if down % _BAND else _BAND
        number = b("remsi", number, _BAND * across)
        row = b("muli", b("addi", top, b("remsi", number, height)), self._tile.m)
        column = b("muli", b("divsi", number, height), self._tile.n)
        part = b("divsi", matrix, self._problem.batch)
        return _Corner(Positions(len(self._loops.batch), matrix), part, row, column)

    def _sums(self, b: TileBuilder, corner: _Corner, sources: Sequence[_Descriptor]) -> SSAValue:
        tile, loops, (lhs, rhs) = self._tile, self._loops, self._operands
        rows = positions(b, loops.rows, corner.row, tile.m, 0)
        columns = positions(b, loops.columns, corner.column, tile.n, 1)
        first_step = b("muli", corner.part, self._steps) if self._parts > 1 else 0

        def depth(b: TileBuilder, first: SSAValue, axis: int) -> Positions:
            index, k = b("addi", b.range(tile.k, axis, 2), first), self._problem.k
            overhangs = self._steps * self._parts * tile.k > k
            mask = b.compare("slt", index, k) if overhangs else None
            return Positions(len(loops.reduction), index, mask)

        def step(b: TileBuilder, number: SSAValue, sums: Carry) -> Carry:
            first = b("muli", b("addi", number, first_step), tile.k)
            if sources:
                x = _copy_in(b, sources[0], corner.row, first)
                y = _copy_in(b, sources[1], first, corner.column)
            else:
                left, right = depth(b, first, 1), depth(b, first, 0)
                x = self._read(b, lhs, [corner.batch, rows, left], left, (tile.m, tile.k))
                y = self._read(b, rhs, [corner.batch, right, columns], right, (tile.k, tile.n))
            return [b("addi", sums[0], b.dot(x, y, zeros)) if may_wrap else b.dot(x, y, sums[0])]

        zeros = b.constant(0, tile_type(self._op.accumulator, (tile.m, tile.n)))
        may_wrap = self._type == i8 and self._steps * tile.k >= _BYTE_PRODUCTS_TO_OVERFLOW
        return b.repeat(0, self._steps, 1, step, [zeros])[0]

    def _read(
        self,
        b: TileBuilder,
        operand: _Operand,
        at: Sequence[Positions],
        depth: Positions,
        shape: tuple[int, int],
    ) -> SSAValue:
        elements = [self._memory.load(b, view, at) for view in operand.views]
        (x,) = evaluate(b, operand.body, elements, results=[operand.narrow])
        if element_of(x) != self._type:
            (wide,) = evaluate(b, operand.body, elements)
            x = b.convert("truncf", wide, self._type)
        is_masked = isinstance(operand.narrow, BlockArgument) and shape_of(x) == shape
        return b.broadcast(x if is_masked else b.select(depth.mask, x, 0), shape)

    def _finish_halves(
        self, b: TileBuilder, corner: _Corner, sums: SSAValue, target: _Descriptor | None
    ) -> None:
        """Half a tile at a time needs fewer registers, and less shared memory."""
        for number, half in enumerate(b.halves(sums)):
            column = b("addi", corner.column, number * self._tile.n // 2)
            self._finish(b, corner._replace(column=column), half, target)

    def _finish(
        self, b: TileBuilder, corner: _Corner, sums: SSAValue, target: _Descriptor | None
    ) -> None:
        op, (height, width) = self._op, shape_of(sums)
        rows = positions(b, self._loops.rows, corner.row, height, 0)
        columns = positions(b, self._loops.columns, corner.column, width, 1)
        if self._problem.n % self._tile.n:  # the second half of a tile may be wholly outside
            columns = columns._replace(mask=b.compare("slt", columns.numbers, self._problem.n))
        at = [corner.batch, rows, columns]
        inputs = [self._memory.load(b, view, at) for view in op.inputs]
        values = evaluate(b, op.epilogue.block, [sums, *inputs])
        if target:
            row = b("addi", b("muli", corner.part, self._problem.m), corner.row)
            value = b.broadcast(values[0], (height, width))
            b.create("tt.descriptor_store", [target.value, value, row, corner.column])
            return
        if len(values) > 1 and any(may_be_one(a, c) for a in op.inputs for c in op.outputs):
            b.barrier()  # one output may overwrite what another thread needs for another
        for view, value in zip(op.outputs, values, strict=True):
            self._memory.store(b, view, at, value)


def _copy_in(b: TileBuilder, source: _Descriptor, row: SSAValue, column: SSAValue) -> SSAValue:
    type = source.value.type
    assert isinstance(type, tt.DescriptorType)
    corner = [column, row] if source.is_transposed else [row, column]
    (tile,) = b.create("tt.descriptor_load", [source.value, *corner], [type.tile]).results
    return b.transpose(tile) if source.is_transposed else tile
