"""`kinac`: checks, builds or runs a program."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import kina
from kina.backend.c_names import check_prefix, lost_characters
from kina.backend.header import is_generated
from kina.backend.native import LibraryKind
from kina.compiler.cached import load_cached
from kina.compiler.request import Request
from kina.errors import KinaError
from kina.files import write_all_atomically
from kina.runtime.trees import Structure
from kina.targets.cpu.processors import CPUS
from kina.targets.cuda.description import ARCHITECTURES, DEFAULT_ARCHITECTURE, NATIVE
from kina.tools import data_files
from kina.tools.command import STANDARD_INPUT, parse_number, read_source, run_command

_KINDS: dict[str, LibraryKind] = {".so": "shared", ".o": "object", ".a": "archive"}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _argument_parser()
    options = parser.parse_args(
        _with_source_attached(sys.argv[1:] if arguments is None else arguments)
    )
    options.file = options.files[0] if options.files else None
    _check_usage(parser, options)
    if options.format:
        from kina.tools.formatting import format_files

        return format_files(options.files, check=options.check)
    return run_command("kinac", lambda: _act(options))


def _with_source_attached(arguments: Sequence[str]) -> list[str]:
    """argparse would take the source in `-e -x` for an option."""
    words = list(arguments)
    if "-e" in words[:-1] and words[(at := words.index("-e")) + 1].startswith("-"):
        words[at : at + 2] = [f"-e{words[at + 1]}"]
    return words


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kinac",
        usage="%(prog)s file (-o FILE | --check | --emit STAGE | --run) [options]; -h lists all",
        description="Check, build or run a Kina program.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="file",
        help="a .kina, .sexp or .mlir file, or - for standard input",
    )
    add("-e", dest="expression", metavar="SOURCE", help="the program itself, in place of a file")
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
    add(
        "--export",
        action="append",
        default=[],
        metavar="A,B",
        help="build only these functions; NAME=f<2,3> is an instance of a generic one",
    )
    add(
        "--bind",
        action="append",
        type=_binding,
        default=[],
        metavar="F:A,B",
        help="have the export F take a handle, made once from its parameters A and B",
    )
    add(
        "--like",
        action="append",
        type=_parameter_and_file,
        default=[],
        metavar="NAME=FILE",
        help="give a parameter with no type that of the tree in a weights file",
    )
    add("--placement", choices=["host", "device"], default="host", help="where none is written")

    add = parser.add_argument_group("the library").add_argument
    add("--prefix", help="of the C names (default: the name of the source file)")
    add("--cpu", choices=CPUS, default="native", help="what to build for (default: native)")
    add(
        "--gpu-arch",
        choices=[*ARCHITECTURES, NATIVE],
        default=DEFAULT_ARCHITECTURE,
        help="the oldest GPU to build for; with an a, the only one (default: %(default)s)",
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


def _binding(word: str) -> tuple[str, list[str]]:
    function, _, names = word.partition(":")
    parameters = names.replace(",", " ").split()
    if not function.strip() or not parameters:
        raise argparse.ArgumentTypeError(f"expected EXPORT:PARAMETER, but got {word!r}")
    return function.strip(), parameters


def _parameter_and_file(word: str) -> tuple[str, Path]:
    name, _, file = word.partition("=")
    if not name or not file:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, but got {word!r}")
    return name, Path(file)


def _check_usage(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    output: Path | None = options.output
    has_action = options.emit or options.report or options.run or options.doctor
    builds = not (has_action or options.check or options.format)
    has_text = options.expression is not None
    faults = {
        "name a .kina, .sexp or .mlir file": not (options.file or has_text or options.doctor),
        "-e takes the place of a file, and does not go with --format": has_text
        and (options.file or options.format),
        "only --format takes several files": len(options.files) > 1 and not options.format,
        "--format goes only with --check": options.format and (has_action or output),
        "--entry, --input and --interpret need --run": not options.run
        and (options.entry or options.input or options.interpret),
        "say what to do: -o FILE, --check, --emit STAGE or --run": builds and output is None,
        "a library's name ends in .so, .o or .a": builds and output and not _kind(output),
        "--check writes no file, so it takes no -o": options.check and output,
        "-MF needs -o, and does not go with --run": options.dependencies
        and (options.run or not output),
        "--format and --emit sexp take source, and not IR": (
            options.format or options.emit == "sexp"
        )
        and any(file.suffix.lower() == ".mlir" for file in options.files),
        "--bind does not go with --run, which calls only once": options.bind and options.run,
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
    exports = [export for text in options.export for export in _split_exports(text)]
    if options.entry:
        exports = _naming(options.entry, exports)
    source, name = _source(options)
    request = Request(
        source,
        dict(options.defines),
        tuple(exports) if options.entry or options.export else None,
        options.placement,
        options.cpu,
        options.profile,
        options.gpu_arch,
        bound=tuple((function, tuple(names)) for function, names in options.bind),
        trap_nan=options.trap_nan,
        text_name=name,
        like=tuple((name, data_files.read_type(file)) for name, file in options.like),
    )
    if options.run:
        _run(request, options)
    else:
        _compile(request, options)


def _source(options: argparse.Namespace) -> tuple[Path | str, str]:
    """A file, or else the text and its name. A pipe can be read only once, so it becomes text."""
    file: Path | None = options.file
    if file is None:
        return options.expression, "<command line>"
    if file != STANDARD_INPUT and (file.is_file() or not file.exists()):
        return file, str(file)
    source = read_source(file)
    return source.text, source.name


def _split_exports(text: str) -> list[str]:
    """Cuts a list at its commas and spaces, but for those in `<...>` or around `=`."""
    exports, depth = [""], 0
    for character in re.sub(r"\s*([=<])\s*", r"\1", text):
        depth += (character == "<") - (character == ">")
        if depth <= 0 and (character == "," or character.isspace()):
            exports.append("")
        else:
            exports[-1] += character
    return [export for export in exports if export]


def _naming(name: str, exports: Sequence[str]) -> list[str]:
    """The instances among `exports` that are called `name`, or else that name."""
    return [export for export in exports if export.startswith(f"{name}=")] or [name]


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
            kind, prefix = _kind(output) or "shared", _prefix(request, options)
            built = compilation.build(kind, prefix, with_loader=True)
            header = Path(_without_version(output)).with_suffix(".h")
            if header.is_file() and not is_generated(header.read_bytes()):
                raise KinaError(f"{header} is not a header of kinac's, and will not be overwritten")
            files = {output: built.binary, header: built.header.encode()}
    sources = [source.path for source in compilation.files if source.path is not None]
    weights: list[Path] = [file for _, file in options.like]
    if options.dependencies:
        if os.path.realpath(options.dependencies) in map(os.path.realpath, files):
            raise KinaError(f"-MF names {options.dependencies}, which is another of the outputs")
        entry = [request.source] if isinstance(request.source, Path) else []
        imports = [route for route in compilation.routes if route not in entry]
        files[options.dependencies] = _make_rules(list(files), entry, imports + weights)
    for path in files:
        if path.exists() and any(path.samefile(source) for source in sources + weights):
            raise KinaError(f"{path} is a source of the program, and will not be overwritten")
    write_all_atomically(files)


def _prefix(request: Request, options: argparse.Namespace) -> str:
    if options.prefix:
        return options.prefix
    if isinstance(request.source, Path):
        prefix = request.source.stem
    else:
        prefix = Path(_without_version(options.output)).stem.removeprefix("lib")
    if lost := lost_characters(prefix):
        print(
            f"kinac: warning: C names cannot hold {lost!r} of {prefix!r}, so they may clash with "
            "another library's; choose their start with --prefix",
            file=sys.stderr,
        )
    return prefix


def _make_rules(outputs: Sequence[Path], entry: Sequence[Path], imports: Sequence[Path]) -> bytes:
    # An import has an empty rule, so that make goes on when one has been removed.
    rules = [f"{_for_make(outputs)}: {_for_make([*entry, *imports])}"]
    rules += [f"{_for_make([path])}:" for path in imports]
    return os.fsencode("\n".join(rules) + "\n")


def _for_make(paths: Sequence[Path]) -> str:
    """A character that no escape makes plain in every part of a rule is matched by a wildcard."""
    names = (re.sub(r"[\0-\x1f;|=%*\[\\]|^~|[)&]$", "?", str(path)) for path in paths)
    return " ".join(re.sub(r"([ #:])", r"\\\1", name).replace("$", "$$") for name in names)


def _run(request: Request, options: argparse.Namespace) -> None:
    from kina.compiler.stages import compiling

    with compiling(request) as compilation:
        exports = {export.name: export for export in compilation.exports()}
        if "main" not in exports and len(exports) != 1:
            choices = (
                f"choose with --entry among {', '.join(exports)}" if exports else "nor any export"
            )
            raise KinaError(f"{request.name} has no final expression to run, {choices}")
        export = exports.get("main") or next(iter(exports.values()))
        inputs, sizes = data_files.read_inputs(export, options.input)
        only = request._replace(exports=tuple(_naming(export.name, request.exports or ())))
        function = (compilation.evaluated() if options.interpret else load_cached(only))[
            export.name
        ]
        types = Structure(tuple(function.parameters.values()))
        tensors = zip(inputs, types.leaves, strict=True)
        placed = (kina.to_device(x) if t.placement == "device" else x for x, t in tensors)
        results = Structure(kina.to_host(function(*types.unflatten(placed)))).leaves
    if options.output:
        data_files.write_results(options.output, export, results)
    else:
        sys.stdout.write(data_files.format_results(export.at(sizes), results))


if __name__ == "__main__":
    sys.exit(main())
