"""`kinac` on IR, `kina-opt`'s driver, and the manual's page on writing a pass."""

import os
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from kit import ROOT, command, f32, i32, normal, run_main, same

import kina
from kina.compiler.pipeline import all_passes
from kina.tools import kina_opt, kinac

SOURCE = """import nn in
type M = tensor<F32, [16, 16]> in
let f = fn(p: {table: tensor<F32, [4096, 16]>, w: M}, ids: tensor<I32, [16]>) {
  let loss = fn(p) {
    let x = map(fn(row) { tanh(row) }, gather(p.table, ids)) in
    let y = nn.softmax(x.matmul(p.w)).matmul(x) in
    sum(fold(fn(c, row) { tanh(c + row) }, zeros(F32, [16]), y))
  } in
  let (value, g) = handle loss(p) with reverseMode in
  {value: value, table: p.table - g.table, w: g.w}
} in
"""
T = "tensor<2xf32>"
NEG = f"func.func @f(%x: {T}) -> {T} {{\n  %y = kina.neg %x : {T}\n  func.return %y : {T}\n}}\n"
BAD_NEG = NEG.replace("%y = ", f'%z = "kina.neg"(%x) : ({T}) -> tensor<3xf32>\n  %y = ')


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(tool, text, *words, status=0):
        Path("a.mlir").write_text(text)
        return run_main(tool.main, capsys, ["a.mlir", *words], status)

    return run


def test_ir_from_after_each_pass_gives_the_results_of_its_source(run):
    Path("p.kina").write_text(SOURCE)
    assert kinac.main(["p.kina", "--emit", "kina", "-o", "p.mlir"]) == 0
    texts, names = [Path("p.mlir").read_text()], [each.name for each in all_passes()]
    texts.append(run(kina_opt, texts[0], "--kina-maps-to-scans"))
    text = texts[0]
    for name in names[: names.index("convert-kina-to-linalg")]:
        texts.append(text := run(kina_opt, text, f"--{name}", "--kina-inline"))
    # One build has each distinct module, with its symbols renamed.
    texts = {re.sub(r"%\w+", "", text): text for text in texts}.values()
    bodies = [text.strip().partition("\n")[2].removesuffix("}") for text in texts]
    renamed = [re.sub(r"@([\w.]+)", rf"@\g<1>_{n}", body) for n, body in enumerate(bodies)]
    Path("all.mlir").write_text("".join(renamed))
    library = kina.compile("all.mlir")
    p = {"table": normal(4096, 16, dtype="f"), "w": normal(16, 16, dtype="f")}
    ids = i32(np.arange(16) % 5)
    want = kina.compile("p.kina", trap_nan=True).f(p, ids)
    assert len(list(library)) > 4
    for name in library:
        same(library[name](p, ids=ids), want, 1e-4, 1e-5)


def test_written_ir_needs_no_signature_and_its_indices_are_checked():
    Path("a.mlir").write_text(
        """func.func @f(%t: tensor<3xf32>, %i: tensor<i32>) -> (tensor<f32>, tensor<2xf32>) {
          %row = kina.gather %t[%i] : (tensor<3xf32>, tensor<i32>) -> tensor<f32>
          %part = kina.slice %t[%i] axis <0> : (tensor<3xf32>, tensor<i32>) -> tensor<2xf32>
          func.return %row, %part : tensor<f32>, tensor<2xf32>
        }"""
    )
    f, table = kina.compile("a.mlir").f, f32([5, 6, 7])
    same(f(table, arg1=1), (f32(6), f32([6, 7])))
    for index, line in (-1, 2), (2, 3):
        with pytest.raises(kina.RunError, match=f"out of range.*a.mlir:{line}:"):
            f(table, index)


def with_signature(text):
    return NEG.replace(
        " {\n", f' attributes {{kina.signature = "{text}"}} {{\n'.replace("'", "\\22")
    )


@pytest.mark.parametrize(
    "text, words",
    [
        ("", "a.mlir:1:1: error: there is no IR"),
        ("let x = 1 in x", "a.mlir:1:"),
        ("\N{EURO SIGN}", "a.mlir:1:1: error"),
        (NEG.replace("  func.return", "  < func.return"), "a.mlir:3:3: error: unexpected text"),
        (NEG.replace("kina.neg", "kina.nag"), "a.mlir:2:"),
        (BAD_NEG, "a.mlir:2:3: error: expected a result"),
        (NEG.replace("neg %x", "neg %y"), "a.mlir:2:3: error: an operand is not defined before"),
        (NEG.replace("neg %x", "neg %z"), "a.mlir:2:3: error: an operand is not defined before"),
        (NEG.replace("kina.neg", "arith.negf"), "`arith.negf` is not of the kina dialect"),
        (NEG.replace(f"kina.neg %x : {T}", f"func.call @f(%x) : ({T}) -> {T}"), "@f calls itself"),
        ('"gpu.module"() : () -> ()', "`gpu.module` is not of the kina dialect"),
        (NEG.replace("<2x", f"<{2**62}x"), "has over 1,099,511,627,776 bytes"),
        (NEG.replace("@f", "@_f"), "cannot start with `_`"),
        (NEG.replace("@f", '@"a b"'), "`a b` is not a name"),
        ("func.func @f(%x: f32) { func.return }", "expected a tensor type, but found f32"),
        ("func.func private @f()", "expected a body"),
        (f"%x = kina.full <1.0> : {T}", "only they, go at the top level"),
        (with_signature("{"), "must be JSON"),
        (with_signature("{'parameters': {'x': [null, null]}, 'result': null}"), "a null for each"),
    ],
)
def test_bad_ir_is_refused(run, text, words):
    assert words in run(kinac, text, "--check", status=1)


@pytest.mark.parametrize("passes", ["", ",kina-bufferize", ",kina-bufferize,kina-fuse"])
def test_lowered_ir_is_refused(run, passes):
    lowered = run(kina_opt, NEG, "-p", f"convert-kina-to-linalg{passes}")
    assert "before convert-kina-to-linalg" in run(kinac, lowered, "-o", "x.so", status=1)


def test_options_for_source_are_refused(run):
    assert "IR has its numbers" in run(kinac, NEG, "--check", "-D", "n=1", status=1)
    assert "no public function `g`" in run(kinac, NEG, "--check", "--export", "g", status=1)
    assert "not IR" in run(kinac, NEG, "--format", status=2)


def test_entry_chooses_among_public_functions(run):
    words = "--run", "--interpret", "--entry", "g", "--input", "arg0=3"
    assert "[3.0, 3.0]" in run(kinac, NEG + NEG.replace("@f", "@g").replace("neg", "abs"), *words)


def test_nested_passes_run_on_each_function_in_place(run):
    twice = NEG.replace("  func.return %y", f"  %z = kina.neg %x : {T}\n  func.return %z")
    text = run(kina_opt, twice + twice.replace("@f", "@g"), "-p", "builtin.module(func.func(cse))")
    assert re.findall(r"@\w|kina\.neg", text) == ["@f", "kina.neg", "@g", "kina.neg"]


@pytest.mark.parametrize(
    "words, saying",
    [
        (["-p", "func.func(cse"], "is not closed"),
        (["-p", "cse)"], "bad pass pipeline"),
        (["-p", "scf.for(cse)"], "passes nest only"),
        (["-p", "cse{"], "bad pass pipeline"),
        (["--kina-vectorize=width=4"], "width"),
        (["--cse", "-p", "dce"], "-p does not go with"),
    ],
)
def test_a_bad_pipeline(run, words, saying):
    assert saying in run(kina_opt, NEG, *words, status=1)


@pytest.mark.parametrize(
    "comment, faults",
    [
        ("@+2 {{expected a result}}", []),
        ("@below {{expected a result}}", ["was not produced", "a.mlir:8:3: error: unexpected"]),
        ("@+2 {{another}}", ['"another" was not produced', "unexpected error"]),
        ("@+2 expected a result", ["a.mlir:6: error: write"]),
    ],
)
def test_expected_errors(run, comment, faults):
    text = f"{NEG}// -----\n// expected-error {comment}\n{BAD_NEG}"
    said = run(
        kina_opt, text, "--split-input-file", "--verify-diagnostics", status=int(any(faults))
    )
    assert all(fault in said for fault in faults)


def test_an_error_leaves_the_output_as_it_was(run):
    run(kina_opt, f"{NEG}// -----\n{BAD_NEG}", "--split-input-file", "-o", "a.mlir", status=1)
    assert BAD_NEG in Path("a.mlir").read_text()


def test_the_page_on_writing_a_pass(tmp_path):
    page = (ROOT / "docs/passes.md").read_text("utf-8")
    for name, text in re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.S | re.M):
        Path(name).write_text(text)
    # What `pip install -e .` would leave, without changing this environment.
    ((group, entries),) = tomllib.loads(Path("pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    (record := tmp_path / "fastmath-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: fastmath\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    with Path("lit.cfg").open("a") as config:
        config.write(f"config.environment['PYTHONPATH'] = {path!r}\n")

    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    assert "Passed: 1" in command("bash", "-ec", script, env={"PYTHONPATH": path}).stdout
    assert "kina.rsqrt" in Path("norm.mlir").read_text()
    same(kina.load("libnorm.so").normalise(f32([1, 2, 2, 4])), f32([0.2, 0.4, 0.4, 0.8]), 1e-6)
