"""Makes a value where it is read, if it is larger than what it is cheaply made from.

That covers widening casts, unpacked bits and their scales, masks from iotas, and the copy that a
reshape of windows needs. None of them reaches memory, whether a nest or a contraction reads it.
"""

from typing import NamedTuple, cast

from xdsl.dialects.builtin import IntegerType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from kina.dialects import plan
from kina.dialects.kina import Placement
from kina.dialects.plan import ContractOp, NestOp, View
from kina.dialects.plan.scalars import arithmetic, evaluate, identity_body
from kina.dialects.plan.views import placed_in_each
from kina.symbolic import typical
from kina.transforms.plan.estimates import bytes_of, operations_of
from kina.transforms.plan.rewriting import erase, insert_before

_MOST_OPERATIONS = 15
"""For each element, from all that is stored to the value. One `exp` is more than this."""
_SLOW = ("arith.divf", "arith.remf", "arith.divsi", "arith.divui", "arith.remsi", "arith.remui")


class _Recipe(NamedTuple):
    """How a temporary is made, element by element. Its views have one shape."""

    writer: plan.AccessOp
    inputs: list[View]
    body: Block
    fraction: float
    """The bytes that it is made from, over its own."""
    operations: int


def _bytes(view: View) -> int:
    return typical(bytes_of(view))


def _is_a_size(view: View) -> bool:
    """Whether it holds a run-time size, which costs what a constant does."""
    is_uniform = plan.is_positions(view.buffer) and not any(view.strides)
    return is_uniform and not isinstance(view.offset, int)


def _only_writer(buffer: SSAValue) -> NestOp | plan.CopyOp | None:
    """The elementwise op that fills all of a temporary in order, if nothing else writes it."""
    if not isinstance(buffer.owner, plan.AllocOp):
        return None
    uses = ((cast(plan.AccessOp, use.operation), use.index) for use in buffer.uses)
    writers = [op for op, position in uses if position >= op.read_count]
    if len(writers) != 1 or not isinstance(writer := writers[0], NestOp | plan.CopyOp):
        return None
    if isinstance(writer, plan.CopyOp) and writer.is_transfer:
        return None
    if isinstance(writer, NestOp) and (writer.reduces or writer.tables):
        return None
    write, *others = writer.writes
    is_whole = write == View.dense(buffer, write.shape) and write.size == plan.size_of(buffer)
    return writer if is_whole and not others and writer.parent is buffer.owner.parent else None


class Rematerialize(RewritePattern):
    """Ops are met in order, so the recipes of what one reads are known by then."""

    def __init__(self) -> None:
        self._recipes: dict[SSAValue, _Recipe] = {}
        self._on_bits: dict[SSAValue, _Recipe] = {}
        """Integers that are no larger than their source, such as the low nibbles of bytes. Each is
        a recipe only once a larger value is found to be made from it."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, ContractOp):
            for operand, region in ("lhs", op.lhs_body), ("rhs", op.rhs_body):
                self._absorb_all(op, operand, region.block)
            op.merge_loops()
        elif isinstance(op, NestOp):
            self._absorb_all(op, "inputs", op.body.block)
            while self._on_bits and self._admit_bits(op):
                self._absorb_all(op, "inputs", op.body.block)
        if isinstance(op, NestOp | plan.CopyOp):
            self._learn(op.operands[op.read_count])

    def _learn(self, buffer: SSAValue) -> None:
        if (writer := _only_writer(buffer)) is None or not plan.size_of(buffer):
            return
        is_nest = isinstance(writer, NestOp)
        body = writer.body.block if is_nest else identity_body(plan.element_of(buffer))
        inputs, read, operations = writer.reads, 0.0, operations_of(body)
        for view in set(inputs):
            recipe = self._recipes.get(view.buffer)
            read += _bytes(view) * (recipe.fraction if recipe else 1)
            operations += recipe.operations if recipe else 0
        fraction = read / _bytes(writer.writes[0])
        is_slow = any(op.name in _SLOW for op in arithmetic(body))
        if not inputs or operations > _MOST_OPERATIONS or is_slow:
            return
        recipe = _Recipe(writer, inputs, body, fraction, operations)
        if fraction < 1:
            self._recipes[buffer] = recipe
        elif fraction == 1 and isinstance(plan.element_of(buffer), IntegerType):
            self._on_bits[buffer] = recipe

    def _admit_bits(self, nest: NestOp) -> bool:
        """Whether `nest` is larger than the source of some `_on_bits`, which are now recipes."""
        if nest.reduces or not (
            bits := {view.buffer for view in nest.inputs} & self._on_bits.keys()
        ):
            return False
        sources, operations = set[View](), operations_of(nest.body.block)
        pending = list(nest.inputs)
        while pending and operations <= _MOST_OPERATIONS:
            recipe = self._on_bits.get((view := pending.pop()).buffer)
            if recipe and (placed := placed_in_each(view, recipe.inputs)) is not None:
                pending, operations = pending + placed, operations + recipe.operations
            else:
                sources.add(view)
        if operations > _MOST_OPERATIONS or sum(map(_bytes, sources)) >= _bytes(nest.writes[0]):
            return False
        self._recipes.update({buffer: self._on_bits.pop(buffer) for buffer in bits})
        return True

    def _absorb_all(self, op: NestOp | ContractOp, name: str, body: Block) -> None:
        if not any(operand in self._recipes for operand in op.operands):
            return
        position = 0
        while position < len(views := getattr(op, name)):
            recipe = self._recipes.get(views[position].buffer)
            if recipe and (sources := _sources(op, name, position, recipe)) is not None:
                _substitute(op, name, body, position, sources, recipe.body)
                self._erase_if_unread(recipe)
            else:
                position += 1

    def _erase_if_unread(self, recipe: _Recipe) -> None:
        buffer = recipe.writer.writes[0].buffer
        if buffer.has_one_use():
            del self._recipes[buffer]
            erase(recipe.writer)
            erase(cast(Operation, buffer.owner))
            for source in {view.buffer for view in recipe.inputs}:
                if source in self._recipes:
                    self._erase_if_unread(self._recipes[source])


def _sources(
    op: NestOp | ContractOp, name: str, position: int, recipe: _Recipe
) -> list[View] | None:
    """The views from which `op` could make the elements of one of its own."""
    read: View = getattr(op, name)[position]
    counts = any(plan.is_positions(view.buffer) for view in recipe.inputs)
    if counts and read.dynamic and op.placement is Placement.DEVICE:
        return None  # a launch adds such an offset to an address, and positions have none
    if isinstance(op, NestOp):
        # A broadcast would repeat the arithmetic, and split loops would not line up with others.
        inputs = {view for view in recipe.inputs if not _is_a_size(view)}
        is_repeated = typical(read.footprint) < typical(read.size) and len(inputs) > 1
        return None if is_repeated else placed_in_each(read, recipe.inputs)
    splits = read.splits_for(plan.coalesced(recipe.inputs)[0].shape) or []
    for axis, inner in splits:
        read = read.split(axis, inner)
    if (sources := placed_in_each(read, recipe.inputs)) is not None:
        for axis, inner in splits:
            op.split_loop(op.loop_of(name, axis), inner)
    return sources


def _substitute(
    op: plan.AccessOp, name: str, body: Block, position: int, sources: list[View], recipe: Block
) -> None:
    """Replaces one view of an operand by `sources`, on which `body` now runs `recipe` first."""
    views: list[View] = getattr(op, name)
    old, first = body.args[position], cast(Operation, body.first_op)
    arguments: list[SSAValue] = []
    for view in sources:
        if view not in views:
            body.insert_arg(plan.element_of(view.buffer), len(views))
            views.append(view)
        arguments.append(body.args[views.index(view)])
    old.replace_all_uses_with(evaluate(recipe, arguments, lambda o: insert_before(first, o))[0])
    body.erase_arg(old)
    del views[position]
    setattr(op, name, views)
