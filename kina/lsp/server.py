"""The protocol's requests, answered from an `Analysis` of each open file."""

import asyncio
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

import kina
from kina.frontend.diagnostics import Diagnostic
from kina.frontend.elaborate import values as v
from kina.frontend.format import format_source
from kina.frontend.source import BYTE_ORDER_MARK, Source, Span
from kina.lsp import queries
from kina.lsp.analysis import Analysis
from kina.lsp.positions import Positions

_PAUSE_SECONDS = 0.1
"""Errors are looked for once typing has stopped for this long."""
_HINT_WIDTH = 100


class Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__(  # pyright: ignore[reportUnknownMemberType]
            "kina-lsp", kina.__version__, lsp.TextDocumentSyncKind.Full
        )
        self.analyses: dict[str, Analysis] = {}
        self.timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def positions(self) -> Positions:
        return Positions(self.workspace.position_codec)

    def source(self, uri: str) -> Source:
        text, path = self.workspace.get_text_document(uri).source, to_fs_path(uri)
        if text.startswith(BYTE_ORDER_MARK):  # a client that sends one counts it as a column
            text = f" {text[1:]}"
        return Source(path or uri, text, Path(path) if path else None)

    def analysis(self, uri: str) -> Analysis:
        if uri not in self.analyses:
            self.analyses[uri] = Analysis(self.source(uri))
        return self.analyses[uri]

    def at(self, uri: str, position: lsp.Position) -> tuple[Analysis, int]:
        analysis = self.analysis(uri)
        return analysis, self.positions.offset(analysis.source, position)

    def forget(self, uri: str) -> None:
        self.analyses.pop(uri, None)
        if timer := self.timers.pop(uri, None):
            timer.cancel()

    def check_soon(self, uri: str) -> None:
        self.forget(uri)
        self.timers[uri] = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self.check, uri)

    def check(self, uri: str) -> None:
        found = [self.diagnostic(uri, error) for error in self.analysis(uri).errors]
        version = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, found, version))

    def diagnostic(self, uri: str, error: Diagnostic) -> lsp.Diagnostic:
        place = queries.place_of(self.analysis(uri), error)
        where = f"{error.span}: " if error.span and error.span.source is not place.source else ""
        lines = [where + error.message, *(f"note: {note}" for note in error.notes)]
        lines += [f"help: {error.help}"] if error.help else []
        related = [
            lsp.DiagnosticRelatedInformation(self.location(uri, span), text or error.message)
            for span, text in (*error.calls, *error.labels)
            if span != place
        ]
        return lsp.Diagnostic(
            self.positions.range(place),
            "\n".join(lines),
            lsp.DiagnosticSeverity.Error,
            code=error.code.value,
            source="kina",
            related_information=related,
        )

    def location(self, uri: str, span: Span) -> lsp.Location:
        """The place of `span`, which the analysis of `uri` came upon."""
        if span.source is not self.analysis(uri).source and span.source.path:
            uri = span.source.path.as_uri()
        return lsp.Location(uri, self.positions.range(span))


def new_server() -> Server:
    server = Server()
    features = [
        (lsp.TEXT_DOCUMENT_DID_OPEN, None, _opened),
        (lsp.TEXT_DOCUMENT_DID_CHANGE, None, _changed),
        (lsp.TEXT_DOCUMENT_DID_SAVE, None, _saved),
        (lsp.TEXT_DOCUMENT_DID_CLOSE, None, _closed),
        (lsp.TEXT_DOCUMENT_HOVER, None, _hover),
        (lsp.TEXT_DOCUMENT_INLAY_HINT, None, _hints),
        (lsp.TEXT_DOCUMENT_DEFINITION, None, _definition),
        (lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions(trigger_characters=["."]), _complete),
        (lsp.TEXT_DOCUMENT_FORMATTING, None, _format),
    ]
    for method, options, handler in features:
        server.feature(method, options)(handler)
    return server


def _opened(server: Server, params: lsp.DidOpenTextDocumentParams) -> None:
    server.check_soon(params.text_document.uri)


def _changed(server: Server, params: lsp.DidChangeTextDocumentParams) -> None:
    server.check_soon(params.text_document.uri)


def _saved(server: Server, _: lsp.DidSaveTextDocumentParams) -> None:
    """Imports are read from disk, so any open file may now mean something else."""
    for uri in list(server.timers):
        server.check_soon(uri)


def _closed(server: Server, params: lsp.DidCloseTextDocumentParams) -> None:
    uri = params.text_document.uri
    server.forget(uri)
    server.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, []))


def _content(server: Server, description: queries.Description) -> lsp.MarkupContent:
    """A client lists the formats that it takes, best first. With none, it takes plain text."""
    documents = server.client_capabilities.text_document
    formats = documents and documents.hover and documents.hover.content_format
    text = "\n".join(description.variants)
    if formats and formats[0] == lsp.MarkupKind.Markdown:
        return lsp.MarkupContent(lsp.MarkupKind.Markdown, f"```kina\n{text}\n```")
    return lsp.MarkupContent(lsp.MarkupKind.PlainText, text)


def _hover(server: Server, params: lsp.HoverParams) -> lsp.Hover | None:
    found = queries.hover(*server.at(params.text_document.uri, params.position))
    return lsp.Hover(_content(server, found), server.positions.range(found.span)) if found else None


def _hints(server: Server, params: lsp.InlayHintParams) -> list[lsp.InlayHint]:
    analysis, start = server.at(params.text_document.uri, params.range.start)
    end = server.positions.offset(analysis.source, params.range.end)
    hints: list[lsp.InlayHint] = []
    for found in queries.hints(analysis, start, end):
        label = f": {' | '.join(found.variants)}"
        label = label if len(label) <= _HINT_WIDTH else f"{label[:_HINT_WIDTH]}..."
        position = server.positions.position(analysis.source, found.span.end)
        hints.append(
            lsp.InlayHint(position, label, lsp.InlayHintKind.Type, tooltip=_content(server, found))
        )
    return hints


def _definition(server: Server, params: lsp.DefinitionParams) -> lsp.Location | None:
    uri = params.text_document.uri
    span = queries.definition(*server.at(uri, params.position))
    return server.location(uri, span) if span else None


def _complete(server: Server, params: lsp.CompletionParams) -> list[lsp.CompletionItem]:
    found = queries.completions(*server.at(params.text_document.uri, params.position))
    return [
        lsp.CompletionItem(name, kind=_kind(x), detail=None if x is None else queries.brief(x))
        for name, x in found
    ]


def _kind(value: v.Value | None) -> lsp.CompletionItemKind:
    match value:
        case None:
            return lsp.CompletionItemKind.Text
        case v.Closure() | v.Transformed() | v.Builtin():
            return lsp.CompletionItemKind.Function
        case v.Module():
            return lsp.CompletionItemKind.Module
        case v.Type() | v.GenericAlias():
            return lsp.CompletionItemKind.Struct
        case _:
            return lsp.CompletionItemKind.Variable


def _format(server: Server, params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit]:
    source = server.source(params.text_document.uri)
    try:
        text = format_source(source)
    except kina.CompileError:
        return []  # the error is on show already
    except kina.KinaError as error:
        server.window_show_message(lsp.ShowMessageParams(lsp.MessageType.Error, str(error)))
        return []
    whole = server.positions.range(Span(source, 0, len(source.text)))
    return [] if text == source.text else [lsp.TextEdit(whole, text)]
