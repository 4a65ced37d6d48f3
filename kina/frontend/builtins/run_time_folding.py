"""Elementwise ops on numbers and truth values that depend on run-time sizes."""

from collections.abc import Sequence

from kina import limits, symbolic
from kina.dialects import kina as k
from kina.dialects.kina.types import BOOL
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure
from kina.frontend.elaborate import formulas
from kina.frontend.elaborate import values as v
from kina.frontend.elaborate.formulas import Op
from kina.frontend.elaborate.values import Formula, Operand
from kina.symbolic import Polynomial


def fold_at_run_time(site: Site, op: Op, operands: Sequence[Operand]) -> Operand:
    """A size or a truth value if there is one for every call, and otherwise a formula."""
    facts = site.ctx.facts
    if op.DTYPES == BOOL or issubclass(op, k.ComparisonOp):
        return _condition(site, op, operands)
    if op in (k.DivOp, k.RemOp):
        _require_divisor(site, operands[1])
    sizes = [x for x in operands if isinstance(x, int | Polynomial)]
    if len(sizes) == len(operands):
        size = formulas.on_sizes(facts, op, sizes)
    else:
        size = formulas.rounded(facts, op, operands[0])
    if size is not None:
        _require_short(str(size))
        return size
    if op in (k.ShiftLeftOp, k.ShiftRightOp):
        message = "this shift depends on a size that is known only at run time"
        raise Failure.at(site.span, Code.RUN_TIME_SIZE, message, "write it with `pow(2, n)`")
    return _formula(site.name, op, operands)


def equal_truths(site: Site, a: Operand, b: Operand) -> Operand:
    negated = [_condition(site._replace(name="!"), k.NotOp, [x]) for x in (a, b)]
    cases = [both(site, *pair) for pair in ((a, b), negated)]
    return _condition(site._replace(name="||"), k.OrOp, cases)


def both(site: Site, a: Operand, b: Operand) -> Operand:
    return _condition(site._replace(name="&&"), k.AndOp, [a, b])


def _condition(site: Site, op: Op, operands: Sequence[Operand]) -> Operand:
    if op in (k.AndOp, k.OrOp):
        for one, other in operands, operands[::-1]:
            if isinstance(one, bool):
                return other if one == (op is k.AndOp) else one
    facts, formula = site.ctx.facts, _formula(site.name, op, operands)
    margin = formulas.margin_of(facts, formula)
    if margin is None or not (facts.holds(margin) or facts.holds(-margin - 1)):
        return formula
    return facts.holds(margin)


def _require_divisor(site: Site, divisor: Operand) -> None:
    """A fixed build refuses to divide by the integer 0."""
    ctx = site.ctx
    if formulas.is_integer(divisor, if_exact=True):
        fraction = formulas.as_fraction(ctx.facts, divisor)
        if fraction is not None:
            margin = symbolic.maximum(fraction.numerator, -fraction.numerator) - 1
            for skipped in ctx.skipped_if:
                margin = margin if skipped is None else symbolic.maximum(margin, skipped)
            message, help = f"this divides by `{divisor}`, which is 0", "divide by a double"
            site.require(lambda: Failure.at(site.span, Code.ARITHMETIC, message, help), margin)


def _formula(name: str, op: Op, operands: Sequence[Operand]) -> Formula:
    texts = [str(x).lower() if isinstance(x, bool) else str(x) for x in operands]
    if name.isidentifier():
        text = f"{name}({', '.join(texts)})"
    else:
        texts = [f"({text})" if _has_operator(text) else text for text in texts]
        text = f" {name} ".join(texts) if len(texts) == 2 else name + texts[0]
    _require_short(text)
    return Formula(op, tuple(operands), text)


def _has_operator(text: str) -> bool:
    """Whether it has a space outside all parentheses."""
    depth = 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == " " and depth == 0:
            return True
    return False


def _require_short(text: str) -> None:
    if len(text) > limits.FORMULA_CHARACTERS:
        most = limits.FORMULA_CHARACTERS
        raise v.TooLarge(f"written out, this arithmetic on sizes has over {most:,} characters")
