"""What the plan takes a mask to hide and to show, against the mask itself, block by block."""

import itertools
import operator

import numpy as np
import pytest
from ops.oracles import interpreted
from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import Block

from kina.compiler.pipeline import DIFFERENTIATE
from kina.dialects import plan
from kina.dialects.builder import Builder
from kina.frontend import Source, emit_module
from kina.transforms.attention import RecogniseAttentionPass
from kina.transforms.plan.bufferize import BufferizePass
from kina.transforms.plan.masks import Mask
from kina.transforms.to_linalg import ConvertKinaToLinalgPass

PROGRAM = """import nn in
let all = [13, 22] in
let _scores = fn(s, at) {
  let (row, column, start) = (iota(I32, all, 0), iota(I32, all, 1), at.broadcast(all)) in
  let positions = (iota(I32, [13], 0) + at.broadcast([13])).reshape([13, 1]).broadcast(all) in
  let hide = fn(seen) { where(seen, s, -inf) } in
  SCORES
} in
let f = fn(q: tensor<F32, [13, 4]>, k: tensor<F32, [22, 4]>, at: tensor<I32, []>) {
  nn.softmax(_scores(q.matmul(k.transpose()), at)).matmul(k)
} in
let seen = fn(at: tensor<I32, []>) { _scores(zeros(F32, all), at) > -inf } in
"""
EXACT = [
    "hide(column <= row)",
    "hide(column <= positions)",
    "where(column > positions, -inf, s) / 8 + s",
    "s + where(!(row - column >= start) && column <= row, zeros_like(s), -inf)",
    "hide(3 * column < 2 * row + start)",
    "hide(start - 2 * column <= row)",
    "hide(row < start)",
    "hide(start != 0)",
    "hide(column == row)",
    "hide(iota(F32, all, 1) <= iota(F32, all, 0) + 2)",
    "hide(iota(U32, all, 1) <= iota(U32, all, 0))",
    "hide(column.cast(I64) <= positions.cast(I64))",
]
PARTLY_TOLD = [
    "hide(column <= row || column < start)",
    "hide(column < 2 || row - column < 3 && column <= row)",
    "hide(column != row)",
    "hide(column <= row || column % 5 == 0)",
    "hide(iota(U32, all, 1) - iota(U32, all, 0) < 3)",
    "hide(column * 2000000000 < row)",
    "hide(column * row < start)",
    "where(column <= row, s, -1e30)",
    "maximum(hide(column <= row), -5)",
    "hide(column <= row) * -1",
]
ARITHMETIC = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "andi": operator.and_},
    **{"divui": operator.floordiv, "maxsi": max, "minsi": min, "extsi": int},
    "select": lambda condition, a, b: a if condition else b,
}
COMPARISONS = {"sge": operator.ge, "sle": operator.le, "ule": lambda a, b: a % 2**64 <= b}


def with_run_time_sizes(source):
    """The same `f`, for any number of queries and keys."""
    source = source[: source.index("let seen")].replace("let all = [13, 22] in", "")
    source = source.replace(
        "let _scores = fn(s, at) {",
        "let _scores = fn<t, n>(s: tensor<F32, [t, n]>, at) { let all = [t, n] in",
    )
    return (
        source.replace("let f = fn(", "let f = fn<?t, ?n>(")
        .replace("[13", "[t")
        .replace("[22", "[n")
    )


def mask_of(source):
    module = emit_module(Source("test.kina", source, None)).module
    for each in *DIFFERENTIATE, RecogniseAttentionPass, ConvertKinaToLinalgPass, BufferizePass:
        each().apply(Context(), module)
    (op,) = (op for op in module.walk() if isinstance(op, plan.AttentionOp))
    return Mask(op)


def runnable(mask, method):
    """The code that `method` emits, as a function of `first`, `last`, `at` and the axis's size."""
    block = Block(arg_types=[i64, i64, i32, i64])
    first, last, at, count = block.args
    results = method(Builder.at_end(block), first, last, dict.fromkeys(mask.scalars, at), count)

    def run(*arguments):
        values = dict(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [values[x] for x in op.operands]
            if isinstance(op, arith.ConstantOp):
                values[op.result] = op.value.value.data
            elif isinstance(op, arith.CmpiOp):
                name = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
                values[op.result] = COMPARISONS[name](*operands)
            else:
                values[op.results[0]] = ARITHMETIC[op.name.removeprefix("arith.")](*operands)
        return [values[x] for x in results]

    return run


@pytest.mark.parametrize(
    "scores, marked",
    [*itertools.product(EXACT + PARTLY_TOLD, [False]), *itertools.product(EXACT[:5], [True])],
)
def test_ranges_agree_with_the_mask(scores, marked):
    source = PROGRAM.replace("SCORES", scores)
    mask, evaluate = mask_of(with_run_time_sizes(source) if marked else source), interpreted(source)
    directions = runnable(mask, mask.keys), runnable(mask, mask.queries)
    for at in -30, -3, 0, 1, 7, 40, 2**31 - 5, -(2**31):
        (seen,) = evaluate("seen", np.int32(at))
        for ranges, matrix in zip(directions, (seen, seen.T), strict=True):
            for first, length in itertools.product(range(0, len(matrix), 3), (1, 4, 9)):
                block = matrix[first : first + length]
                start, seen_start, seen_stop, stop = ranges(
                    first, first + len(block) - 1, at, matrix.shape[1]
                )
                assert 0 <= start <= seen_start <= seen_stop <= stop <= matrix.shape[1]
                assert not block[:, :start].any() and not block[:, stop:].any()
                assert not mask.seen or block[:, seen_start:seen_stop].all()
                if scores in EXACT and abs(at) < 100 and block.any():
                    assert stop - start == block.any(0).sum()
                    assert seen_stop - seen_start == block.all(0).sum()


def test_nothing_is_skipped_where_run_time_positions_could_round():
    scores = "hide(iota(F32, all, 1) <= iota(F32, all, 0))"
    mask = mask_of(with_run_time_sizes(PROGRAM.replace("SCORES", scores)))
    keys = runnable(mask, mask.keys)
    assert keys(8, 15, 0, 100) == [0, 0, 9, 16]
    assert keys(8, 15, 0, 2**25) == [0, 0, 0, 2**25]
    assert keys(2**24, 2**24 + 7, 0, 100) == [0, 0, 0, 100]
