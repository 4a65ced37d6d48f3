"""Which files a program may import, whichever of its functions are called."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kina.frontend.diagnostics import Failure
from kina.frontend.source import Source, read_source
from kina.frontend.syntax import tree as s
from kina.frontend.syntax.parser import parse_file


def route_of(importer: Source, path: str) -> Path:
    """Where an import leads, before links are followed."""
    return (importer.path.parent if importer.path else Path()) / path


def possible_imports(entry: Source) -> dict[Path, Path]:
    """From each route to the file that it leads to. The library's modules are left out."""
    routes: dict[Path, Path] = {}
    pending = list(_routes_in(entry))
    while pending:
        # A bad import is an error only for a build that reaches it.
        with suppress(Failure, OSError, ValueError):
            route = pending.pop()
            file = Path(os.path.realpath(route))
            is_new = file not in routes.values()
            routes[route] = file
            if is_new and file.is_file():
                pending += _routes_in(read_source(file, str(route)))
    return routes


def _routes_in(source: Source) -> Iterator[Path]:
    pending: list[s.Node] = [parse_file(source)]
    while pending:
        node = pending.pop()
        if isinstance(node, s.Import) and node.path is not None:
            yield route_of(source, node.path)
        pending += s.children(node)
