"""Each way of reading a computed operand, on each processor, with and without its extensions."""

import os
import re
from functools import cache
from unittest import mock

import numpy as np
import pytest
from backend.contractions import CASES, SOURCE
from hard.runner import WAYS, call_exports, skip_unless_runnable
from kit import normal
from sampling import all_or_sample

from kina.compiler.request import Request
from kina.compiler.stages import compiling

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="runs x86-64 code")


@cache
@mock.patch.dict(os.environ, KINA_CHECKED="1")
def built(cpu):
    with compiling(Request(SOURCE, {}, cpu=cpu)) as compilation:
        return compilation.build("shared", "export").binary


@pytest.mark.parametrize(
    ("cpu", "environment"),
    [
        *((cpu, {}) for cpu in all_or_sample(WAYS, ["x86-64-v3", "x86-64-v4", "aarch64"])),
        ("x86-64-v4", {"KINA_CPU_EXTENSIONS": "0"}),
        ("aarch64", {"QEMU_CPU": "cortex-a53"}),
    ],
    ids=str,
)
def test_every_product_is_exact(cpu, environment, tmp_path):
    skip_unless_runnable(cpu)
    expected = [case.expected() for case in CASES]
    calls = [
        [*c.arguments.values(), np.zeros_like(y)] for c, y in zip(CASES, expected, strict=True)
    ]
    answers = call_exports(cpu, built(cpu), calls, tmp_path, environment)
    for case, want, (status, leaves) in zip(CASES, expected, answers, strict=True):
        assert status == 0 and np.array_equal(leaves[-1], want), case.source("f")


def test_the_bits_do_not_depend_on_the_threads(tmp_path):
    def inexact(x):
        return x if x.dtype.kind in "iu" else normal(*x.shape, dtype=x.dtype)

    skip_unless_runnable(cpu := "x86-64-v4")
    calls = [[*map(inexact, c.arguments.values()), np.zeros_like(c.expected())] for c in CASES]
    alone, shared = (
        call_exports(cpu, built(cpu), calls, tmp_path, {"KINA_NUM_THREADS": count})
        for count in "17"
    )
    for case, (_, one), (_, other) in zip(CASES, alone, shared, strict=True):
        assert one[-1].tobytes() == other[-1].tobytes(), case.source("f")


def test_each_product_takes_the_narrowest_kernels_and_copies_no_operand():
    with compiling(Request(SOURCE, {}, cpu="x86-64-v4")) as compilation:
        bodies = re.split(r"func\.func (?:\w+ )?@kina_body_", compilation.emit("linalg"))[1:]
    for case, body in zip(CASES, bodies, strict=True):
        body = body.partition("func.func")[0]
        steps = re.findall(r"@kina_gemm_(\w+)|@kina_launch", body)
        assert steps == [case.kind or ""], case.source("f")
