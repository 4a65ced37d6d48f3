import random
import stat

import pytest
from kit import ROOT, command

from kina import KinaError
from kina.frontend import Source, tokenize
from kina.frontend import format as formatter
from kina.tools.kinac import main


def formatted(text):
    once = formatter.format_source(Source("test.kina", text))
    assert formatter.format_source(Source("test.kina", once)) == once
    return once


A, B, C = (letter * 30 for letter in "abc")

STYLE = f"""\
// Every kind of syntax.
import nn in
import "a \\"b\\".kina" as model in

type Pair<T, s> = (tensor<T, [..s, 2 * n], @host>, {{a: model.P<1>, b: Q}}) in
let (x, {{y, z}}, _): T = (-(0xFF + 1e-3), {{..r, y, z: !true}}, [][0]) in // a trailing comment
let {{a: (b, {{c}}), d}} = x[0, ..., none][::-1, 1:, :n, i : i + 2, : n - 1 : 2][(a):] in
let f = fn<n>(a: T = 1, b) -> T {{ if a < b then a.g(b, c = 2) else handle f(a) with h(1) }} in
let long = fn(
  {A}, {B}, {C},
  last_parameter,
) -> T {{
  let next_line =
    call({A}, {B}, {C[:20]}) in

  // Its own line.
  let block = call(
    {A}, {B}, {C},
  ) in
  let record = {{
    {A}: 1, {B}: 2,
    {C}: 3,
    long: {A}({B}),
    short: 4,
  }} in
  let rows = [
    [{A}],
    [{B}],
    [{C}],
  ] in
  let hugged = fold(fn(a, b) {{
    let c = a in
    c
  }}, init, xs) in
  let hugged_first = fold(fn(a, b) {{
    {A} + {B}
  }}, zeros(F32, [2, 19, 5]), xs) in
  let sum =
    {A} * 2 + {B} * 2
      + {C} * 2 in
  if {A} then x.{B}()
  else if {B} then
    x.{A}().{B}()
      .{C}()
  else
    let y = x in
    y
}} in
f(
  1, // one
  2,
  // none
)
"""


def test_the_style():
    assert formatted(STYLE) == STYLE


def test_only_comments_and_blank_lines_survive_of_the_layout():
    messy = "\n".join(
        line if "//" in line or '"' in line else line.replace(" ", " \t ")
        for line in STYLE.split("\n")
    )
    assert formatted("\ufeff\n\n" + messy.replace("\n\n", "\n\n\n").replace("\n", "\r\n")) == STYLE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("\n// only  \n\n", "// only\n"),
        ("let x:T<1>=f(a,b,)in x", "let x: T<1> = f(a, b) in\nx\n"),
        ("x[ 1 , : : ,i+1:,]", "x[1, ::, i + 1 :]\n"),
        ("fn(){\n\nlet a=1 in a\n\n}", "fn() {\n  let a = 1 in\n  a\n}\n"),
        ("f(a // c\n,b)", "f(\n  a, // c\n  b,\n)\n"),
        ("f( // c\n)", "f( // c\n)\n"),
        ("let x = // c\n1 in", "let x = // c\n  1 in\n"),
        ("x // c\n.f()", "x // c\n  .f()\n"),
        ("((a)+b)*(c).d - - 1", "((a) + b) * (c).d - -1\n"),
    ],
)
def test_small_cases(text, expected):
    assert formatted(text) == expected


def test_a_comment_may_stand_between_any_two_tokens():
    rng = random.Random(0)
    words = [token.text for token in tokenize(Source("", STYLE)) if token.kind != "comment"]
    for density in [0.01, 0.03, 0.1, 0.3] * 10 + [1, 1]:
        gaps = [
            rng.choice([" // c\n", "\n// d\n", "\n\n", " // e\n\n// f\n"])
            if rng.random() < density
            else " "
            for _ in words
        ]
        text = "".join(word + gap for word, gap in zip(words, gaps, strict=True))
        result = formatted(text)
        assert result.count("//") == text.count("//")
        assert " \n" not in result and "\n\n\n" not in result


def test_long_chains_and_deep_nesting():
    lets = "let x = x + 1 in\n" * 1_500
    assert formatted(lets.replace("\n", " ")) == lets
    for text in "+".join("x" * 1_100), "x" + ".f()" * 1_100, str(list(range(300))):
        assert all(90 < len(line) <= 100 for line in formatted(text).splitlines()[1:-2])
    assert formatted("f(fn(x) {" * 45 + "x" + "})" * 45).count("fn") == 45


def test_a_changed_tree_or_comment_is_refused(monkeypatch):
    for wrong in "a - b // c\n", "a + b\n", "a + // c\n", "b + a // c\n":
        monkeypatch.setattr(formatter, "render", lambda _, wrong=wrong: wrong)
        with pytest.raises(KinaError, match=r"would change|would not parse"):
            formatted("a+b // c")


def test_the_command_goes_through_several_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    texts = {"bad.kina": "let x=", "a.sexp": "(neg  x)", "good.kina": "x\n", "b.kina": "x\n+  1"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "b.kina").chmod(0o640)
    (tmp_path / "link.kina").symlink_to("b.kina")

    assert main(["--format", "--check", "good.kina"]) == 0
    assert main(["--format", "--check", "b.kina", "good.kina"]) == 1
    assert "b.kina:1: not formatted" in capsys.readouterr().err
    assert (tmp_path / "b.kina").read_text() == texts["b.kina"]

    assert main(["--format", "bad.kina", "a.sexp", "missing.kina", "link.kina"]) == 1
    errors = capsys.readouterr().err
    assert all(part in errors for part in ("bad.kina:1:7: error", "S-expression", "missing.kina"))
    assert {name: (tmp_path / name).read_text() for name in texts} == texts | {"b.kina": "x + 1\n"}
    assert stat.S_IMODE((tmp_path / "b.kina").stat().st_mode) == 0o640
    assert (tmp_path / "link.kina").is_symlink() and len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize(
    "words", [["a.kina", "b.kina", "--check"], ["--format", "a", "-o", "b.so"]]
)
def test_misuse_is_refused(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert "--format" in capsys.readouterr().err.splitlines()[-1]


def test_the_projects_files_are_formatted():
    sgd_examples = {ROOT / "examples" / name for name in ("sgd_step.kina", "ad_sgd_step.kina")}
    folders = "kina", "examples", "benchmarks", "docs", "tests"
    files = {path for folder in folders for path in (ROOT / folder).rglob("*.kina")}
    # FileCheck's inputs are wrong on purpose, or are matched by line and column.
    files -= sgd_examples | set((ROOT / "tests" / "filecheck").rglob("*.kina"))
    assert ROOT / "kina" / "stdlib" / "nn.kina" in files
    command("kinac", "--format", "--check", *sorted(files))
