"""Builds many random programs as one library, and makes every comparison on each."""

import os
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from xdsl.context import Context
from xdsl.dialects.func import FuncOp
from xdsl.parser import Parser

import kina
from fuzz import bounds
from fuzz.programs import Program, programs
from kina import interpreter
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.dialects.parsing import new_context
from kina.runtime.native import NativeLibrary
from kina.transforms.ad import ReverseADPass
from kina.transforms.destructure import DestructurePass
from kina.transforms.inline import InlinePass

# The reference is built with these in place of the built-ins.
_MEANINGS = """
let map = fn(f, xs) { let (_, ys) = scan(fn(c, x) { (c, f(x)) }, 0, xs) in ys } in
let checkpoint = fn(f) { f } in
"""
_THREADS = (1, 3)
_GUARD_BYTES, _POISON = 256, 0xA5


class Failure(NamedTuple):
    program: Program
    reason: str

    def __str__(self):
        return f"{self.reason}\n{self.program}"


def _for_each(test, number, count, phases, marks):
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    limits = settings(max_examples=count, phases=phases, report_multiple_bugs=False, **options)
    seed(number)(limits(given(programs(marks))(test)))()


def generate(number, count, marks=False):
    """The programs among `count` tries from the seed `number` that are worth a build.

    Hypothesis follows each new example with variants, which mostly repeat its lines.
    With `marks`, most of the programs have run-time sizes.
    """
    found, seen = [], set()

    def keep(program):
        lines = {line for line in program.function.splitlines() if "let " in line}
        lines = {(program.inputs[0], line) for line in lines}
        if len(lines) > 1 and len(lines - seen) > 0.75 * len(lines):
            found.append(program)
        seen.update(lines)

    _for_each(keep, number, count, [Phase.generate], marks)
    return found


def shrink(failure, number, count, seconds, marks, **target):
    """The simplest failure that Hypothesis reaches, in the time, from one that `generate` gave."""
    failures, deadline = {}, time.monotonic() + seconds

    def test(program):
        if program == failure.program:
            failures[program] = failure
        elif failures and program not in failures and time.monotonic() < deadline:
            failures.update((each.program, each) for each in check([program], Counter(), **target))
        assert program not in failures

    with suppress(AssertionError):
        _for_each(test, number, count, [Phase.generate, Phase.shrink], marks)
    return min([failure, *failures.values()], key=lambda each: len(each.program.function))


def check(batch, counts, **target):
    """The failures among the programs. `target` may give the `cpu` and the `placement`."""
    try:
        module, binary = build(batch, **target)
    except kina.KinaError as error:
        if len(batch) == 1:
            return [Failure(batch[0], str(error))]
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        failures = [failure for half in halves for failure in check(half, counts, **target)]
        return failures or [Failure(batch[0], f"fails only beside the others: {error}")]

    # A library settles its thread count at its first call, so each count has a copy of its own.
    copies = [kina.Library(NativeLibrary(binary, "fuzz", None), "fuzz") for _ in _THREADS]
    failures = []
    for number, program in enumerate(batch):
        name, sizes = f"p{number}", dict(program.marked)
        functions = [copy[name] for copy in copies]
        counts.update(["programs", *["programs with run-time sizes"] * bool(sizes)])
        try:
            _compare(program.at(sizes), name, module, functions, counts)
            for sizes in program.other_sizes():
                _compare_at_other_sizes(program.at(sizes), functions, counts)
        except (AssertionError, kina.KinaError) as error:
            failures.append(Failure(program, f"at {sizes}: {error}" if sizes else str(error)))
    return failures


def _compare_at_other_sizes(fixed, functions, counts):
    """The one build must refuse them if `fixed` does not compile, and else give its results."""
    if any(size < 0 for each in fixed.inputs for size in each.value.shape):
        return
    try:
        module = _reference([fixed])
    except kina.CompileError as refusal:
        with suppress(kina.ArgumentError):
            call(functions[0], _THREADS[0], fixed.arguments())
            raise AssertionError(f"a fixed build refuses these sizes: {refusal}") from None
        counts["other sizes refused"] += 1
    else:
        _compare(fixed, "p0", module, functions, counts)
        counts["other sizes compared"] += 1


def _source(batch):
    return "\n".join(f"let p{n} = {program.function} in" for n, program in enumerate(batch))


def _reference(batch, **target):
    with compiling(Request(_MEANINGS + _source(batch), {}, **target)) as compilation:
        module = compilation.check().module
        for kind in InlinePass, DestructurePass, ReverseADPass, InlinePass:
            kind().apply(Context(), module)
    return module


def build(batch, bound=(), **target):
    """The reference module, and a library built from the printed IR, with `export_p0` and so on."""
    with compiling(Request(_source(batch), {}, bound=bound, **target)) as compilation:
        module, context = compilation.check().module, new_context()
        text = str(module)
        parsed = Parser(context, text).parse_module()
        assert parsed.is_structurally_equivalent(module), "the IR changes when it is parsed again"
        module.body.detach_block(0)
        parsed.body.move_blocks(module.body)
        binary = compilation.build("shared", "export").binary
    return _reference([each.at(dict(each.marked)) for each in batch], **target), binary


def call(function, threads, arguments, out=None):
    """The results as a list, or None for an index out of range."""
    if out is not None:
        out = tuple(out) if isinstance(function.result, tuple) else out[0]
    try:
        with mock.patch.dict(os.environ, KINA_NUM_THREADS=str(threads)):
            results = function(*arguments, out=out)
    except kina.RunError as error:
        assert "out of range" in str(error), error
        return None
    return list(results) if isinstance(results, tuple) else [results]


def _compare(program, name, module, functions, counts):
    arguments = program.arguments()
    results, threaded = (call(*each, arguments) for each in zip(functions, _THREADS, strict=True))
    _same_bits(arguments, program.arguments(), "an argument was written")
    assert (results is None) == (threaded is None), "an index check depends on the threads"
    if results is not None:
        _same_bits(threaded, results, "one thread and several differ")
        _compare_out(program, functions[-1], results, counts)
    compare_with_reference(program, name, module, results, counts)


def function_named(module, name):
    return next(op for op in module.ops if isinstance(op, FuncOp) and op.sym_name.data == name)


def compare_with_reference(program, name, module, results, counts):
    """`results` is None if the library reported an index out of range."""
    function, arguments = function_named(module, name), program.arguments()
    try:
        allowed = bounds.evaluate(function, arguments, derivatives="handle" in program.function)
    except bounds.Undecided:
        counts["programs whose path depends on rounding"] += 1
        return
    except bounds.OutOfRange:
        assert results is None, "an index out of range went unnoticed"
        counts["programs with an index out of range"] += 1
        return
    assert results is not None, "an index in range was refused"
    _within(allowed, interpreter.evaluate(module, name, arguments), "interpreted")
    _within(allowed, results, "compiled")
    for each in allowed:
        exact, free = int(np.sum(each.low == each.high)), int(each.is_free.sum())
        kind = (
            "free" if 2 * free > each.low.size else "exact" if exact == each.low.size else "bounded"
        )
        counts[f"results {kind}"] += 1
    if program.pairs:
        _compare_modes(program.pairs, arguments, results, allowed, counts)


def _same_bits(got, want, complaint):
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        assert a.tobytes() == b.tobytes(), f"{complaint}, in leaf {number}:\n{a}\n{b}"


def _within(allowed, results, who):
    for number, (limits, result) in enumerate(zip(allowed, results, strict=True)):
        assert result.shape == limits.low.shape, f"{who} result {number} has the wrong shape"
        wrong = np.argwhere(~limits.allow(result))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{who} result {number} is wrong in {len(wrong)} of {result.size} places: "
                f"{result[at]} at {at} is outside [{limits.low[at]}, {limits.high[at]}]"
            )


def _compare_out(program, function, fresh, counts):
    """Into dirty memory between guards, and then over the arguments."""
    blocks = [np.full(each.nbytes + 2 * _GUARD_BYTES, _POISON, np.uint8) for each in fresh]
    out = [
        block[_GUARD_BYTES:-_GUARD_BYTES].view(each.dtype).reshape(each.shape)
        for block, each in zip(blocks, fresh, strict=True)
    ]
    _same_bits(call(function, _THREADS[-1], program.arguments(), out), fresh, "`out=` differs")
    for block in blocks:
        guards = np.concatenate([block[:_GUARD_BYTES], block[-_GUARD_BYTES:]])
        assert (guards == _POISON).all(), "memory beside a result was written"

    rng = np.random.default_rng(program.seed)
    for _ in range(3):
        arguments, out = program.arguments(), [np.empty_like(each) for each in fresh]
        spare = [arguments[n] for n in rng.permutation(len(arguments))]
        for position in rng.permutation(len(out)):
            type = out[position].dtype, out[position].size
            fitting = [n for n, each in enumerate(spare) if (each.dtype, each.size) == type]
            if fitting:
                out[position] = spare.pop(fitting[0]).reshape(out[position].shape)
        if len(spare) == len(arguments):
            return
        results = call(function, _THREADS[-1], arguments, out)
        assert results is not None, "writing over an argument spoilt an index"
        _same_bits(results, fresh, "writing over the arguments differs")
    counts["programs run in place"] += 1


def _compare_modes(pairs, arguments, results, allowed, counts):
    """The tangent dotted with a cotangent is the gradients dotted with their tangents."""
    if not all(np.isfinite(each).all() for each in allowed):
        return
    total = slack = 0.0
    for sign, argument, result in pairs:
        weights, values = (x.astype(np.float64) for x in (arguments[argument], results[result]))
        width = allowed[result].high - allowed[result].low
        total += sign * np.sum(weights * values)
        slack += np.sum(abs(weights) * (width + 1e-13 * abs(values)))
    assert abs(total) <= slack, f"the two modes differ by {total}, and rounding explains {slack}"
    counts["programs compared in both modes"] += 1
