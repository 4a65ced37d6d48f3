"""kina-bind: splits an export in two, so that the work on its bound parameters is done once.

The *preparer* takes those parameters, and gives the tensors of a *handle*. The export takes the
handle in their place.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from kina.dialects import kina as k
from kina.dialects.kina.module import (
    BOUND_ATTRIBUTE,
    Signature,
    Tree,
    attach_run_time_sizes,
    bound_parameters,
    leaf_count,
    run_time_sizes,
)
from kina.signature import HANDLE, preparer_of
from kina.symbolic import RunTimeSizes, Size, fixed, is_fixed, variable
from kina.transforms.binding.analysis import StaticValues, inputs_of, item_of
from kina.transforms.editing import copy_op, insert_operands, reachable
from kina.transforms.simplify.dead_code import has_effect, remove_dead_code

_Copies = dict[SSAValue, SSAValue]

_PLACEHOLDER = k.Tensor(k.DType.U8, (1,), k.Placement.HOST)
"""What a handle holds if the export needs nothing of the bound parameters."""


class BindPass(ModulePass):
    """Move the work that depends only on an export's bound parameters to an export of its own."""

    name = "kina-bind"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in list(op.ops):
            if isinstance(function, FuncOp) and BOUND_ATTRIBUTE in function.attributes:
                op.body.block.insert_op_before(_split(function), function)


def _split(function: FuncOp) -> FuncOp:
    """Rewrites `function` to take a handle, and gives the function that makes one."""
    signature, names = cast(Signature, Signature.of(function)), bound_parameters(function) or []
    del function.attributes[BOUND_ATTRIBUTE]
    owners = [name for name, tree in signature.parameters.items() for _ in range(leaf_count(tree))]
    bound = [x for x, owner in zip(function.args, owners, strict=True) if owner in names]
    # The requirements that make work on run-time sizes safe are checked only as a call starts.
    sized = [x for x in bound if not is_fixed(k.Tensor.of(x).shape)]
    static = StaticValues(function, [x for x in bound if x not in sized])
    groups = defaultdict[tuple[k.ScanOp, ...], list[SSAValue]](list, {(): [*sized]})
    for value in static.kept():
        groups[_outermost_first(static.known[value].loops)].append(value)

    types, sizes = _with_own_sizes([k.Tensor.of(x) for x in bound])
    block = Block(arg_types=[tensor.ir for tensor in types])
    handle = _prepare(static, groups, dict(zip(bound, block.args, strict=True)), block)
    block.add_op(ReturnOp(*handle))
    type = FunctionType.from_lists(block.arg_types, [x.type for x in handle])
    preparer = FuncOp(preparer_of(function.sym_name.data), type, Region(block), "public")
    for op in preparer, *block.ops:
        op.location = op.location if op.results else function.location
    attach_run_time_sizes(preparer, sizes)
    remove_dead_code(preparer)
    _take_handle(function, static, groups, bound)

    leaves: Tree = [None for _ in handle]
    trees = signature.parameters.items()
    Signature({name: tree for name, tree in trees if name in names}, leaves).attach(preparer)
    rest = {name: tree for name, tree in trees if name not in names}
    Signature({HANDLE: leaves, **rest}, signature.result).attach(function)
    return preparer


def _outermost_first(loops: frozenset[k.ScanOp]) -> tuple[k.ScanOp, ...]:
    return tuple(sorted(loops, key=lambda loop: sum(each.is_ancestor(loop) for each in loops)))


def _with_own_sizes(types: Sequence[k.Tensor]) -> tuple[list[k.Tensor], RunTimeSizes]:
    """With a variable for each run-time size, since theirs may be read from other parameters."""
    names: dict[Size, str] = {}
    sources: dict[str, tuple[int, int]] = {}
    for leaf, tensor in enumerate(types):
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int) and size not in names:
                names[size] = str(size) if str(size).isidentifier() else f"_size{len(names)}"
                sources[names[size]] = leaf, axis
    renamed = [
        tensor.with_shape([variable(names[s]) if s in names else s for s in tensor.shape])
        for tensor in types
    ]
    derived = tuple(name for size, name in names.items() if name != str(size))
    return renamed, RunTimeSizes(sources, may_be_empty=derived)


def _prepare(
    static: StaticValues,
    groups: dict[tuple[k.ScanOp, ...], list[SSAValue]],
    copies: _Copies,
    block: Block,
) -> list[SSAValue]:
    """Fills the preparer's block, and gives the tensors of the handle."""
    for op in static.ops:  # all that is the same on every iteration, and every check
        if not static.known[op.results[0]].loops:
            block.add_op(copy_op(op, copies))
    handle = [
        stack
        for loops, values in groups.items()
        for stack in _stacked(static, values, loops, copies, block)
    ]
    if not handle:
        block.add_op(placeholder := k.FullOp(_PLACEHOLDER, 0))
        handle.append(placeholder.result)
    return handle


def _made_from(value: SSAValue) -> Sequence[SSAValue]:
    item = item_of(value)
    return inputs_of(value.owner) if isinstance(value.owner, Operation) else [item] if item else []


def _stacked(
    static: StaticValues,
    values: Sequence[SSAValue],
    loops: Sequence[k.ScanOp],
    copies: _Copies,
    block: Block,
) -> Sequence[SSAValue]:
    """Adds to `block` a nest of `loops` that only works out `values`, and gives their stacks."""
    if not loops:
        return [copies[value] for value in values]
    loop, needed = loops[0], set(reachable(values, _made_from))
    rows = [row for row in loop.body.block.args if row in needed]
    body = Block(arg_types=[row.type for row in rows])
    inner = copies | dict(zip(rows, body.args, strict=True))
    for op in static.ops:
        is_due = op.results[0] not in inner and all(x in inner for x in inputs_of(op))
        if is_due and not needed.isdisjoint(op.results):
            body.add_op(copy_op(op, inner))
    body.add_op(k.YieldOp(*_stacked(static, values, loops[1:], inner, body)))
    items = [copies[loop.operands[row.index]] for row in rows]
    block.add_op(scan := k.ScanOp([], items, body, fixed(loop.length.data)))
    scan.location = loop.location
    return scan.results


def _take_handle(
    function: FuncOp,
    static: StaticValues,
    groups: dict[tuple[k.ScanOp, ...], list[SSAValue]],
    bound: Sequence[SSAValue],
) -> None:
    block, sizes = function.body.block, run_time_sizes(function)
    arguments = list[SSAValue](block.args)
    successors: _Copies = {}
    kept = [(loops, value) for loops, values in groups.items() for value in values]
    for position, (loops, value) in enumerate(kept):
        tensor = k.Tensor.of(value)
        for loop in reversed(loops):
            tensor = tensor.stacked(loop.length.data)
        row = successors[value] = block.insert_arg(tensor.ir, position)
        for loop in loops:
            insert_operands(loop, len(loop.operands), [row])
            tensor = tensor.with_shape(tensor.shape[1:])
            row = loop.body.block.insert_arg(tensor.ir, len(loop.body.block.args))
        value.replace_all_uses_with(row)
    if not kept:
        block.insert_arg(_PLACEHOLDER.ir, 0)

    checks = [op for op in static.ops if has_effect(op)]
    remove_dead_code(function)
    for op in reversed(checks):  # the preparer has run them
        if not any(result.uses for result in op.results):
            block.erase_op(op)
            remove_dead_code(function)
    for argument in bound:
        block.erase_arg(cast(BlockArgument, argument))
    function.update_function_type()
    positions: dict[SSAValue, int] = {x: position for position, x in enumerate(block.args)}
    moved = [positions.get(successors.get(x, x), -1) for x in arguments]
    sources = {name: (moved[leaf], axis) for name, (leaf, axis) in sizes.sources.items()}
    attach_run_time_sizes(function, sizes._replace(sources=sources))
