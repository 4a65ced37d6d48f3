"""The upstream tools, from MLIR text and C to a library. Every flag that they get is here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Literal, NamedTuple

from kina.backend import cache
from kina.backend.toolchain import (
    INSTALL_HELP,
    Toolchain,
    ToolError,
    find_c_compiler,
    identity_of,
    run_pipeline,
    run_tool,
)
from kina.errors import CompileError
from kina.signature import C_DEFINES

_PACKAGE = Path(__file__).parents[1]
C_FILES = {path.name: path for path in sorted(_PACKAGE.rglob("*.[ch]"))}
"""The support code of every target, whose files include each other by name alone."""
INCLUDES = tuple(dict.fromkeys(f"-I{path.parent}" for path in C_FILES.values()))

LibraryKind = Literal["shared", "object", "archive"]

# Kernels come vectorised and unrolled, and LLVM's attempts at more only cost time.
_LOOPS_AS_WRITTEN = ("-vectorize-loops=false", "-disable-loop-unrolling")
# Once it is internal, a kernel that is inlined into its entry is not compiled a second time.
_PROGRAM_OPT = (
    "-passes=internalize,default<O2>",
    "-internalize-public-api-list=kina_body_*",
    "-vectorize-slp=false",
    *_LOOPS_AS_WRITTEN,
)
_SUPPORT_OPT = ("-O3", "-interleave-loops=false", *_LOOPS_AS_WRITTEN)
# `on` fuses only where the IR asks for it, never a separate product and sum.
_LLC = ("-O2", "-relocation-model=pic", "-fp-contract=on")
_CC = (
    "-std=gnu11",
    "-fPIC",
    "-fno-semantic-interposition",
    "-pthread",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
)
_LINK_SHARED = ("-shared", "-pthread", "-static-libgcc", "-Wl,-z,defs,-z,noexecstack,--as-needed")


class Machine(NamedTuple):
    """What the tools are told of the processor that will run the library."""

    architecture: str
    llvm_flags: Sequence[str]
    c_flags: Sequence[str]
    baseline_c_flags: Sequence[str]
    defines: Mapping[str, int | str]
    tables: str
    """The text of `tables.h`."""


class CObject(NamedTuple):
    """One of `C_FILES`, without its suffix, compiled with these extra flags."""

    name: str
    source: str
    flags: tuple[str, ...] = ()
    is_baseline: bool = False
    """Whether it may run before the processor is checked, or as the library loads or closes."""

    @staticmethod
    def of(source: str, is_baseline: bool = False) -> "CObject":
        return CObject(source, source, (), is_baseline)


class MlirObject(NamedTuple):
    """Generated support code, whose text depends only on its name and the processor."""

    name: str
    text: Callable[[], str]
    pipeline: str
    extensions: tuple[str, ...]
    """More flags for `llc`, for code that runs only where a check has found those features."""


ENTRY_OBJECTS = [
    CObject.of(name, is_baseline=True)
    for name in ("entry", "sizes", "workspace", "memory_limit", "python")
]
"""The way into every library."""


class NativeBuild:
    """One build's files, in `folder`. Support code is made on `executor` while Python works."""

    def __init__(self, toolchain: Toolchain, machine: Machine, folder: Path, executor: Executor):
        self._toolchain, self._machine = toolchain, machine
        self._llvm_flags = machine.llvm_flags
        self._folder, self._executor = folder, executor
        self._objects: dict[str, Future[None]] = {}
        (folder / "tables.h").write_text(machine.tables, "utf-8")

    def start(self, objects: Iterable[CObject | MlirObject]) -> list[str]:
        """Starts whichever of them is not under way, and names them all."""
        wanted = {each.name: each for each in objects}
        for name, each in wanted.items():
            if name not in self._objects:
                self._objects[name] = self._executor.submit(self._support, each)
        return list(wanted)

    def start_generated(self, name: str, write: Callable[[], Path]) -> str:
        """Starts the object of some C that is this program's own, and that `write` writes."""
        flags = (*_CC, *self._machine.baseline_c_flags, "-O0", *INCLUDES)
        self._objects[name] = self._executor.submit(
            lambda: self._cc(*flags, "-c", write().name, "-o", f"{name}.o")
        )
        return name

    def llvm_text(self, mlir: str, pipeline: str) -> str:
        return self._optimise("program", mlir, pipeline, (*_PROGRAM_OPT, "-S"))

    def assembly(self, mlir: str, pipeline: str) -> str:
        llc = "llc", *_LLC, *self._llvm_flags
        return self._optimise("program", mlir, pipeline, _PROGRAM_OPT, llc)

    def link(
        self,
        kind: LibraryKind,
        mlir: str,
        pipeline: str,
        started: Sequence[str],
        public: Sequence[str],
    ) -> bytes:
        """Compiles the program, and links it with those objects."""
        self._compile_mlir("program", mlir, pipeline, _PROGRAM_OPT)
        for name in started:
            self._objects[name].result()
        objects = [f"{name}.o" for name in ("program", *started)]
        if kind == "shared":
            return self._link_shared(objects, public)
        return self._link_static([name for name in objects if name != "python.o"], public, kind)

    def _link_shared(self, objects: list[str], public: Sequence[str]) -> bytes:
        listed = "".join(f'"{symbol}"; ' for symbol in public)
        (self._folder / "public.map").write_text(f"{{ global: {listed}local: *; }};\n")
        self._cc(
            *_LINK_SHARED,
            "-Wl,--version-script=public.map",
            *objects,
            "-lm",
            "-ldl",
            "-o",
            "kina.so",
        )
        return (self._folder / "kina.so").read_bytes()

    def _link_static(self, objects: list[str], public: Sequence[str], kind: LibraryKind) -> bytes:
        # As one object whose other symbols are local, it can share a program with other libraries.
        self._cc("-r", "-nostdlib", *objects, "-o", "kina.o")
        (self._folder / "public.txt").write_text("".join(f"{symbol}\n" for symbol in public))
        self._llvm("llvm-objcopy", "--keep-global-symbols=public.txt", "kina.o")
        if kind == "object":
            return (self._folder / "kina.o").read_bytes()
        self._llvm("llvm-ar", "rcsD", "kina.a", "kina.o")
        return (self._folder / "kina.a").read_bytes()

    def _support(self, wanted: CObject | MlirObject) -> None:
        if isinstance(wanted, CObject):
            return self._c_support(wanted)
        # Generating the text is slow, and a new release of Kina seldom changes it.
        source = cache.key_of(cache.compiler_identity(), self._machine, wanted.name)
        text = cache.remembered(source, lambda: wanted.text().encode()).decode()
        recipe = (text, wanted.pipeline, _SUPPORT_OPT, wanted.extensions)
        key = cache.key_of(self._toolchain.identity(), self._llvm_flags, _LLC, recipe)
        self._cached_object(wanted.name, key, lambda: self._compile_mlir(wanted.name, *recipe))

    def _c_support(self, wanted: CObject) -> None:
        machine, path = self._machine, C_FILES[f"{wanted.source}.c"]
        defines = {**machine.defines, **C_DEFINES}
        flags = [
            *_CC,
            "-O2",
            *(machine.baseline_c_flags if wanted.is_baseline else machine.c_flags),
            *(f"-D{macro}={value}" for macro, value in defines.items()),
            *wanted.flags,
        ]
        texts = [f.read_bytes() for f in C_FILES.values() if f == path or f.suffix == ".h"]
        compiler = find_c_compiler(machine.architecture)
        key = cache.key_of(compiler, identity_of(compiler[0]), flags, texts, machine.tables)
        command = (*flags, *INCLUDES, "-I.", "-c", str(path), "-o", f"{wanted.name}.o")
        self._cached_object(wanted.name, key, lambda: self._cc(*command))

    def _cached_object(self, name: str, key: str, compile_it: Callable[[], None]) -> None:
        path = self._folder / f"{name}.o"
        cached = cache.read(key)
        if cached is None:
            compile_it()
            cache.write(key, path.read_bytes())
        else:
            path.write_bytes(cached)

    def _compile_mlir(
        self,
        name: str,
        mlir: str,
        pipeline: str,
        flags: Sequence[str],
        extensions: Sequence[str] = (),
    ) -> None:
        llc = "llc", *_LLC, *self._llvm_flags, *extensions, "-filetype=obj", f"-o={name}.o"
        self._optimise(name, mlir, pipeline, flags, llc)

    def _optimise(
        self, name: str, mlir: str, pipeline: str, flags: Sequence[str], *then: Sequence[str]
    ) -> str:
        """Gives what `opt` prints, or else the tools that `then` read it."""
        (self._folder / f"{name}.mlir").write_text(mlir, "utf-8")
        # Both MLIR tools verify what they read, so the passes between them need not.
        lowering = f"--pass-pipeline={pipeline}", "--verify-each=false", "--emit-bytecode"
        commands = (
            ("mlir-opt", f"{name}.mlir", *lowering),
            ("mlir-translate", "--mlir-to-llvmir"),
            ("opt", *flags, *self._llvm_flags),
            *then,
        )
        tools = self._toolchain.tools
        return run_pipeline([(tools[tool], *rest) for tool, *rest in commands], self._folder)

    def _llvm(self, tool: str, *arguments: str) -> str:
        return run_tool([self._toolchain.tools[tool], *arguments], self._folder)

    def _cc(self, *arguments: str) -> None:
        try:
            run_tool([*find_c_compiler(self._machine.architecture), *arguments], self._folder)
        except ToolError as error:
            if ".h: No such file" not in str(error) and ".h' file not found" not in str(error):
                raise
            raise CompileError(f"error: a C header is missing: {error}{INSTALL_HELP}") from None
