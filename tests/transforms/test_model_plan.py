"""What the back end promises of a whole model: its size, its memory, and its reports."""

import re

import numpy as np
import pytest
from kit import ROOT, command, normal, same

import kina

GPT = ROOT / "benchmarks" / "steps" / "gpt.kina"
PRODUCT = "let f = fn(x: tensor<F32, [64, 64]>) {\n  tanh(matmul(x, x))\n} in"


def test_the_lowered_size_does_not_depend_on_the_layers():
    def lines(layers):
        flags = ["--emit", "linalg", "--export", "train_step", f"-Dlayers={layers}"]
        return command("kinac", GPT, *flags).stdout.count("\n")

    assert lines(4) == lines(48)


def test_parameters_state_and_cache_update_in_place():
    report = command("kinac", GPT, "--report", "--export", "train_step,decode").stdout
    assert re.search(r"^ +4 .*gpt\.kina:\d+  matmul 768x128x512, then", report, re.M)
    # The loss is written before `lr`, which has its type, is read for the last time.
    assert re.findall(r"also passed as a result: (.*)", report) == ["lr (4 B)"]


def test_profile_counts_the_calls_since_the_last_report():
    library, x = kina.compile_source(PRODUCT, profile=True), normal(64, 64, dtype="f")
    for _ in range(3):
        same(library.f(x), np.tanh(x @ x), 1e-4, 1e-4)
    header, row, _ = kina.profile(library).splitlines()
    assert header.split()[-3:] == ["GFLOP/s", "GB/s", "step"]
    assert row.split()[2] == "3" and row.endswith("<source>:2  matmul 64x64x64, then tanh")
    assert kina.profile(library) == ""


def test_a_profiled_program_reports_as_it_ends(tmp_path):
    (tmp_path / "f.kina").write_text(PRODUCT)
    done = command("kinac", "f.kina", "--run", "--profile", "--input", "x=1", cwd=tmp_path)
    assert "f.kina:2  matmul 64x64x64" in done.stderr


def test_an_ordinary_library_has_no_profile():
    with pytest.raises(kina.ArgumentError, match="profile=True"):
        kina.profile(kina.compile_source(PRODUCT))
