"""`kina-lsp`: the language server."""

import argparse
import importlib.util
from collections.abc import Sequence

import kina


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kina-lsp", description="Serve Kina to an editor, over standard input and output."
    )
    parser.add_argument("--stdio", action="store_true", help="the default; some editors pass it")
    parser.add_argument("--version", action="version", version=f"kina-lsp {kina.__version__}")
    parser.parse_args(arguments)
    if importlib.util.find_spec("pygls") is None:
        parser.exit(1, "kina-lsp: error: pygls is missing; install Kina with its extra `lsp`\n")
    from kina.lsp.server import new_server

    new_server().start_io()
    return 0
