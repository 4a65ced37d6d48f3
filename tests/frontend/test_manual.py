"""Every snippet of the manual's language pages does what the page says."""

import re

import pytest
from kit import ROOT, rejected
from xdsl.context import Context

from kina.frontend import Source
from kina.frontend.builtins import BUILTINS
from kina.frontend.diagnostics import Code
from kina.transforms.ad import ReverseADPass

PAGES = {
    name: (ROOT / f"docs/{name}.md").read_text("utf-8")
    for name in ("language", "library", "errors", "tutorial")
}
MARK = re.compile(r"// error: (K\d+)")
FOUND_BY_A_BUILD = ("K505", "K506", "K507", "K508")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.S | re.M)


SNIPPETS = [
    pytest.param(page, Source(f"step.{language}", text), id=f"{page}-{index}")
    for page in PAGES
    for index, (language, text) in enumerate(blocks(page))
    if language in ("kina", "sexp")
]


@pytest.mark.parametrize("page, source", SNIPPETS)
def test_snippet(emit, refuse, page, source):
    if not (mark := MARK.search(source.text)):
        assert list(emit(source).ops), "it exports nothing"
        return
    lines, (line, _) = source.text.splitlines(True), source.position(mark.start())
    if mark[1] in FOUND_BY_A_BUILD:
        fixed = emit("".join(lines[: line - 1] + lines[line:]))
        ReverseADPass().apply(Context(), fixed)
        rejected("".join(lines[:line]), line, mark[1])
        return
    if page == "errors":
        emit("".join(lines[: line - 1] + lines[line:]))
        error = refuse("".join(lines[:line]))
    else:
        error = refuse(source)
        assert f"```text\n{error}\n```" in PAGES[page]
    (diagnostic,) = error.diagnostics
    assert diagnostic.code.value == mark[1] and f":{line}:" in str(diagnostic.span)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, scripts = "", 0
    for language, text in blocks("tutorial"):
        if language == "kina":
            program = text
        elif language == "python":
            (tmp_path / re.search(r'compile\("(.*?)"', text)[1]).write_text(program)
            exec(text, {})
            scripts += 1
    assert scripts == 2


@pytest.mark.parametrize("code", Code)
def test_each_code_has_an_entry_and_a_test(code):
    assert re.search(rf"^(###|\|) {code.value}\b", PAGES["errors"], re.M)
    tests = (ROOT / "tests/frontend").glob("test_*.py")
    assert any(code.value in path.read_text("utf-8") for path in tests)


def test_each_built_in_is_listed_with_its_parameters():
    for name, builtin in BUILTINS.items():
        written = re.search(rf"`{name}\((.*?)\)`", PAGES["language"].split("## Built-ins")[1])[1]
        listed = written.removesuffix(", ...").split(", ")
        assert list(builtin.parameters) in (listed, [*listed, "placement"]), name


@pytest.mark.parametrize("module", ["nn", "optim", "random", "ad", "linalg", "fft"])
def test_each_library_function_is_listed(module):
    text = (ROOT / f"kina/stdlib/{module}.kina").read_text("utf-8")
    section = PAGES["library"].split(f"## {module}\n")[1].split("\n## ")[0]
    defined = re.findall(r"^let ([a-z]\w*) = fn", text, re.M)
    assert sorted(defined) == sorted(set(re.findall(r"^\| `(\w+)\(", section, re.M)))
