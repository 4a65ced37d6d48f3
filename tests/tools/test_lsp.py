"""`kina-lsp`, through a real client over standard input and output."""

import asyncio
import sysconfig
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest
from kit import ROOT
from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient

from kina.frontend import Source, tokenize
from kina.lsp import queries
from kina.lsp.analysis import Analysis


def position(text, offset):
    lines = text[:offset].split("\n")
    return lsp.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)


def covered(text, at):
    """The text of a range within one line."""
    line = text.split("\n")[at.start.line].encode("utf-16-le")
    return line[2 * at.start.character : 2 * at.end.character].decode("utf-16-le")


class Editor:
    """Has one file open. In the text that it is given, `§` marks the cursor."""

    def __init__(self, runner, folder, formats):
        self.runner, self.folder, self.version = runner, folder, 0
        self.file = lsp.TextDocumentIdentifier((folder / "main é.kina").as_uri())
        self.client, self.published = LanguageClient("test", "1"), defaultdict(asyncio.Queue)

        @self.client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def publish(params):
            self.published[params.version].put_nowait(params.diagnostics)

        self.wait(self.client.start_io(f"{sysconfig.get_path('scripts')}/kina-lsp", "--stdio"))
        hover = lsp.HoverClientCapabilities(content_format=formats)
        documents = lsp.TextDocumentClientCapabilities(hover=hover)
        self.ask(lsp.INITIALIZE, lsp.InitializeParams(lsp.ClientCapabilities(None, documents)))
        self.tell(lsp.INITIALIZED, lsp.InitializedParams())
        item = lsp.TextDocumentItem(self.file.uri, "kina", 0, "")
        self.tell(lsp.TEXT_DOCUMENT_DID_OPEN, lsp.DidOpenTextDocumentParams(item))

    def wait(self, awaitable):
        return self.runner.run(asyncio.wait_for(awaitable, 120))

    def tell(self, method, params):
        self.client.protocol.notify(method, params)

    def ask(self, method, params):
        async def request():
            return await self.client.protocol.send_request_async(method, params)

        return self.wait(request())

    def type(self, text):
        self.text, self.version = text.replace("§", ""), self.version + 1
        self.cursor = position(text, text.find("§"))
        file = lsp.VersionedTextDocumentIdentifier(self.version, self.file.uri)
        change = lsp.TextDocumentContentChangeWholeDocument(self.text)
        self.tell(lsp.TEXT_DOCUMENT_DID_CHANGE, lsp.DidChangeTextDocumentParams(file, [change]))
        return self

    def diagnostics(self):
        return self.wait(self.published[self.version].get())

    def errors(self):
        return [(d.range.start.line, covered(self.text, d.range)) for d in self.diagnostics()]

    def hover(self):
        found = self.ask(lsp.TEXT_DOCUMENT_HOVER, lsp.HoverParams(self.file, self.cursor))
        return found and (covered(self.text, found.range), *found.contents.value.split("\n")[1:-1])

    def definition(self):
        found = self.ask(lsp.TEXT_DOCUMENT_DEFINITION, lsp.DefinitionParams(self.file, self.cursor))
        if found is None:
            return None
        name = "main" if found.uri == self.file.uri else Path(found.uri).stem
        return name, found.range.start.line, found.range.start.character

    def completions(self):
        params = lsp.CompletionParams(self.file, self.cursor)
        return {item.label for item in self.ask(lsp.TEXT_DOCUMENT_COMPLETION, params)}

    def edits(self):
        params = lsp.DocumentFormattingParams(self.file, lsp.FormattingOptions(8, False))
        return list(self.ask(lsp.TEXT_DOCUMENT_FORMATTING, params))


@contextmanager
def running(folder, formats):
    with asyncio.Runner() as runner:
        editor = Editor(runner, folder, formats)
        yield editor
        editor.ask(lsp.SHUTDOWN, None)
        editor.tell(lsp.EXIT, None)
        editor.wait(editor.client.stop())
    assert editor.client._server.returncode == 0


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lsp")
    (folder / "model.kina").write_text("let width = 2 in\nlet double = fn(x) { x * 2 } in\n")
    (folder / "😀.kina").write_text("")
    with running(folder, [lsp.MarkupKind.Markdown, lsp.MarkupKind.PlainText]) as editor:
        yield editor


X = "let x = tensor<F32, [2, 3]> in\n"
P = "let p = {w: x, norm: {gain: x, bias: x}} in\n"
RUN_TIME = "tensor<F32, [n - 1]>"
IMPORTS = 'import nn in import "model.kina" as model in\n'
T23, T32 = "tensor<F32, [2, 3]>", "tensor<F32, [3, 2]>"


def test_errors_come_and_go(editor):
    (error,) = editor.type(X + "x + x.transpose()").diagnostics()
    assert error.code == "K301" and "help: the last two axes are swapped" in error.message
    assert error.related_information and error.range.start.line == 1
    assert editor.type(X + "x + x").errors() == []
    assert editor.type(IMPORTS + X + "nn.linear(x, x, x)").errors()[0][0] == 2


@pytest.mark.parametrize("formats", [[lsp.MarkupKind.PlainText], None])
def test_a_client_that_takes_only_plain_text_gets_no_markdown(tmp_path, formats):
    with running(tmp_path, formats) as editor:
        cursor = editor.type(X + "§x").cursor
        found = editor.ask(lsp.TEXT_DOCUMENT_HOVER, lsp.HoverParams(editor.file, cursor))
    assert found.contents == lsp.MarkupContent(lsp.MarkupKind.PlainText, T23)


def test_subscripts_and_renamed_fields(editor):
    assert editor.type(X + "x[none, ..., 1:§]").hover()[1:] == ("tensor<F32, [1, 2, 2]>",)
    assert editor.type(X + "let n = 1 in x[:§n]").definition() == ("main", 1, 4)
    assert editor.type(X + P + "let {norm: {gain: g}} = p in §g").definition() == ("main", 2, 18)
    assert editor.type(X + P + "let w = 1 in let {§w: v} = p in v").definition() is None
    assert {"none", "I8", "einsum"} <= editor.type(X + "x[0, §").completions()
    assert editor.type(X + "let a = x[0, 1: in\nlet b = nope in").errors() == [
        (1, "in"),
        (2, "nope"),
    ]


def test_a_half_written_file_gets_each_error_once(editor):
    lines = [
        "let a = x +",
        "let f = fn(y) { let z = (y * in z } in",
        "let b = a * f(x) in",
        "let c = x $ 1 in",
        "let d = missing in",
        "let e = c.sum(",
    ]
    found = editor.type(X + "\n".join(lines)).errors()
    assert sorted(found) == [(2, "in"), (2, "let"), (4, "$"), (5, "missing"), (6, "")]


def test_an_error_in_an_import_is_marked_there_until_it_is_saved(editor):
    (editor.folder / "other.kina").write_text("let a = nothing in")
    (error,) = editor.type(IMPORTS + 'import "other.kina" as other in').diagnostics()
    assert error.range.start.line == 1 and "other.kina:1:9: unknown name" in error.message
    assert error.related_information[0].location.uri.endswith("/other.kina")
    (editor.folder / "other.kina").write_text("let a = 1 in")
    editor.tell(lsp.TEXT_DOCUMENT_DID_SAVE, lsp.DidSaveTextDocumentParams(editor.file))
    assert editor.errors() == []


def test_columns_are_utf16_and_only_cr_and_lf_end_lines(editor):
    before = '\ufeff// \u2028\f\r\nimport "😀.kina" as m in let s = "😀😀" in let n = 7 in '
    assert editor.type(before + "let a = (§n, oops) in").errors() == [(1, "oops")]
    assert editor.hover() == ("n", "7")
    assert editor.definition() == ("main", 1, position(before, before.rindex("n =")).character)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("§x.transpose()", ("x", T23)),
        ("x.transpose(§)", ("x.transpose()", T32)),
        ("(x §* 2).sum()", ("x * 2", T23)),
        (P + "p.norm.ga§in", ("p.norm.gain", T23)),
        ("let f = fn(a) { -§a } in (f(x), f(x.transpose()), f(-x))", ("a", T23, T32)),
        ("let f = fn(a, n = 2) { a } in §f(x)", ("f", f"fn(a: {T23}, n: 2) -> {T23}")),
        ("let f = fn(a) { let §b = a * 2 in b + } in\nf(x)", ("b", T23)),
        ("let f = fn(a) { §a } in", None),
        ("let f = fn<?n>(a: tensor<F32, [n]>) { let §b = a[1:] in b } in", ("b", RUN_TIME)),
        ("§\n x", None),
    ],
)
def test_hover(editor, text, expected):
    assert editor.type(X + text).hover() == expected


def test_inlay_hints(editor):
    editor.type(X + "let f = fn(a) {\nlet (b, n) = (-a, 2 * 2) in b } in\n(f(x), f(x.sum()))")
    whole = lsp.Range(lsp.Position(0, 0), lsp.Position(99, 0))
    hints = editor.ask(lsp.TEXT_DOCUMENT_INLAY_HINT, lsp.InlayHintParams(editor.file, whole))
    scalar = "tensor<F32, []>"
    assert [(hint.position.line, hint.position.character, hint.label) for hint in hints] == [
        (1, 5, f": fn(a: {T23}) -> {T23} | fn(a: {scalar}) -> {scalar}"),
        (2, 6, f": {T23} | {scalar}"),
        (2, 9, ": 4"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("let x = -§x in x", ("main", 1, 4)),
        ("let x = -x in §x", ("main", 2, 4)),
        ("model.dou§ble(x)", ("model", 1, 4)),
        ("let unused = fn(a) { model.dou§ble(a) } in", ("model", 1, 4)),
        ("let unused = fn(x) { §x } in", ("main", 2, 16)),
        ("let unused = fn(a) { {§x: a} } in", None),
        ("{x}.§x", None),
        ('import "mo§del.kina" as again in', ("model", 0, 0)),
    ],
)
def test_definition(editor, text, expected):
    assert editor.type(IMPORTS + X + text).definition() == expected


def test_definition_in_the_library(editor):
    name, line, _ = editor.type(IMPORTS + X + "nn.§gelu(x)").definition()
    assert Source.read(ROOT / f"kina/stdlib/{name}.kina").line(line + 1).startswith("let gelu =")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("p.§", {"w", "norm"}),
        ("p.norm.g§ + x", {"gain", "bias"}),
        ("let f = fn(q) { exp(x + q.norm.§) } in\nlet y = f(p) in", {"gain", "bias"}),
        ("let a = [(p.§\nlet b = 1 in", {"w", "norm"}),
        ("let unused = fn(a) { model.§ } in", {"width", "double"}),
    ],
)
def test_members_are_completed(editor, text, expected):
    assert editor.type(IMPORTS + X + P + text).completions() == expected


def test_methods_and_names_are_completed(editor):
    found = editor.type(IMPORTS + "nn.§").completions()
    assert "gelu" in found and not any(name.startswith("_") for name in found)
    found = editor.type(X + "let f = fn(a) { a } in x.§").completions()
    assert {"f", "reshape"} <= found and "x" not in found
    found = editor.type(
        X + "let f = fn(a) {\n  let b = a in\n  §\n} in\nlet c = 1 in"
    ).completions()
    assert {"x", "a", "b", "exp", "let"} <= found and not {"f", "c"} & found


def test_formatting(editor):
    (edit,) = editor.type("let a=1 in a // 😀").edits()
    assert (covered(editor.text, edit.range), edit.new_text) == (
        editor.text,
        "let a = 1 in\na // 😀\n",
    )
    assert editor.type(edit.new_text).edits() == editor.type("let a=").edits() == []


def test_no_unfinished_text_upsets_the_analysis():
    text = (
        "type T<n> = {w: tensor<F32, [n, ..[]]>} in\nlet f = fn<n>(p: T<n>, k = 1) {\n"
        "  let (y, {w}) = handle exp(p.w.sum()) with reverseMode in if y then [y][0] else w\n"
        "} in\nf({w: ones(F32, [2])})"
    )
    for token in tokenize(Source("", text)):
        _, start, end = token.span
        for broken in text[:end], text[:start] + text[end:]:
            analysis = Analysis(Source("a.kina", broken))
            assert len(analysis.errors) <= 3 and "`?`" not in repr(analysis.errors), broken
            for query in queries.hover, queries.definition, queries.completions:
                query(analysis, start)
            list(queries.hints(analysis, 0, len(broken)))
