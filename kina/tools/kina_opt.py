"""`kina-opt`: reads IR, runs passes on it, and prints it."""

import argparse
import inspect
import io
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.parser import Parser
from xdsl.passes import ModulePass, PassPipeline
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError

from kina.compiler.pipeline import all_passes
from kina.dialects.context import new_context
from kina.dialects.kina.module import FORMAT_VERSION, VERSION_ATTRIBUTE
from kina.errors import KinaError
from kina.files import write_all_atomically
from kina.tools.command import run_command

SEPARATOR = "// -----"
_PASSES = all_passes()


def main(arguments: Sequence[str] | None = None) -> int:
    options = _argument_parser().parse_args(arguments)
    return run_command("kina-opt", lambda: _run(options))


def _argument_parser() -> argparse.ArgumentParser:
    width = max(len(each.name) for each in _PASSES)
    passes = [f"  {each.name:{width}}  {_summary(each)}" for each in _PASSES]
    parser = argparse.ArgumentParser(
        prog="kina-opt",
        description="Run Kina's passes on IR, such as the output of `kinac --emit kina`.",
        epilog="\n".join(["passes:", *passes]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="a file of IR (default: standard input)")
    add("-o", dest="output", metavar="FILE", help="where to write (default: standard output)")
    add("-p", "--pass-pipeline", default="", metavar="PASSES", help="a,b or builtin.module(a,b)")
    for flag, purpose in {
        "--split-input-file": f"treat each part between `{SEPARATOR}` lines alone",
        "--verify-diagnostics": "print an error in the IR as the output, and go on",
        "--print-ir-after-all": "print the IR after each pass, to standard error",
        "--time-passes": "print the time of each pass, to standard error",
        "--print-op-generic": "print ops in the generic form",
        "--print-debuginfo": "print the source location of each op",
    }.items():
        add(flag, action="store_true", help=purpose)
    return parser


def _summary(module_pass: type[ModulePass]) -> str:
    return " ".join((inspect.getdoc(module_pass) or "").partition("\n\n")[0].split())


def _run(options: argparse.Namespace) -> None:
    passes = _parse_pipeline(options.pass_pipeline)
    name = "<stdin>" if options.input == "-" else options.input
    data = sys.stdin.buffer.read() if options.input == "-" else Path(name).read_bytes()
    try:
        text = re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise KinaError(f"{name} is not UTF-8 text") from None
    parts = _split(text) if options.split_input_file else [text]
    output = f"{SEPARATOR}\n".join(_transform(part, name, passes, options) for part in parts)
    if options.output in (None, "-"):
        sys.stdout.write(output)
    else:
        write_all_atomically({Path(options.output): output.encode()})


def _parse_pipeline(spelling: str) -> tuple[ModulePass, ...]:
    anchored = re.fullmatch(r"\s*builtin\.module\s*\((.*)\)\s*", spelling, re.DOTALL)
    names = re.sub(r"\s*,\s*", ",", anchored[1] if anchored else spelling).strip()
    available: dict[str, Callable[[], type[ModulePass]]] = {
        each.name: lambda each=each: each for each in _PASSES
    }
    try:
        return PassPipeline.parse_spec(available, names).passes
    except Exception as error:  # xDSL reports a bad pipeline with several unrelated classes.
        raise KinaError(f"bad pass pipeline: {error}\n`kina-opt --help` lists the passes") from None


def _split(text: str) -> Iterator[str]:
    """The parts of `text`, each after enough blank lines to keep its line numbers."""
    lines = 0
    for part in re.split(rf"^{SEPARATOR}[ \t]*$", text, flags=re.MULTILINE):
        yield "\n" * lines + part
        lines += part.count("\n")


def _transform(
    text: str, name: str, passes: Sequence[ModulePass], options: argparse.Namespace
) -> str:
    context = new_context()
    try:
        if not re.search(r"^[ \t]*(?!//)\S", text, flags=re.MULTILINE):
            raise KinaError(f"{name} has no IR")
        module = Parser(context, text, name).parse_module()
        _check_version(module)
        module.verify()
        for module_pass in passes:
            _apply(module_pass, context, module, options)
    except (ParseError, DiagnosticException, KinaError) as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", [])]).rstrip()
        if options.verify_diagnostics:
            return message + "\n"
        raise KinaError(message) from None
    return _print(module, options)


def _check_version(module: ModuleOp) -> None:
    version = module.attributes.get(VERSION_ATTRIBUTE)
    if version is None:
        return
    if not isinstance(version, IntegerAttr):
        raise KinaError(f"`{VERSION_ATTRIBUTE}` must be an integer")
    if version.value.data > FORMAT_VERSION:
        raise KinaError(
            f"this IR is of version {version.value.data} of the kina dialect, and this Kina reads "
            f"up to version {FORMAT_VERSION}: upgrade Kina"
        )


def _apply(
    module_pass: ModulePass, context: Context, module: ModuleOp, options: argparse.Namespace
) -> None:
    start = time.perf_counter()
    try:
        module_pass.apply(context, module)
    except (DiagnosticException, KinaError):
        raise
    except Exception as error:
        raise KinaError(
            f"{module_pass.name} failed on this IR with {type(error).__name__}: {error}\n"
            "help: it may need passes that `kina-opt --help` lists before it. "
            "If those have run, this is a fault of Kina"
        ) from None
    if options.time_passes:
        print(f"{time.perf_counter() - start:9.4f} s  {module_pass.name}", file=sys.stderr)
    if options.print_ir_after_all:
        print(f"// IR after {module_pass.name}\n{_print(module, options)}", file=sys.stderr)
    module.verify()


def _print(module: ModuleOp, options: argparse.Namespace) -> str:
    stream = io.StringIO()
    printer = Printer(
        stream,
        print_generic_format=options.print_op_generic,
        print_debuginfo=options.print_debuginfo,
    )
    printer.print_op(module)
    return stream.getvalue() + "\n"
