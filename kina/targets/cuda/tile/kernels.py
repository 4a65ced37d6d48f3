"""Which steps the tile generator takes, and the kernel for a launch of them."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FunctionType,
    IntegerAttr,
    StringAttr,
    i32,
    i64,
)
from xdsl.ir import Block, Operation, Region, SSAValue

from kina.dialects import plan
from kina.dialects.plan import View
from kina.targets.cuda.description import Gpu
from kina.targets.cuda.operands import Operands, alignment_of
from kina.targets.cuda.tile import dialect as tt
from kina.targets.cuda.tile.attention import Attention, KeyGradient, QueryGradient
from kina.targets.cuda.tile.builder import TileBuilder, remove_unused
from kina.targets.cuda.tile.memory import Memory
from kina.targets.cuda.tile.products import Product, operand_type
from kina.targets.cuda.tile.rows import Rows
from kina.targets.cuda.tile.scans import Cumsum
from kina.targets.cuda.tile.sorting import AddRuns, MergeRuns


class Emitter(Protocol):
    """Cuts one step into blocks, and writes their code."""

    blocks: int
    warps: int
    stages: int
    """How many iterations' loads Triton keeps under way in a loop with a product."""

    def emit(self, b: TileBuilder, memory: Memory, block: SSAValue) -> None:
        """Writes the work of the block with that number."""
        ...


def emitter_of(step: Operation, gpu: Gpu) -> Emitter | None:
    """None leaves the step to the SIMT generator."""
    match step:
        case _ if not gpu.has_tiles:
            return None
        case plan.KernelOp():
            return Rows.of(step.nests, step.outer.data, gpu)
        case plan.ContractOp() if operand_type(step):
            return Product(step, gpu)
        case plan.AttentionOp():
            return Attention(step, gpu)
        case plan.QueryGradientOp():
            return QueryGradient(step, gpu)
        case plan.KeyGradientOp():
            return KeyGradient(step, gpu)
        case plan.CumsumOp():
            return Cumsum(step)
        case plan.MergeRunsOp():
            return MergeRuns(step)
        case plan.AddRunsOp():
            return AddRuns(step)
        case _:
            return None


def _side_by_side(b: TileBuilder, memory: Memory, emitters: Sequence[Emitter]) -> None:
    """Each takes the blocks that follow those of the one before."""
    if len(emitters) == 1:
        return emitters[0].emit(b, memory, b.program_id())
    first = 0
    for each in emitters:
        block = b("subi", b.program_id(), first)
        b.only_if(
            b.compare("ult", block, each.blocks), partial(each.emit, memory=memory, block=block)
        )
        first += each.blocks


def define_kernel(
    name: str, emitters: Sequence[Emitter], operands: Operands, flag: View | None
) -> tt.FuncOp:
    """It does nothing if `flag` is given and is set."""
    types = [tt.PointerType(plan.element_of(start.buffer)) for start in operands.extents]
    body = Block(arg_types=types)
    b, memory = TileBuilder(body), Memory(dict(zip(operands.extents, body.args, strict=True)))
    work = partial(_side_by_side, memory=memory, emitters=emitters)
    if flag:
        b.only_if(b.compare("eq", memory.load(b, flag, ()), 0), work)
    else:
        work(b)
    body.add_op(tt.ReturnOp.create())
    remove_unused(body)

    def facts(start: View, extent: int) -> DictionaryAttr:
        aligned = IntegerAttr(alignment_of(start), i32)
        return DictionaryAttr({"tt.divisibility": aligned, "kina.extent": IntegerAttr(extent, i64)})

    sizes = {
        "kina.blocks": sum(each.blocks for each in emitters),
        "kina.warps": max(each.warps for each in emitters),
        "kina.stages": max(each.stages for each in emitters),
    }
    return tt.FuncOp.create(
        properties={
            "sym_name": StringAttr(name),
            "function_type": FunctionType.from_lists(types, []),
            "arg_attrs": ArrayAttr([facts(*each) for each in operands.extents.items()]),
        },
        attributes={key: IntegerAttr(size, i64) for key, size in sizes.items()},
        regions=[Region(body)],
    )
