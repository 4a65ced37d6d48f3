"""The expansion of one handler."""

from collections.abc import Sequence

from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import Rewriter

from kina.dialects import kina as k
from kina.transforms.ad.activity import active_values
from kina.transforms.ad.rules import RULES
from kina.transforms.ad.sweeps import ForwardSweep, ReverseSweep
from kina.transforms.destructure import EraseDestructure
from kina.transforms.editing import apply_patterns, copy_body, inline_region, terminator
from kina.transforms.errors import TransformError
from kina.transforms.inline import CallGraph, InlineCall
from kina.transforms.simplify.control import loop_patterns
from kina.transforms.terms import Terms

Values = Sequence[SSAValue]


def expand_handler(op: k.HandleOp, graph: CallGraph) -> None:
    """Put a copy of the callee, and its derivative, in place of `op`."""
    # Each varying argument gets a value of its own, since one value may be passed twice, or be
    # captured as well.
    arguments = list(op.arguments)
    varying = [arguments[position] for position in op.wrt.data]
    body = Block(arg_types=[value.type for value in varying])
    for position, argument in zip(op.wrt.data, body.args, strict=True):
        arguments[position] = argument
    body.add_ops(copy_body(graph.callee(op), arguments))
    # With invariants hoisted, no loop saves a value that is the same on every iteration.
    loops = loop_patterns(differentiated=True)
    apply_patterns(Region(body), [InlineCall(graph), EraseDestructure(), *loops])

    end = terminator(body)
    outputs = [value for value in end.operands if k.Tensor.of(value).dtype.is_float]
    differentiate = _gradients if isinstance(op, k.HandleReverseOp) else _tangents
    try:
        end.operands = [*end.operands, *differentiate(op, body, outputs, Terms(end, op.location))]
    except TransformError as error:
        error.handler = op.location
        raise
    Rewriter.replace_op(op, [], inline_region(body, op, varying))


def _gradients(op: k.HandleOp, body: Block, outputs: Values, emit: Terms) -> list[SSAValue]:
    seeds = _seeds(op, outputs, emit)
    wanted = _used(body.args, op.results[len(op.results) - len(body.args) :])
    sweep = ReverseSweep(RULES, emit, active_values(wanted, [output for output, _ in seeds]))
    cotangents = sweep.new_cotangents()
    for output, seed in seeds:
        cotangents.add(output, emit.term(seed))
    sweep.block(body, cotangents)
    return [cotangents.take_or_zeros(argument).value for argument in body.args]


def _tangents(op: k.HandleOp, body: Block, outputs: Values, emit: Terms) -> list[SSAValue]:
    with emit.at(next(iter(body.ops))):
        seeds = _seeds(op, body.args, emit)
    wanted = _used(outputs, op.results[len(op.results) - len(outputs) :])
    sweep = ForwardSweep(RULES, emit, active_values([argument for argument, _ in seeds], wanted))
    sweep.tangents.update(seeds)
    sweep.block(body)
    return [sweep.tangent_or_zeros(output) for output in outputs]


def _seeds(op: k.HandleOp, values: Values, emit: Terms) -> list[tuple[SSAValue, SSAValue]]:
    """Each of `values` with its seed, unless that is dropped."""
    pairs: list[tuple[SSAValue, SSAValue]] = []
    for position, (value, seed) in enumerate(zip(values, op.seeds, strict=True)):
        if k.number_of(seed) != 0:
            pairs.append((value, seed))
        elif not op.drops_seed(position):
            # The rules skip a known zero. They do not look through this op, which is folded later.
            pairs.append((value, emit(k.StopGradientOp(seed)).value))
    return pairs


def _used(values: Values, derivatives: Values) -> list[SSAValue]:
    return [v for v, result in zip(values, derivatives, strict=True) if result.first_use]
