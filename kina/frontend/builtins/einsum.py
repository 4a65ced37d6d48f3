"""`einsum`, as transposes and products of two operands at a time."""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kina.dialects import kina as k
from kina.dialects.kina.types import MULTIPLIABLE
from kina.frontend.builtins import compose
from kina.frontend.builtins.site import Site
from kina.frontend.diagnostics import Code, Failure, counted
from kina.frontend.elaborate.describe import blame, require_same, wrong_kind
from kina.frontend.elaborate.values import Arg, Value
from kina.frontend.typed import Var
from kina.symbolic import Size, product, typical

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_EXAMPLE = 'write it as in `einsum("bij,bjk->bik", a, b)`'
_MOST_FOR_BEST_ORDER = 5
"""For more operands than this, the order of the products is chosen greedily."""


class _Factor(NamedTuple):
    """A tensor, and a letter for each of its axes."""

    var: Var
    letters: str

    def size(self, letters: str) -> Size:
        return product(self.var.type.shape[self.letters.index(letter)] for letter in letters)


def _among(letters: str, wanted: str) -> str:
    return "".join(letter for letter in letters if letter in wanted)


def _except(letters: str, unwanted: str) -> str:
    return "".join(letter for letter in letters if letter not in unwanted)


def einsum(site: Site, spec: Arg, a: Arg, *others: Arg) -> Value:
    operands = [a, *others]
    first = site.tensor(a, MULTIPLIABLE)
    for operand in others:
        like = Var(
            first.type.with_shape(site.tensor(operand, MULTIPLIABLE).type.shape), first.origin
        )
        require_same(operand, Arg(like, a.span), "the operands of `einsum`")
    site.ctx.spend(site.span, len(operands) ** 3)
    given, result = _read_spec(site, spec, operands)
    factors = [_diagonal(site, factor) for factor in given]

    def needed() -> str:
        return result + "".join(factor.letters for factor in factors)

    for _ in given:
        factor = factors.pop(0)
        factors.append(_summed(site, factor, needed()))
    for step in _order(factors, result):
        group = [factors[position] for position in sorted(step)]
        factors = [factor for position, factor in enumerate(factors) if position not in step]
        joined = group.pop(0)
        while group:
            factor = group.pop(0)
            joined = _product(site, joined, factor, needed() + "".join(f.letters for f in group))
        factors.append(joined)
    return _arranged(site, factors[0], *result)


def _read_spec(site: Site, spec: Arg, operands: Sequence[Arg]) -> tuple[list[_Factor], str]:
    """The operands and the letters of the result, with unused letters in place of `...`."""

    def failure(message: str, help: str = _EXAMPLE) -> Failure:
        return Failure.at(spec.span, Code.EINSUM, message, help)

    if not isinstance(spec.value, str):
        raise wrong_kind(spec, "a string", _EXAMPLE)
    inputs, arrow, result = spec.value.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        raise failure("`einsum` needs the letters of its result, after `->`")
    for term in (*terms, result):
        if not _TERM.fullmatch(term):
            raise failure(f"`{term}` is not a letter for each axis, with at most one `...`")
    if len(terms) != len(operands):
        raise failure(f"this names {counted(len(terms), 'operand')}, not {len(operands)}")

    tensors = [site.tensor(operand, MULTIPLIABLE) for operand in operands]
    spare = [
        x.type.rank - len(term.replace(".", "")) for x, term in zip(tensors, terms, strict=True)
    ]
    for operand, x, term, count in zip(operands, tensors, terms, spare, strict=True):
        if count < 0 or (count > 0 and "." not in term):
            message = f"`{term}` does not fit a tensor of rank {x.type.rank}"
            raise blame(operand, Code.EINSUM, message, "write a letter for each axis")
    unnamed = _except(string.ascii_letters, spec.value)[: max(spare)]
    if len(unnamed) < max(spare):
        raise failure("`einsum` takes at most 52 different axes", "split it into two")
    if unnamed and "." not in result:
        raise failure("the result lacks the `...` of the operands")
    factors = [
        _Factor(x, term.replace("...", unnamed[len(unnamed) - count :]))
        for x, term, count in zip(tensors, terms, spare, strict=True)
    ]
    _require_equal_sizes(factors, operands, unnamed)
    for letter in result.replace(".", ""):
        if result.count(letter) > 1 or letter not in inputs:
            fault = "is repeated" if letter in inputs else "is in no operand"
            raise failure(f"the result's axis `{letter}` {fault}")
    return factors, result.replace("...", unnamed)


def _require_equal_sizes(factors: Sequence[_Factor], operands: Sequence[Arg], unnamed: str) -> None:
    seen: dict[str, tuple[Size, Arg]] = {}
    for factor, operand in zip(factors, operands, strict=True):
        for letter, size in zip(factor.letters, factor.var.type.shape, strict=True):
            expected, where = seen.setdefault(letter, (size, operand))
            if size != expected:
                axis = "an axis of `...`" if letter in unnamed else f"axis `{letter}`"
                message = f"{axis} has two sizes: {size} against {expected}"
                raise blame(operand, Code.EINSUM, message, "nothing is broadcast implicitly", where)


def _order(factors: Sequence[_Factor], result: str) -> list[tuple[int, ...]]:
    """Each step names the factors that it takes out of the list. Their product goes at its end."""
    if len(factors) <= 2:
        return [tuple(range(len(factors)))]
    spec = f"{','.join(factor.letters for factor in factors)}->{result}"
    shapes = [[max(typical(size), 1) for size in factor.var.type.shape] for factor in factors]
    search = "optimal" if len(factors) <= _MOST_FOR_BEST_ORDER else "greedy"
    stand_ins = [np.broadcast_to(False, shape) for shape in shapes]
    path, _ = np.einsum_path(spec, *stand_ins, optimize=(search, 2**62))
    return [step for step in path if isinstance(step, tuple)]


def _arranged(site: Site, factor: _Factor, *groups: str) -> Var:
    """The factor with one axis for each group of letters."""
    order = [factor.letters.index(letter) for group in groups for letter in group]
    moved = compose.transposed(site, factor.var, order)
    return compose.reshaped(site, moved, [factor.size(group) for group in groups])


def _diagonal(site: Site, factor: _Factor) -> _Factor:
    """The factor with no letter twice."""
    x, letters = factor
    letter = next((letter for letter in letters if letters.count(letter) > 1), None)
    if letter is None:
        return factor
    pair = letters.index(letter), letters.rindex(letter)
    others = [axis for axis in range(len(letters)) if axis not in pair]
    moved = compose.transposed(site, x, [*others, *pair])
    # A look-up reads any view in place, where a reshape would copy a transpose or a block.
    columns = moved.type.with_size(len(others) + 1, 1).with_dtype(k.DType.I64)
    index = site.emit(k.IotaOp, tensor=columns, axis=len(others))
    found = site.emit(k.TakeAlongAxisOp, moved, index, axis=len(others) + 1)
    diagonal = compose.with_axis_as(site, found, len(others) + 1, [])
    return _diagonal(site, _Factor(diagonal, "".join(letters[axis] for axis in others) + letter))


def _summed(site: Site, factor: _Factor, needed: str) -> _Factor:
    axes = [axis for axis, letter in enumerate(factor.letters) if letter not in needed]
    return _Factor(compose.reduced(site, k.SumOp, factor.var, axes), _among(factor.letters, needed))


def _product(site: Site, a: _Factor, b: _Factor, needed: str) -> _Factor:
    """`needed` has the letters that outlive this product, with those of the result first."""
    rows, columns = _except(a.letters, b.letters), _except(b.letters, a.letters)
    if rows and columns and needed.index(columns[-1]) < needed.index(rows[-1]):
        a, b, rows, columns = b, a, columns, rows
    # The larger operand keeps its order, so that it is the one that needs no copy.
    larger = max(a, b, key=lambda factor: typical(factor.var.type.size))
    shared = _except(larger.letters, rows + columns)
    batch, inner = _among(shared, needed), _except(shared, needed)
    if not inner or not (rows or columns):
        return _multiplied(site, a, b, needed)
    left, right = (
        _arranged(site, a, *batch, rows, inner),
        _arranged(site, b, *batch, inner, columns),
    )
    shape = [*map(a.size, batch + rows), *map(b.size, columns)]
    result = compose.reshaped(site, site.emit(k.MatmulOp, left, right), shape)
    return _Factor(result, batch + rows + columns)


def _multiplied(site: Site, a: _Factor, b: _Factor, needed: str) -> _Factor:
    """A product that is not one of matrices: elementwise, outer, or a dot product for each row."""
    letters = a.letters + _except(b.letters, a.letters)
    shape = [(a if letter in a.letters else b).size(letter) for letter in letters]

    def spread(factor: _Factor) -> Var:
        x = _arranged(site, factor, *(_among(letter, factor.letters) for letter in letters))
        return compose.broadcast_to(site, compose.widened(site, x), shape)

    terms = _Factor(compose.applied(site, k.MulOp, spread(a), spread(b)), letters)
    total, kept = _summed(site, terms, needed)
    return _Factor(compose.converted(site, total, a.var.type.dtype), kept)


BUILTINS = {"einsum": einsum}
