"""Gives every tensor a buffer of its own, and turns every rearrangement into a view.

The result is simple and slow: an update, an iteration of a loop and a return all copy. It has the
property that fusion relies on: within a block, a buffer's writes all come before its reads, but for
the copies that end a loop's body. `kina-elide-copies` then removes the copies that it safely can.
"""

from collections.abc import Hashable, Sequence
from typing import cast

from xdsl.context import Context
from xdsl.dialects import arith, func, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    FunctionType,
    IntegerAttr,
    ModuleOp,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, BlockArgument, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException

from kina.dialects import plan
from kina.dialects.kina import Shape
from kina.dialects.plan import DynamicOffset, View
from kina.symbolic import product
from kina.transforms.editing import terminator
from kina.transforms.plan.bufferize import composites, generics
from kina.transforms.plan.bufferize.buffers import Buffers, fill_value, size_in, tensor_type
from kina.transforms.plan.rewriting import PARAMETERS_ATTRIBUTE, erase, steps_in
from kina.transforms.to_linalg.marks import (
    COMPOSITE,
    SIZE,
    SIZES,
    filled_in,
    marked_shapes,
    marked_size,
)


class _Bufferizer(Buffers):
    """Reads the ops of a function in order, and writes what they become into new blocks."""

    def __init__(self, entry: Block):
        super().__init__(entry)
        self._scalars: dict[Hashable, Operation] = {}

    def convert(self, source: Block, target: Block) -> Sequence[SSAValue]:
        """Converts all but the terminator, and gives that op's operands."""
        self.block = target
        *ops, end = source.ops
        for op in ops:
            self.source = op
            self._convert(op)
        return end.operands

    def _convert(self, op: Operation) -> None:
        match op:
            case _ if SIZE in op.attributes:
                size = self.emit(plan.SizeOp(marked_size(op.attributes[SIZE])))
                op.results[0].replace_all_uses_with(size.result)
            case linalg.GenericOp():
                self.views[op.results[0]] = generics.convert(op, self)
            case func.CallOp():
                self.views.update(zip(op.results, composites.convert(op, self), strict=True))
            case linalg.CopyOp():
                source = self.view(op.inputs[0])
                dense = source if source.is_dense else self.duplicate(source)
                self.views[op.results[0]] = self.copy(dense, self.like(op.results[0]))
            case tensor.ReshapeOp():
                source, shape = self.view(op.source), self.shape_of(op.result)
                self.views[op.result] = self.reshaped(source, shape)
            case tensor.ExtractSliceOp():
                self.views[op.result] = _window(op, self.view(op.source), op.result)
            case tensor.InsertSliceOp():
                whole = self.views[op.result] = self._updatable(op)
                self.copy(self.view(op.source), _window(op, whole, op.source))
            case tensor.ExtractOp():
                self._extract(op)
            case scf.ForOp():
                self._for(op)
            case scf.WhileOp():
                self._while(op)
            case scf.IfOp():
                self._branch(op)
            case linalg.FillOp() if fill_value(op.results[0]) is not None:
                pass
            case tensor.EmptyOp() | tensor.FromElementsOp():
                pass
            case arith.ConstantOp(value=DenseIntOrFPElementsAttr()):
                pass
            case _ if op.dialect_name() == "arith":
                op.detach()
                self._scalar(op)
            case _:
                raise DiagnosticException(f"cannot bufferize {op.name}")

    def _extract(self, op: tensor.ExtractOp) -> None:
        source = self.view(op.tensor)
        at = (DynamicOffset(i, s, n) for i, (n, s) in zip(op.indices, source.axes, strict=True))
        element = source._replace(shape=(), strides=(), dynamic=(*source.dynamic, *at))
        load = plan.LoadOp.on(element, results=[op.result.type])
        load.location = op.location
        op.result.replace_all_uses_with(load.element)
        self._scalar(load)

    def _scalar(self, op: Operation) -> None:
        """Adds it once to a block, so that views at equal indices are seen to be equal."""
        key = (self.block, op.name, *op.operands, *op.result_types, *op.properties.items())
        if isinstance(op, arith.ConstantOp) or self._scalars.setdefault(key, op) is op:
            self.block.add_op(op)
            return
        for result, earlier in zip(op.results, self._scalars[key].results, strict=True):
            result.replace_all_uses_with(earlier)
        op.erase()

    def _updatable(self, op: tensor.InsertSliceOp) -> View:
        """A buffer that holds the destination, and that nothing else reads."""
        owner = op.dest.owner
        if isinstance(owner, tensor.EmptyOp):
            return self.like(op.result)
        is_next_part = isinstance(owner, tensor.InsertSliceOp) and owner.parent is op.parent
        if op.dest.has_one_use() and (is_next_part or _fills_a_stack(op)):
            return self.view(op.dest)
        return self.duplicate(self.view(op.dest))

    def _state(self, initial: Sequence[SSAValue], *names: Sequence[SSAValue]) -> list[View]:
        """The buffers of a loop's carry, by each of the names that it has."""
        state = [
            self.like(x) if isinstance(x.owner, tensor.EmptyOp) else self.duplicate(self.view(x))
            for x in initial
        ]
        for values in names:
            self.views.update(zip(values, state, strict=True))
        return state

    def _iteration(self, loop: Operation, old: Block, body: Block, state: Sequence[View]) -> None:
        following = [self.view(value) for value in self.convert(old, body)]
        self.source = loop
        # All of the next state is read before any of it is written.
        buffers = {view.buffer for view in state}
        changes = [
            (self.duplicate(new) if new.buffer in buffers else new, current)
            for new, current in zip(following, state, strict=True)
            if new != current
        ]
        for new, current in changes:
            self.copy(new, current)
        body.add_op(scf.YieldOp())

    def _for(self, op: scf.ForOp) -> None:
        outer, (counter, *arguments) = self.block, op.body.block.args
        state = self._state(op.iter_args, arguments, op.results)
        body = Block(arg_types=[counter.type])
        counter.replace_all_uses_with(body.args[0])
        self._iteration(op, op.body.block, body, state)
        self.block = outer
        self.emit(scf.ForOp(op.lb, op.ub, op.step, [], body))

    def _while(self, op: scf.WhileOp) -> None:
        outer, test, step = self.block, op.before_region.block, op.after_region.block
        if tuple(terminator(test).operands[1:]) != test.args:
            raise DiagnosticException("cannot bufferize an scf.while whose test changes its carry")
        state = self._state(op.arguments, test.args, step.args, op.results)
        before, after = Block(), Block()
        before.add_op(scf.ConditionOp(self.convert(test, before)[0]))
        self._iteration(op, step, after, state)
        self.block = outer
        self.emit(scf.WhileOp([], [], Region(before), Region(after)))

    def _branch(self, op: scf.IfOp) -> None:
        outer, branches = self.block, [Block(), Block()]
        results = [self.like(result) for result in op.results]
        for region, branch in zip(op.regions, branches, strict=True):
            for value, result in zip(self.convert(region.block, branch), results, strict=True):
                self.copy(self.view(value), result)
            branch.add_op(scf.YieldOp())
        self.views.update(zip(op.results, results, strict=True))
        self.block, self.source = outer, op
        self.emit(scf.IfOp(op.cond, [], Region(branches[0]), Region(branches[1])))


def _fills_a_stack(op: tensor.InsertSliceOp) -> bool:
    """Whether `op` updates a carry that its loop only passes on, and never reads."""
    stack, block = op.dest, cast(Block, op.parent)
    if not isinstance(stack, BlockArgument) or stack.block is not block:
        return False
    if not isinstance(block.parent_op(), scf.ForOp) or not op.result.has_one_use():
        return False
    return terminator(block).operands[stack.index - 1] is op.result


def _window(op: tensor.ExtractSliceOp | tensor.InsertSliceOp, whole: View, part: SSAValue) -> View:
    """The view of `part`, which a slice op names in `whole`. It may lack leading axes of size 1."""
    if op.strides or set(op.static_strides.get_values()) - {1}:
        raise DiagnosticException(f"cannot bufferize {op.name} with a stride")
    offset, dynamic, indices = whole.offset, list(whole.dynamic), iter(op.offsets)
    sizes = filled_in(op.static_sizes.get_values(), map(size_in, op.sizes))
    for start, size, (old, stride) in zip(
        op.static_offsets.get_values(), sizes, whole.axes, strict=True
    ):
        if start != DYNAMIC_INDEX:
            offset += start * stride
        elif isinstance((index := next(indices)).owner, plan.SizeOp):
            offset += size_in(index) * stride
        elif stride:
            dynamic.append(DynamicOffset(index, stride, old - size + 1))
    dropped = len(sizes) - tensor_type(part.type).get_num_dims()
    axes = list(zip(sizes, whole.strides, strict=True))[dropped:]
    return whole.with_axes(axes)._replace(offset=offset, dynamic=tuple(dynamic))


def _buffer_type(type: Attribute, shape: Shape) -> Attribute:
    whole = tensor_type(type)
    return plan.buffer_type(whole.element_type, product(shape), whole.encoding)


def _bufferize(function: func.FuncOp) -> None:
    """Results become buffers that the caller passes after the parameters."""
    old = function.body.block
    types = (*old.arg_types, *function.function_type.outputs)
    if not all(isinstance(type, TensorType) for type in types):
        raise DiagnosticException("cannot bufferize a function of more than tensors")
    shapes = marked_shapes(function, types)
    entry = Block(arg_types=map(_buffer_type, types, shapes))
    leaves = list(map(View.dense, entry.args, shapes))
    bufferizer = _Bufferizer(entry)
    for argument, leaf in zip(old.args, leaves, strict=False):
        bufferizer.views[argument] = leaf
        leaf.buffer.name_hint = argument.name_hint
    results = bufferizer.convert(old, entry)
    for result, leaf in zip(results, leaves[len(old.args) :], strict=True):
        bufferizer.copy(bufferizer.view(result), leaf)
    entry.add_op(func.ReturnOp())
    function.attributes.pop(SIZES, None)
    function.attributes[PARAMETERS_ATTRIBUTE] = IntegerAttr(len(old.args), i64)
    function.function_type = FunctionType.from_lists(entry.arg_types, [])
    function.body.detach_block(old).drop_all_references()
    function.body.add_block(entry)
    for op in steps_in(function):
        if isinstance(op, arith.ConstantOp | plan.SizeOp) and not op.result.uses:
            erase(op)


class BufferizePass(ModulePass):
    """Turn linalg on tensors into the plan dialect, with rearrangements as strides."""

    name = "kina-bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = [each for each in op.ops if isinstance(each, func.FuncOp)]
        definitions = [function for function in functions if COMPOSITE in function.attributes]
        for function in functions:
            if COMPOSITE not in function.attributes:
                _bufferize(function)
        for function in definitions:
            erase(function)
