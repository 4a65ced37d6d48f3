"""The CPU's attention kernels, against the same programs in F64 on the reference evaluator."""

import os
import re
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from hard.runner import call_exports, skip_unless_runnable
from kit import run, signature
from ml_dtypes import bfloat16
from ops.oracles import interpreted
from sampling import long_param

import kina
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.signature import Status

PRELUDE = """import nn in
let along = fn(s, axis) { iota(I32, shape(s), axis) } in
let each = fn(x, s) { x.broadcast(shape(s)) } in
let written = fn(q, k, v, f) { nn.softmax(f(q.matmul(k.transpose()) * 0.25)).matmul(v) } in
let up_to = fn(q, k, at) {
  let all = [shape(q)[1], shape(k)[1]] in
  iota(I32, all, 1) <= iota(I32, all, 0) + at.broadcast(all)
} in
"""


class Case(NamedTuple):
    body: str
    q: tuple
    k: tuple
    others: dict = {}  # noqa: RUF012
    """A shape stands for floating values."""
    e: int = 0
    dtype: type = np.float32
    differentiated: bool = True

    def arguments(self, dtype=None):
        """In `dtype` they have the very values that they have in the case's own."""
        rng, v = np.random.default_rng(0), (*self.k[:-1], self.e or self.k[-1])
        given = {"q": self.q, "k": self.k, "v": v, **self.others}
        given["seed"] = (*self.q[:-1], v[-1])
        return {
            name: np.array(rng.standard_normal(x), self.dtype).astype(dtype or self.dtype)
            if isinstance(x, tuple)
            else x.copy()
            for name, x in given.items()
        }

    def source(self, name, dtype=None):
        arguments = self.arguments(dtype)
        names, body = ", ".join([*arguments][:-1]), self.body
        if self.differentiated:
            body = f"handle (fn({names}) {{ {body} }})({names}) with reverseMode(seed)"
        return f"let {name} = fn({signature(arguments)}) {{ {body} }} in\n"


def decoding(q, k, at, dtype):
    body = "nn.attention(q, k, v, mask = up_to(q, k, at))"
    return Case(body, q, k, {"at": np.array(at, np.int32)}, dtype=dtype, differentiated=False)


CAUSAL = "nn.attention(q, k, v, causal = true)"
SPARSE = np.random.default_rng(1).random((21, 70)) < 0.03
BAND = abs(np.arange(600) - 100 - 5 * np.arange(70)[:, None]) < 30
CASES = {
    "odd sizes": Case(CAUSAL, (2, 3, 37, 7), (2, 3, 53, 7), e=24),
    "rows before any key": Case(CAUSAL, (2, 50, 40), (1, 20, 40), e=80),
    "several blocks and rounds": Case(CAUSAL, (2, 530, 64), (1, 530, 64)),
    "many groups": Case(CAUSAL, (6, 6, 33, 16), (6, 6, 33, 16)),
    "heads in one strip": Case(CAUSAL, (12, 3, 16), (2, 600, 16)),
    "one key": Case("nn.attention(q, k, v)", (2, 5, 3), (2, 1, 3)),
    "bf16": Case(CAUSAL, (4, 19, 24), (2, 40, 24), e=5, dtype=bfloat16),
    "f16": Case(CAUSAL, (4, 19, 24), (2, 40, 24), e=5, dtype=np.float16),
    "a mask and a bias": Case(
        "nn.attention(q, k, v, mask, bias)",
        (4, 21, 8),
        (2, 70, 8),
        {"mask": SPARSE, "bias": (21, 70)},
    ),
    "a stored band": Case("nn.attention(q, k, v, mask)", (2, 70, 8), (2, 600, 8), {"mask": BAND}),
    "summed gradients": Case(
        "nn.attention(q, k, v, true, bias, true, scale)",
        (2, 520, 64),
        (1, 520, 64),
        {"bias": (520,), "scale": (2, 1, 1)},
    ),
    "the scale for one query": Case(
        "nn.attention(q, k, v, scale = scale)", (2, 1, 8), (2, 40, 8), {"scale": (2, 1, 1)}
    ),
    "soft cap in a window": Case(
        """written(q, k, v, fn(s) {
          let back = along(s, 0) - along(s, 1) in
          where(back >= 0 && back < each(width, s), 3 * tanh(s / 3), -inf)
        })""",
        (300, 16),
        (300, 16),
        {"width": np.array(40, np.int32)},
    ),
    "a length for each sequence": Case(
        "written(q, k, v, fn(s) { where(along(s, 2) < each(lengths, s), s, -inf) })",
        (3, 5, 16),
        (3, 300, 16),
        {"lengths": np.int32([1, 300, 2**31 - 1]).reshape(3, 1, 1)},
    ),
    "a row that is only very low": Case(
        "written(q, k, v, fn(s) { where(along(s, 1) < along(s, 0), s, -1e30) })", (9, 8), (9, 8)
    ),
    "a row of NaN": Case(
        "written(q, k, v, fn(s) { where(along(s, 1) < along(s, 0), s, -inf) })",
        (3, 16),
        (600, 16),
        differentiated=False,
    ),
    "strided operands": Case(
        """let turned = fn(x) { (x.transpose() + x.transpose()).transpose() } in
        nn.attention(turned(q), turned(k), turned(v), bias = bias.transpose()) / 8""",
        (2, 20, 20),
        (2, 35, 20),
        {"bias": (35, 20)},
    ),
    "first token": decoding((3, 1, 64), (3, 700, 64), 0, np.float32),
    "bf16 cache": decoding((6, 1, 64), (2, 1100, 64), 777, bfloat16),
    "f16 cache": decoding((7, 1, 80), (1, 600, 80), 599, np.float16),
    "a few tokens": decoding((4, 2, 32), (4, 600, 32), 255, bfloat16),
    "before the start": decoding((2, 1, 16), (2, 600, 16), -1, np.float32),
    "a position that wraps": decoding((1, 2, 16), (1, 40, 16), 2**31 - 1, np.float32),
}


def source_of(names):
    return PRELUDE + "".join(CASES[name].source(f"p{n}") for n, name in enumerate(names))


SOURCE = source_of(CASES)


@cache
def expected(name):
    case = CASES[name]
    evaluate = interpreted(PRELUDE + case.source("f", np.float64))
    return evaluate("f", *case.arguments(np.float64).values())


def check(name, results):
    tolerance = {bfloat16: 2e-2, np.float16: 2e-3}.get(CASES[name].dtype, 2e-5)
    for got, want in zip(results, expected(name), strict=True):
        largest = np.abs(np.nan_to_num(want)).max()
        atol = tolerance * max(largest, 1)
        np.testing.assert_allclose(got.astype(np.float64), want, 0, atol, err_msg=name)


def report_of(source):
    with compiling(Request(source, {})) as compilation:
        return compilation.report()


@pytest.fixture(scope="module")
def library():
    return kina.compile_source(SOURCE)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(library, name):
    results = library[f"p{[*CASES].index(name)}"](*CASES[name].arguments().values())
    check(name, results if isinstance(results, tuple) else [results])


def test_every_case_runs_as_attention():
    report = report_of(SOURCE)
    assert "matmul" not in report
    assert len(re.findall(r"attention \d", report)) == len(CASES)


def test_plain_products_stay_where_they_are_faster():
    few_keys = Case(CAUSAL, (64, 8, 16), (64, 16, 16))
    unmasked = Case("nn.attention(q, k, v)", (4, 64, 16), (4, 64, 16))
    assert "attention " not in report_of(PRELUDE + few_keys.source("f") + unmasked.source("g"))


def test_memory_grows_with_the_context_and_not_its_square():
    """The scores alone would take 1 GB. `c/attention_blocking.c` bounds the kernels' scratch."""
    report = report_of("""import nn in let f = fn(x: tensor<F32, [4, 8192, 64]>) {
        handle nn.causal_attention(x, x, x) with reverseMode } in""")
    assert re.search(r"an arena of [\d.]+ kB, 0 B of temporaries", report), report


def test_blocks_past_the_position_are_not_read(library):
    arguments = CASES["bf16 cache"].arguments()
    arguments["k"][:, 778:] = arguments["v"][:, 778:] = np.nan
    check("bf16 cache", [library[f"p{[*CASES].index('bf16 cache')}"](*arguments.values())])


def test_the_ends_that_a_stored_mask_hides_are_not_read(library):
    arguments = CASES["a stored band"].arguments()
    arguments["v"][:, :64] = arguments["v"][:, 480:] = np.nan
    check("a stored band", library[f"p{[*CASES].index('a stored band')}"](*arguments.values()))


@pytest.mark.parametrize("value", [2.0**126, 1.2345 * 2.0**-126])
@pytest.mark.parametrize("name", ["first token", "bf16 cache", "many groups"])
def test_the_mean_of_huge_or_tiny_values_is_exact(library, name, value):
    arguments = CASES[name].arguments()
    arguments["q"][:], arguments["v"][:] = 0, value
    arguments.get("at", np.zeros(()))[...] = 600
    results = library[f"p{[*CASES].index(name)}"](*arguments.values())
    result = results[0] if CASES[name].differentiated else results
    np.testing.assert_allclose(result.astype(np.float64), float(arguments["v"].max()), 1e-5)


def test_a_row_of_nan_adds_nothing_to_the_gradients_of_queries_and_keys():
    body = "written(q, k, v, fn(s) { where(along(s, 1) < along(s, 0), s, -inf) })"
    case = Case(body, (8, 16), (8, 16))
    got = kina.compile_source(PRELUDE + case.source("f")).f(*case.arguments().values())
    reference = interpreted(PRELUDE + case.source("f", np.float64))
    want = reference("f", *case.arguments(np.float64).values())
    np.testing.assert_allclose(got[1:3], want[1:3], 0, 1e-5, equal_nan=False)


def test_scores_that_are_not_finite_give_nan_in_their_row_alone():
    q, k = np.ones((1, 4, 16), np.float32), np.ones((1, 300, 16), np.float32)
    bias = np.zeros((4, 300), np.float32)
    bias[0, 299], bias[1, 0], bias[2, :299] = np.nan, np.inf, -np.inf
    got = run("nn.attention(q, k, k, bias = bias)", "import nn in", q=q, k=k, bias=bias)
    np.testing.assert_allclose(got[0, :, 0], [np.nan, np.nan, 1, 1], 1e-6)


def answers(cpu, binary, names, folder, threads):
    """The bytes of every result, once they have been checked."""
    calls = [
        [
            *CASES[name].arguments().values(),
            *(np.zeros(x.shape, CASES[name].dtype) for x in expected(name)),
        ]
        for name in names
    ]
    finished = call_exports(cpu, binary, calls, folder, {"KINA_NUM_THREADS": str(threads)})
    for name, (status, leaves) in zip(names, finished, strict=True):
        assert status == Status.OK
        check(name, results := leaves[len(CASES[name].arguments()) :])
        yield from (result.tobytes() for result in results)


def built_for(cpu, names):
    skip_unless_runnable(cpu)
    with compiling(Request(source_of(names), {}, cpu=cpu)) as compilation:
        return compilation.build("shared", "export").binary


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize("cpu", [long_param("x86-64-v2"), "x86-64-v3", "aarch64"])
def test_each_width_of_vector(cpu, tmp_path):
    names = ["odd sizes", "bf16", "f16", "a mask and a bias", "f16 cache", "a few tokens"]
    assert list(answers(cpu, built_for(cpu, names), names, tmp_path, 3))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="runs x86-64 code")
def test_the_bits_do_not_depend_on_the_threads(tmp_path):
    cpu, names = "x86-64-v4", ["summed gradients", "soft cap in a window", "bf16 cache"]
    binary = built_for(cpu, names)
    one, several = (list(answers(cpu, binary, names, tmp_path, count)) for count in (1, 7))
    assert one == several
