"""From a module of the `kina` dialect to a library with its header, or to a stage on the way."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr

from kina.backend.c_names import global_scope
from kina.backend.entry_points import entry_points_source
from kina.backend.exports import read_exports
from kina.backend.header import CInterface
from kina.backend.native import ENTRY_OBJECTS, CObject, LibraryKind, MlirObject, NativeBuild
from kina.backend.report import report_text
from kina.backend.toolchain import check_c_compiler, find_toolchain
from kina.codegen.bodies import CompiledBody
from kina.codegen.printing import to_text
from kina.compiler.loader import LOADER_OBJECTS
from kina.compiler.pipeline import TO_LLVM, lower
from kina.compiler.request import Request
from kina.errors import CompileError
from kina.signature import DEVICE_SYMBOLS, PROFILE_SYMBOL, PYTHON_SYMBOL, SIGNATURES_SYMBOL, Export
from kina.targets.cpu import processors
from kina.targets.cpu.objects import (
    attention_sources,
    likely_product_types,
    machine_of,
    named_objects,
    support_objects,
)
from kina.targets.cuda.description import find_gpu
from kina.targets.cuda.objects import DEVICE_OBJECTS, DeviceLaunch

if TYPE_CHECKING:
    from kina.targets.cuda.program import DeviceCode


class BuiltLibrary(NamedTuple):
    binary: bytes
    header: str


class Build:
    """Each method uses the module up. The upstream tools work in `folder`, on `executor`."""

    def __init__(self, module: ModuleOp, request: Request, folder: Path, executor: Executor):
        processors.architecture_of(request.cpu)  # a wrong name is told before a missing tool
        self._module, self._request, self._folder = module, request, folder
        self._toolchain = find_toolchain()
        self._toolchain.check_version()
        self._processor = processors.find_processor(request.cpu, self._toolchain)
        self._machine = machine_of(self._processor, self._toolchain, DeviceLaunch)
        self._native = NativeBuild(self._toolchain, self._machine, folder, executor)

    def _lower(
        self, stop_at_linalg: bool, for_library: bool = False
    ) -> tuple[list[Export], list[CompiledBody]]:
        module, processor, exports = self._module, self._processor, list[Export]()

        def before_planning() -> None:
            exports.extend(read_exports(module))
            if for_library:
                self._native.start(named_objects(processor, attention_sources(module)))

        profile, gpu_arch = for_library and self._request.profile, self._request.gpu_arch
        return exports, lower(module, processor, stop_at_linalg, profile, gpu_arch, before_planning)

    def _take_device_code(self) -> "DeviceCode | None":
        """Leaves the lowered module with only its host code."""
        if not any(op.name == "gpu.module" for op in self._module.ops):
            return None
        from kina.targets.cuda.program import DeviceCode

        return DeviceCode(self._module, find_gpu(self._request.gpu_arch))

    def text(self, stage: str) -> str:
        """`stage` is `linalg`, `llvm`, `asm` or `ptx`."""
        self._lower(stop_at_linalg=stage == "linalg")
        if stage == "linalg":
            return f"{self._module!s}\n"
        device = self._take_device_code()
        if stage != "ptx":
            emit = self._native.llvm_text if stage == "llvm" else self._native.assembly
            return emit(to_text(self._module), TO_LLVM)
        if device is None:
            raise CompileError(
                "error: the program has no `@device` code\nhelp: pass `--placement device`"
            )
        return device.ptx(self._toolchain, self._folder)

    def report(self, shapes: Sequence[Sequence[int]] = ()) -> str:
        sources = read_exports(self._module)[0].sizes.sources if shapes else {}
        given = {name: shapes[leaf][axis] for name, (leaf, axis) in sources.items()}
        return report_text(*self._lower(stop_at_linalg=True), given)

    def library(self, kind: LibraryKind, prefix: str, with_loader: bool) -> BuiltLibrary:
        """The loader of weights is only for callers in C."""
        module, native, profile = self._module, self._native, self._request.profile
        check_c_compiler(self._machine.architecture)
        native.start(
            [*support_objects(self._processor, likely_product_types(module)), *ENTRY_OBJECTS]
        )
        loader = native.start(LOADER_OBJECTS if with_loader else [])
        exports, bodies = self._lower(stop_at_linalg=False, for_library=True)
        objects = native.start(self._support(bodies)) + loader
        for_python = [SIGNATURES_SYMBOL, PYTHON_SYMBOL, *[PROFILE_SYMBOL] * profile]
        if device := self._take_device_code():
            write = partial(device.write_source, self._toolchain, self._folder)
            objects += [
                *native.start(DEVICE_OBJECTS),
                native.start_generated("device_program", write),
            ]
            for_python += DEVICE_SYMBOLS

        names = (op.get_attr_or_prop("sym_name") for op in module.ops)
        scope = global_scope(name.data for name in names if isinstance(name, StringAttr))
        interface = CInterface(exports, prefix, scope, with_loader)
        table = self._folder / "table.c"
        table.write_text(entry_points_source(interface, bodies), "utf-8")
        objects.append(native.start_generated("table", lambda: table))
        public = interface.public + (for_python if kind == "shared" else [])
        binary = native.link(kind, to_text(module), TO_LLVM, objects, public)
        return BuiltLibrary(binary, interface.header(binary))

    def _support(self, bodies: list[CompiledBody]) -> list[CObject | MlirObject]:
        product_types = {kind for body in bodies for kind in body.product_types}
        extra = {name for body in bodies for name in body.support}
        extra.update(["profile"] * self._request.profile)
        own = named_objects(self._processor, extra)
        return [*support_objects(self._processor, product_types), *ENTRY_OBJECTS, *own]
