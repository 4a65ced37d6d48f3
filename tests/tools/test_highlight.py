"""Both highlighters cut text as the compiler does, and agree on what each piece is."""

import json
import shutil

import pytest
from babi.highlight import Grammars, highlight_line
from kit import ROOT
from pygments import token
from pygments.lexers import get_lexer_for_filename

from kina.frontend import Source, tokenize
from kina.frontend.builtins import BUILTINS, PREDEFINED
from kina.frontend.syntax.lexer import CONSTANTS
from kina.names import KEYWORDS

EXTENSION = ROOT / "editors" / "vscode"
SCOPES = {
    token.Comment.Single: "comment.line.double-slash",
    token.String: "string.quoted.double",
    token.Number: "constant.numeric",
    token.Keyword: "keyword.control",
    token.Keyword.Type: "storage.type",
    token.Keyword.Constant: "constant.language",
    token.Name.Builtin: "support.function",
    token.Name.Function: "entity.name.function",
    token.Name: "variable.other",
    token.Operator: "keyword.operator",
    token.Punctuation: "punctuation",
}
VALUES = {*PREDEFINED} - {*BUILTINS}
WORDS = sorted({*KEYWORDS, *CONSTANTS, *VALUES} - {"_"})
TEXT = (
    " ".join(WORDS)
    + '\nletter inner x1 F32x _in 0xFF 1e-3 0.5 [..s] a->b != "// \\" in" f(x) reverseMode // "é\n'
    + "x[..., ::2] fn<?n>\n"
    + (ROOT / "kina" / "stdlib" / "nn.kina").read_text("utf-8")
)


@pytest.fixture(scope="module")
def pieces():
    lexer = get_lexer_for_filename("model.kina")
    return [(text, kind) for kind, text in lexer.get_tokens(TEXT) if text.strip()]


def test_pygments_agrees_with_the_compiler(pieces):
    tokens = tokenize(Source("", TEXT))[:-1]
    assert [text for text, _ in pieces] == [each.text for each in tokens]
    for each, (text, kind) in zip(tokens, pieces, strict=True):
        assert (kind in token.Keyword) == (text in WORDS), text
        assert (kind in token.Name) == (each.kind in ("name", "_") and text not in VALUES), text
        assert (kind in token.Comment) == (each.kind == "comment"), text
    assert {kind for _, kind in pieces} == set(SCOPES)


def test_the_textmate_grammar_agrees_with_pygments(pieces, tmp_path):
    (grammar,) = json.loads((EXTENSION / "package.json").read_text())["contributes"]["grammars"]
    shutil.copy(EXTENSION / grammar["path"], tmp_path / f"{grammar['scopeName']}.json")
    compiler = Grammars(str(tmp_path)).compiler_for_scope(grammar["scopeName"])
    state, found = compiler.root_state, []
    for number, line in enumerate(TEXT.splitlines(keepends=True)):
        state, regions = highlight_line(compiler, state, line, first_line=number == 0)
        found += [(line[r.start : r.end], r.scope[-1]) for r in regions]
    expected = [(text, f"{SCOPES[kind]}.kina") for text, kind in pieces]
    assert [piece for piece in found if piece[0].strip()] == expected
