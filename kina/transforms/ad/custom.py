"""The derivatives of functions that have a rule of their own. Their bodies are never entered."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from kina.dialects import kina as k
from kina.transforms.ad.activity import active_values
from kina.transforms.ad.cotangents import Cotangents
from kina.transforms.ad.linearity import nonlinear_op
from kina.transforms.ad.masks import restrict
from kina.transforms.ad.sweeps import ForwardSweep, ReverseSweep, Sweep
from kina.transforms.editing import (
    copy_op,
    erase_prints,
    inline_region,
    operands_within,
    terminator,
)
from kina.transforms.errors import TransformError


def forward_jvp(op: k.CustomJvpOp, sweep: ForwardSweep) -> None:
    _require_constant_captures(op, sweep)
    rule = _copy_rule(op, [sweep.tangent_or_zeros(x) for x in op.seeded])
    sweep.tangents.update(zip(op.derived, inline_region(rule, sweep.emit.anchor), strict=True))


def reverse_jvp(op: k.CustomJvpOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    """The rule is linear in the tangents, so its reverse derivative in them is its transpose."""
    _require_constant_captures(op, sweep)
    seeds = [outer.take_seed(y) for y in op.derived]
    emit, varying = sweep.emit, [x for x in op.seeded if x in sweep.active]
    rule = _copy_rule(op, [None if x in sweep.active else emit.zeros(x) for x in op.seeded])
    erase_prints(rule)  # it is transposed and never run, so it has no tangents to show
    if culprit := nonlinear_op(rule, rule.args):
        raise _not_linear(op, culprit)

    end = terminator(rule)
    transposing = ReverseSweep(sweep.rules, emit, active_values(rule.args, end.operands))
    inner = transposing.new_cotangents()
    with emit.at(end):
        inner.add_seeds(end.operands, seeds)
        transposing.block(rule, inner)
        masks = [inner.mask(tangent) for tangent in rule.args]
        end.operands = [inner.take_unrounded(tangent).value for tangent in rule.args]

    gradients = inline_region(rule, emit.anchor, [emit.zeros(x) for x in varying])
    for x, gradient, mask in zip(varying, gradients, masks, strict=True):
        outer.add(x, emit.term(gradient), mask)


def forward_vjp(op: k.CustomVjpOp, sweep: ForwardSweep) -> None:
    message = "a function with a `custom_vjp` rule has no forward derivative"
    raise TransformError(op, "K506", message, "a `custom_jvp` rule serves both modes")


def reverse_vjp(op: k.CustomVjpOp, sweep: ReverseSweep, outer: Cotangents) -> None:
    _require_constant_captures(op, sweep)
    mask = outer.mask(op.seeded[0]) if _scales_each_element(op) else None
    rule = _copy_rule(op, [outer.take_or_zeros(y).value for y in op.seeded])
    for x, gradient in zip(op.derived, inline_region(rule, sweep.emit.anchor), strict=True):
        part = sweep.emit.term(gradient)
        # The seed does not reach a gradient of another shape.
        own = mask if mask and mask.type == part.type.with_dtype(mask.type.dtype) else None
        outer.add(x, restrict(part, own) if own else part, own)


def _scales_each_element(op: k.CustomVjpOp) -> bool:
    """Whether the rule is that of an elementwise function, so that a mask holds across it."""
    rule = op.rule.block
    seeds = rule.args[len(op.results) :]
    reached = set[SSAValue](seeds)
    for inner in list(rule.ops)[:-1]:
        if not reached.isdisjoint(operands_within(inner)):
            if not isinstance(inner, k.ElementwiseOp):
                return False
            reached.add(inner.result)
    return len(seeds) == 1 and not nonlinear_op(rule, seeds)


def _copy_rule(op: k.CustomOp, seeds: Sequence[SSAValue | None]) -> Block:
    """The rule, applied to the results of `op`. A seed that is None becomes an argument."""
    block, rule = Block(), op.rule.block
    copies: dict[SSAValue, SSAValue] = {}
    for parameter, value in zip(rule.args, [*op.results, *seeds], strict=True):
        copies[parameter] = value or block.insert_arg(parameter.type, len(block.args))
    block.add_ops(copy_op(inner, copies) for inner in rule.ops)
    return block


def _require_constant_captures(op: k.CustomOp, sweep: Sweep) -> None:
    first = len(op.arguments)
    captures = zip(op.captured, op.operands[first:], op.body.block.args[first:], strict=True)
    for name, value, parameter in captures:
        if value in sweep.active and parameter.first_use:
            message = (
                f"a function with a custom rule captures `{name.data}`, "
                "which is being differentiated"
            )
            help = (
                f"pass `{name.data}` as an argument, so that the rule gives its derivative, "
                f"or capture `stop_gradient({name.data})` under a name of its own"
            )
            raise TransformError(op, "K507", message, help)


def _not_linear(op: k.CustomJvpOp, culprit: Operation) -> TransformError:
    message = "the rule of this `custom_jvp` is not linear in `dx`, so reverse mode cannot use it"
    help = "only scale, add, select and move the elements of `dx`; or write a `custom_vjp` rule"
    error = TransformError(op, "K508", message, help)
    error.places.append((culprit.location, "this is not linear in `dx`"))
    return error
