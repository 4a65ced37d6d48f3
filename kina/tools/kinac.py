"""`kinac`: checks, builds or runs a program."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import kina
from kina.backend.c_names import check_prefix
from kina.backend.header import is_generated
from kina.backend.native import LibraryKind
from kina.compiler.cached import load_cached
from kina.compiler.request import Request
from kina.errors import KinaError
from kina.files import write_all_atomically
from kina.runtime.arrays import Array
from kina.runtime.trees import flatten, unflatten
from kina.targets.cpu.processors import CPUS
from kina.targets.cuda.description import ARCHITECTURES, DEFAULT_ARCHITECTURE
from kina.tools import data_files
from kina.tools.command import parse_number, run_command

_KINDS: dict[str, LibraryKind] = {".so": "shared", ".o": "object", ".a": "archive"}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _argument_parser()
    options = parser.parse_args(arguments)
    options.file = options.files[0] if options.files else None
    _check_usage(parser, options)
    if options.format:
        from kina.tools.formatting import format_files

        return format_files(options.files, check=options.check)
    return run_command("kinac", lambda: _act(options))


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kinac",
        usage="%(prog)s file (-o FILE | --check | --emit STAGE | --run) [options]; -h lists all",
        description="Check, build or run a Kina program.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="file", help="a .kina or .sexp file")
    add("--format", action="store_true", help="format the files; with --check, change none")
    add("-o", dest="output", type=Path, metavar="FILE", help="a .so, .o or .a, with its .h")
    add("--version", action="version", version=f"kinac {kina.__version__}")

    add = (
        parser.add_argument_group("instead of building").add_mutually_exclusive_group().add_argument
    )
    add("--check", action="store_true", help="only report errors")
    add("--emit", choices=["kina", "linalg", "llvm", "asm", "ptx", "sexp"], help="print a stage")
    add("--report", action="store_true", help="print the kernels and the planned memory")
    add("--run", action="store_true", help="print the results, or save them with -o")
    add("--doctor", action="store_true", help="say what toolchain there is, and try it")

    add = parser.add_argument_group("the program").add_argument
    add(
        "-D",
        dest="defines",
        action="append",
        type=_define,
        default=[],
        metavar="NAME=NUMBER",
        help="replace a top-level number",
    )
    add("--export", action="append", default=[], metavar="A,B", help="build only these functions")
    add("--placement", choices=["host", "device"], default="host", help="where none is written")

    add = parser.add_argument_group("the library").add_argument
    add("--prefix", help="of the C names (default: the name of the source file)")
    add("--cpu", choices=CPUS, default="native", help="what to build for (default: native)")
    add(
        "--gpu-arch",
        choices=ARCHITECTURES,
        default=DEFAULT_ARCHITECTURE,
        help=f"the oldest GPU to build for (default: {DEFAULT_ARCHITECTURE})",
    )
    add("--profile", action="store_true", help="time each kernel, and report as the program ends")
    add("-MF", dest="dependencies", type=Path, metavar="FILE", help="write a rule for make")

    add = parser.add_argument_group("with --run").add_argument
    add("--entry", metavar="NAME", help="the function to run (default: main, or the only one)")
    add(
        "--input",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a number that fills the tensor, or a .npy, .npz or safetensors file",
    )
    add("--interpret", action="store_true", help="use the reference evaluator, and build nothing")
    add("--trap-nan", action="store_true", help="with --interpret: stop where a NaN is first made")
    return parser


def _define(word: str) -> tuple[str, int | float]:
    name, _, text = word.partition("=")
    number = parse_number(text)
    if not name or number is None:
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, but got {word!r}")
    return name, number


def _check_usage(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    output: Path | None = options.output
    has_action = options.emit or options.report or options.run or options.doctor
    builds = not (has_action or options.check or options.format)
    faults = {
        "name a .kina or .sexp file": options.file is None and not options.doctor,
        "only --format takes several files": len(options.files) > 1 and not options.format,
        "--format goes only with --check": options.format and (has_action or output),
        "--entry, --input and --interpret need --run": not options.run
        and (options.entry or options.input or options.interpret),
        "say what to do: -o FILE, --check, --emit STAGE or --run": builds and output is None,
        "a library's name ends in .so, .o or .a": builds and output and not _kind(output),
        "--check writes no file, so it takes no -o": options.check and output,
        "-MF needs -o, and does not go with --run": options.dependencies
        and (options.run or not output),
        "--trap-nan needs --interpret": options.trap_nan and not options.interpret,
        "--interpret builds nothing to --profile": options.profile and options.interpret,
        "with --run, -o names a .npy, .npz or .safetensors file": options.run
        and output
        and output.suffix not in data_files.RESULT_SUFFIXES,
    }
    for message, is_at_fault in faults.items():
        if is_at_fault:
            parser.error(message)


def _kind(output: Path) -> LibraryKind | None:
    return _KINDS.get(Path(_without_version(output)).suffix)


def _without_version(output: Path) -> str:
    return re.sub(r"(?<=\.so)(\.\d+)+$", "", str(output))


def _act(options: argparse.Namespace) -> None:
    if options.doctor:
        from kina.tools.doctor import examine

        examine(options.cpu)
        return
    names = [options.entry] if options.entry else ",".join(options.export).replace(",", " ").split()
    exports = tuple(names) if options.entry or options.export else None
    request = Request(
        options.file,
        dict(options.defines),
        exports,
        options.placement,
        options.cpu,
        options.profile,
        options.gpu_arch,
    )
    if options.run:
        _run(request, options)
    else:
        _compile(request, options)


def _compile(request: Request, options: argparse.Namespace) -> None:
    from kina.compiler.stages import compiling

    output: Path | None = options.output
    if options.prefix is not None:
        check_prefix(options.prefix)
    with compiling(request) as compilation:
        if options.check:
            compilation.check()
            return
        if options.emit or options.report:
            text = compilation.emit(options.emit) if options.emit else compilation.report()
            if output is None or output == Path("-"):
                sys.stdout.write(text)
                return
            files = {output: text.encode()}
        else:
            assert output is not None
            built = compilation.build(
                _kind(output) or "shared", options.prefix or options.file.stem
            )
            header = Path(_without_version(output)).with_suffix(".h")
            if header.is_file() and not is_generated(header.read_bytes()):
                raise KinaError(f"{header} is not a header of kinac's, and will not be overwritten")
            files = {output: built.binary, header: built.header.encode()}
    sources = [source.path for source in compilation.files if source.path is not None]
    if options.dependencies:
        if os.path.realpath(options.dependencies) in map(os.path.realpath, files):
            raise KinaError(f"-MF names {options.dependencies}, which is another of the outputs")
        read = dict.fromkeys([options.file, *compilation.routes])
        files[options.dependencies] = _make_rules(list(files), list(read))
    for path in files:
        if path.exists() and any(path.samefile(source) for source in sources):
            raise KinaError(f"{path} is a source of the program, and will not be overwritten")
    write_all_atomically(files)


def _make_rules(outputs: Sequence[Path], sources: Sequence[Path]) -> bytes:
    def escaped(paths: Sequence[Path]) -> str:
        return " ".join(re.sub(r"([ #:])", r"\\\1", str(path)).replace("$", "$$") for path in paths)

    # An import has an empty rule, so that make goes on when one has been removed.
    rules = [f"{escaped(outputs)}: {escaped(sources)}", *(f"{escaped([s])}:" for s in sources[1:])]
    return os.fsencode("\n".join(rules) + "\n")


def _run(request: Request, options: argparse.Namespace) -> None:
    from kina.compiler.stages import compiling

    with compiling(request) as compilation:
        exports = {export.name: export for export in compilation.exports()}
        if "main" not in exports and len(exports) != 1:
            choices = (
                f"choose with --entry among {', '.join(exports)}" if exports else "nor any export"
            )
            raise KinaError(f"{options.file} has no final expression to run, {choices}")
        export = exports.get("main") or next(iter(exports.values()))
        inputs = data_files.read_inputs(export, options.input)
        if options.interpret:
            results = compilation.interpret(export.name, inputs, trap_nan=options.trap_nan)
        else:
            function = load_cached(request._replace(exports=(export.name,)))[export.name]
            leaves = zip(inputs, export.parameter_leaves, strict=True)
            placed = (kina.to_device(x) if t.placement == "device" else x for x, (_, t) in leaves)
            arguments = unflatten(tuple(export.parameters.values()), placed)
            results: list[Array] = []
            flatten(kina.to_host(function(*arguments)), export.result, "result", results)
    if options.output:
        data_files.write_results(options.output, export, results)
    else:
        sys.stdout.write(data_files.format_results(export, results))


if __name__ == "__main__":
    sys.exit(main())
