"""The upstream tools, from MLIR text and C to a library. Every flag that they get is here."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kina.backend import cache
from kina.backend.toolchain import (
    INSTALL_HELP,
    ToolError,
    find_c_compiler,
    find_toolchain,
    identity_of,
    run_tool,
)
from kina.errors import CompileError
from kina.signature import Status
from kina.targets.cpu import gemm, processors
from kina.targets.cuda.description import DEFAULT_ARCHITECTURE

if TYPE_CHECKING:
    from kina.targets.cuda.program import DeviceCode

_PACKAGE = Path(__file__).parents[1]
C_FILES = {path.name: path for path in sorted(_PACKAGE.rglob("*.[ch]"))}
"""The support code of every target, whose files include each other by name alone."""
INCLUDES = tuple(dict.fromkeys(f"-I{path.parent}" for path in C_FILES.values()))

LibraryKind = Literal["shared", "object", "archive"]

# A program's kernels come vectorised and unrolled, and LLVM's attempts at more only cost time.
_PROGRAM_OPT = ("-O2", "-vectorize-loops=false", "-vectorize-slp=false", "-disable-loop-unrolling")
_GEMM_OPT = ("-O3",)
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

# These run before the processor has been checked, or as the library is loaded or closed.
_BASELINE_SOURCES = ("entry", "workspace", "python", "pool")
_DEVICE_SOURCES = ("device", "device_context", "device_queue")
_TUNED_SOURCES = ("launch",)


class NativeBuild:
    """One build's files, in `folder`. Support code is made on `executor` while Python works."""

    def __init__(
        self,
        cpu: str,
        folder: Path,
        executor: Executor,
        gpu_arch: str | None = DEFAULT_ARCHITECTURE,
    ) -> None:
        architecture = processors.architecture_of(cpu)
        self._toolchain = find_toolchain()
        self._toolchain.check_version()
        self.target = processors.find_target(cpu, self._toolchain)
        self.gpu_arch = gpu_arch
        self._architecture = architecture
        self._llvm_flags = processors.llvm_flags(self.target, self._toolchain)
        self._folder = folder
        self._executor = executor
        self._objects: dict[str, Future[None]] = {}

    def start_support(self, product_types: Iterable[str], extra: Iterable[str] = ()) -> list[str]:
        """Starts whichever of the support objects is not under way, and names them all."""
        jobs: dict[str, tuple[Callable[..., None], *tuple[str, ...]]] = {}
        for variant in gemm.kernel_variants(product_types):
            jobs[f"kernels_{variant}"] = (self._gemm_kernels, variant)
        for name, source, flags in gemm.c_objects(self.target, product_types):
            jobs[name] = (self._support, source, *flags)
        for source in *_BASELINE_SOURCES, *_TUNED_SOURCES, *sorted(extra):
            jobs[source] = (self._support, source)
        for name, (job, *arguments) in jobs.items():
            if name not in self._objects:
                self._objects[name] = self._executor.submit(job, name, *arguments)
        return list(jobs)

    def llvm_text(self, mlir: str, pipeline: str) -> str:
        self._optimise("program", mlir, pipeline, (*_PROGRAM_OPT, "-S"))
        return (self._folder / "program.opt").read_text("utf-8")

    def assembly(self, mlir: str, pipeline: str) -> str:
        self._optimise("program", mlir, pipeline, _PROGRAM_OPT)
        return self._llvm("llc", *_LLC, *self._llvm_flags, "program.opt", "-o", "-")

    def ptx(self, device: "DeviceCode") -> str:
        return device.ptx(self._toolchain, self._folder)

    def library(
        self,
        kind: LibraryKind,
        *,
        mlir: str,
        pipeline: str,
        table: str,
        product_types: Iterable[str],
        support: Iterable[str],
        public: Sequence[str],
        device: "DeviceCode | None",
    ) -> bytes:
        """Links the program, the C of its `table`, and the support code."""
        names = self.start_support(product_types, support)
        if device:
            names += [*_DEVICE_SOURCES, "device_program"]
            for source in _DEVICE_SOURCES:
                self._objects[source] = self._executor.submit(self._support, source, source)
            self._objects["device_program"] = self._executor.submit(self._device_program, device)
        (self._folder / "table.c").write_text(table, "utf-8")
        self._objects["table"] = self._executor.submit(self._table, "table.c")
        self._compile_mlir("program", mlir, pipeline, _PROGRAM_OPT)
        for name in "table", *names:
            self._objects[name].result()
        objects = [f"{name}.o" for name in ("program", "table", *names)]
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

    def _device_program(self, device: "DeviceCode") -> None:
        self._table(device.write_source(self._toolchain, self._folder).name)

    def _table(self, source: str) -> None:
        flags = processors.c_flags(self.target, baseline=True)
        self._cc(*_CC, *flags, "-O0", *INCLUDES, "-c", source)

    def _support(self, name: str, source: str, *extra_flags: str) -> None:
        defines = gemm.c_defines(self.target) | {f"KINA_{code.name}": code.value for code in Status}
        flags = [
            *_CC,
            "-O2",
            *processors.c_flags(
                self.target, baseline=source in _BASELINE_SOURCES + _DEVICE_SOURCES
            ),
            *(f"-D{macro}={value}" for macro, value in defines.items()),
            *extra_flags,
        ]
        path = C_FILES[f"{source}.c"]
        texts = [f.read_bytes() for f in C_FILES.values() if f == path or f.suffix == ".h"]
        compiler = find_c_compiler(self._architecture)
        key = cache.key_of(compiler, identity_of(compiler[0]), flags, texts)
        command = (*flags, *INCLUDES, "-c", str(path), "-o", f"{name}.o")
        self._cached_object(name, key, lambda: self._cc(*command))

    def _gemm_kernels(self, name: str, variant: str) -> None:
        extensions = gemm.EXTENSION_FLAGS.get(variant, ())
        recipe = (gemm.kernels_mlir(self.target, variant), gemm.TO_LLVM, _GEMM_OPT, extensions)
        key = cache.key_of(self._toolchain.identity(), self._llvm_flags, _LLC, recipe)
        self._cached_object(name, key, lambda: self._compile_mlir(name, *recipe))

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
        self._optimise(name, mlir, pipeline, flags)
        machine = *self._llvm_flags, *extensions
        self._llvm("llc", *_LLC, *machine, "-filetype=obj", f"{name}.opt", f"-o={name}.o")

    def _optimise(self, name: str, mlir: str, pipeline: str, flags: Sequence[str]) -> None:
        source, lowered, translated = f"{name}.mlir", f"{name}.mlirbc", f"{name}.ll"
        (self._folder / source).write_text(mlir, "utf-8")
        self._llvm(
            "mlir-opt", source, f"--pass-pipeline={pipeline}", "--emit-bytecode", "-o", lowered
        )
        self._llvm("mlir-translate", "--mlir-to-llvmir", lowered, "-o", translated)
        self._llvm("opt", *flags, *self._llvm_flags, translated, "-o", f"{name}.opt")

    def _llvm(self, tool: str, *arguments: str) -> str:
        return run_tool([self._toolchain.tools[tool], *arguments], self._folder)

    def _cc(self, *arguments: str) -> None:
        try:
            run_tool([*find_c_compiler(self._architecture), *arguments], self._folder)
        except ToolError as error:
            if ".h: No such file" not in str(error) and ".h' file not found" not in str(error):
                raise
            raise CompileError(f"error: a C header is missing: {error}{INSTALL_HELP}") from None
