"""`kina-opt`: xDSL's driver, with MLIR's syntax for pipelines and expected errors."""

import argparse
import inspect
import io
import sys
import time
import traceback
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.universe import Universe
from xdsl.utils.exceptions import DiagnosticException
from xdsl.xdsl_opt_main import xDSLOptMain

import kina
from kina.compiler.pipeline import all_passes
from kina.dialects import upstream
from kina.dialects.parsing import locating_errors, parse_module
from kina.errors import CompileError, KinaError
from kina.files import write_all_atomically
from kina.tools.command import run_command
from kina.tools.expected_errors import check_expected_errors
from kina.tools.pipelines import Step, parse_pipeline, with_flags_as_pipelines


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    return run_command("kina-opt", lambda: KinaOpt(words).run())


class _Output(io.StringIO):
    def close(self) -> None:
        """The driver closes its output, which is read after that."""


class KinaOpt(xDSLOptMain):
    version_format = f"kina-opt {kina.__version__}, on xDSL {{xdsl_version}}"

    def __init__(self, words: Sequence[str]) -> None:
        try:
            passes = Universe.get_multiverse().all_passes
        except Exception as error:
            raise KinaError(f"cannot load a plugin of xDSL: {_with_origin(error)}") from None
        description = "Run passes on IR, such as the output of `kinac --emit kina`."
        super().__init__(description, with_flags_as_pipelines(words, passes))
        for name in upstream.MISSING:
            self.ctx.load_op(upstream.stand_in(name))
        self._text, self._output, self._errors = "", _Output(), list[CompileError]()

    def register_all_dialects(self) -> None:
        dialects = Universe.get_multiverse().all_dialects | {"tensor": lambda: upstream.TENSOR}
        for name, load in dialects.items():
            self.ctx.register_dialect(name, load)

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        add = arg_parser.add_argument
        add("--pass-pipeline", action="append", default=[], help="as -p; --NAME runs one pass")
        add("--print-ir-after-all", action="store_true", dest="print_between_passes")
        summaries = {
            each.name: (inspect.getdoc(each) or "").split("\n")[0] for each in all_passes()
        }
        listing = [f"  {name:29} {summary}" for name, summary in summaries.items()]
        arg_parser.prog, arg_parser.epilog = "kina-opt", "\n".join(["Kina's passes:", *listing])
        arg_parser.formatter_class = argparse.RawDescriptionHelpFormatter

    def setup_pipeline(self) -> None:
        if self.args.passes and self.args.pass_pipeline:
            raise KinaError("-p does not go with --pass-pipeline, or with a pass as a flag")
        pipelines = self.args.pass_pipeline or [self.args.passes]
        self._steps = parse_pipeline(",".join(pipelines), self.available_passes)

    def run(self) -> None:
        super().run()
        if self.args.verify_diagnostics:
            check_expected_errors(self._text, self.get_input_name(), self._errors)
        if self.args.output_file not in (None, "-"):
            write_all_atomically({Path(self.args.output_file): self._output.getvalue().encode()})

    def get_input_name(self) -> str:
        return "<stdin>" if self.args.input_file in (None, "-") else self.args.input_file

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        name = self.get_input_name()
        data = sys.stdin.buffer.read() if name == "<stdin>" else Path(name).read_bytes()
        try:
            self._text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        except UnicodeDecodeError:
            raise KinaError(f"{name} is not UTF-8 text") from None
        return io.BytesIO(self._text.encode()), "mlir"

    def prepare_output(self) -> IO[str]:
        return sys.stdout if self.args.output_file in (None, "-") else self._output

    def parse_chunk(self, chunk: IO[bytes], file_extension: str, start_offset: int = 0) -> ModuleOp:
        with self._reporting("parsing"):
            text = "\n" * start_offset + chunk.read().decode()
            module = parse_module(self.ctx, text, self.get_input_name())
            self._verify(module)
            return module

    def apply_passes(self, prog: ModuleOp) -> None:
        for step in self._steps:
            with self._reporting(step.module_pass.name):
                self._apply(step, prog)

    def _apply(self, step: Step, module: ModuleOp) -> None:
        name, start = step.module_pass.name, time.perf_counter()
        step.apply(self.ctx, module)
        if self.args.time_passes:
            print(f"{time.perf_counter() - start:9.4f} s  {name}", file=sys.stderr)
        if self.args.print_between_passes:
            print(f"// IR after {name}\n{self.output_resulting_program(module)}", file=sys.stderr)
        self._verify(module)

    def _verify(self, module: ModuleOp) -> None:
        if not self.args.disable_verify:
            module.verify()

    @contextmanager
    def _reporting(self, stage: str) -> Generator[None]:
        """With `--verify-diagnostics`, the driver prints an error and goes on to the next part."""
        try:
            with locating_errors():
                yield
        except CompileError as error:
            if not (self.args.verify_diagnostics or self.args.parsing_diagnostics):
                raise
            self._errors.append(error)
            raise DiagnosticException(str(error)) from None
        except KinaError:
            raise
        except Exception as error:
            raise KinaError(
                f"{stage} failed on this IR with {_with_origin(error)}\n"
                "help: a pass of Kina's may need those that `kina-opt --help` lists before it"
            ) from None


def _with_origin(error: Exception) -> str:
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error}, at {origin.filename}:{origin.lineno}"
