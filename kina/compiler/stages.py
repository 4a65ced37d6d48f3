"""Runs the frontend, and then the back end or the interpreter."""

import gc
import os
import tempfile
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kina import frontend
from kina.backend.exports import read_exports
from kina.backend.native import LibraryKind
from kina.compiler.binding import mark_bound
from kina.compiler.build import Build, BuiltLibrary
from kina.compiler.device_sizes import require_fixed_sizes_on_device
from kina.compiler.explain import with_source
from kina.compiler.reproducer import internal_error
from kina.compiler.request import Request
from kina.dialects.kina import Placement
from kina.errors import CompileError, KinaError
from kina.runtime.library import Library
from kina.settings import verifies_passes
from kina.signature import Export
from kina.specialisation import Outline
from kina.transforms.errors import TransformError
from kina.transforms.pullback import replace_by_pullback

_BACKGROUND_TOOLS = 4
_BACKGROUND_NICENESS = 6


@contextmanager
def compiling(request: Request) -> Generator["Compilation"]:
    """Any exception in the block that is not the user's doing becomes an internal error."""
    with ExitStack() as cleanup:
        # The IR is many small objects that live to the end, and searching them costs a third.
        if gc.isenabled():
            gc.disable()
            cleanup.callback(gc.enable)
        compilation = Compilation(request, cleanup)
        try:
            yield compilation
        except TransformError as error:
            raise with_source(error, compilation.files) from None
        except (KinaError, MemoryError, OSError):
            raise
        except Exception as error:
            sources = [(source.name, source.text) for source in compilation.files]
            raise internal_error(error, request, sources, compilation.folder) from None


class Compilation:
    """One run of the compiler. The stages after the frontend use its module up."""

    def __init__(self, request: Request, cleanup: ExitStack) -> None:
        self._request = request
        self._cleanup = cleanup
        self._emitted: frontend.Emitted | None = None
        self.files: list[frontend.Source] = []
        """Every source that has been read, the entry file first."""
        self.routes: dict[Path, Path] = {}
        """From the path of each import to the file that it led to."""
        self.folder: Path | None = None
        """Where the upstream tools work."""

    def check(self) -> frontend.Emitted:
        if self._emitted is None:
            entry = self._entry()
            self._emitted = self._read_ir() if entry.is_ir else self._elaborate()
            self.files += [source for source in self._emitted.files if source != entry]
            self.routes = self._emitted.routes
            for order, (wrt, seeded) in enumerate(self._request.pullbacks):
                replace_by_pullback(self._emitted.module, wrt, seeded, order)
            mark_bound(self._emitted.module, self._request)
            if verifies_passes():
                self._emitted.module.verify()
            require_fixed_sizes_on_device(self._emitted.module)
        return self._emitted

    def outline(self) -> Outline:
        """It stands for every later build, so it depends on every file that one could import."""
        outline = self.check().outline
        if not self._entry().is_ir:
            self.routes = frontend.possible_imports(self._entry()) | self.routes
        return outline

    def _elaborate(self) -> frontend.Emitted:
        return frontend.emit_module(
            self._entry(),
            defines=self._request.defines,
            exports=self._request.exports,
            placement=Placement(f"@{self._request.placement}"),
            call=self._request.call,
            like=dict(self._request.like),
        )

    def _read_ir(self) -> frontend.Emitted:
        from kina.compiler.ir_input import read_ir

        return read_ir(self._entry(), self._request)

    def exports(self) -> list[Export]:
        return read_exports(self.check().module)

    def emit(self, stage: str) -> str:
        if stage == "sexp":
            return frontend.to_sexp(self._entry())
        module = self.check().module
        return f"{module!s}\n" if stage == "kina" else self._back_end().text(stage)

    def build(self, kind: LibraryKind, prefix: str, with_loader: bool = False) -> BuiltLibrary:
        self._require_exports()
        return self._back_end().library(kind, prefix, with_loader)

    def report(self, shapes: Sequence[Sequence[int]] = ()) -> str:
        """`shapes` are those of a call's leaves, which give the run-time sizes to report on."""
        self._require_exports()
        return self._back_end().report(shapes)

    def evaluated(self) -> Library:
        """The exports, on the reference evaluator."""
        from kina.compiler.evaluated import EvaluatedLibrary

        self._require_exports()
        return EvaluatedLibrary(self.check().module, self._request.name, self._request.trap_nan)

    def files_are_unchanged(self) -> bool:
        """Whether reading each source file again gives the text that was compiled."""
        if any(route.resolve() != file for route, file in self.routes.items()):
            return False
        try:
            return all(
                source.path.is_file() and frontend.Source.read(source.path).text == source.text
                for source in self.files
                if source.path is not None
            )
        except KinaError:
            return False

    def _require_exports(self) -> None:
        if not self.exports():
            raise CompileError(
                f"{self._entry().name}: error: there is no export to build\n"
                "help: give every parameter of a top-level function a type, or end the file with "
                "an expression. `--export f` says why `f` is not an export"
            )

    def _entry(self) -> frontend.Source:
        if not self.files:
            source = self._request.source
            if isinstance(source, str):
                self.files.append(frontend.Source(self._request.name, source, None))
            else:
                self.files.append(frontend.Source.read(source))
        return self.files[0]

    def _back_end(self) -> Build:
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kina-")))
        executor = ThreadPoolExecutor(_BACKGROUND_TOOLS, initializer=_lower_priority)
        self._cleanup.callback(executor.shutdown, cancel_futures=True)
        return Build(self.check().module, self._request, self.folder, executor)


def _lower_priority() -> None:
    """Leaves a core to the lowering, which takes longest. On Linux it affects only this thread."""
    with suppress(OSError):
        os.nice(_BACKGROUND_NICENESS)
