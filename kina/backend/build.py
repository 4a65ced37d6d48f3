"""From a module of the `kina` dialect to a library with its header, or to a stage on the way."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from kina.backend.c_names import global_scope
from kina.backend.header import CInterface
from kina.backend.native import LibraryKind, NativeBuild
from kina.backend.report import report_text
from kina.backend.table import table_source
from kina.codegen.printing import to_text
from kina.compiler.pipeline import TO_LLVM, lower
from kina.dialects import kina as k
from kina.dialects.kina.module import Signature, Tree, is_public
from kina.errors import CompileError
from kina.signature import (
    DEVICE_SYMBOLS,
    PROFILE_SYMBOL,
    PYTHON_SYMBOL,
    SIGNATURES_SYMBOL,
    Export,
    TensorType,
    Type,
)
from kina.targets.cpu import gemm
from kina.targets.cuda.description import find_gpu

if TYPE_CHECKING:
    from kina.targets.cuda.program import DeviceCode


class BuiltLibrary(NamedTuple):
    binary: bytes
    header: str


def read_exports(module: ModuleOp) -> list[Export]:
    """The types of the public functions of a module that has not been lowered."""
    exports: list[Export] = []
    for function in module.ops:
        if isinstance(function, FuncOp) and is_public(function):
            signature = Signature.of(function)
            assert signature is not None
            inputs = map(k.Tensor.of, function.function_type.inputs)
            outputs = map(k.Tensor.of, function.function_type.outputs)
            parameters = {name: _typed(tree, inputs) for name, tree in signature.parameters.items()}
            result = _typed(signature.result, outputs)
            exports.append(Export(function.sym_name.data, parameters, result))
    return exports


def _typed(tree: Tree, tensors: Iterator[k.Tensor]) -> Type:
    if isinstance(tree, dict):
        return {name: _typed(tree[name], tensors) for name in sorted(tree)}
    if isinstance(tree, list):
        return tuple(_typed(child, tensors) for child in tree)
    tensor = next(tensors)
    return TensorType(tensor.dtype.name, tensor.shape, tensor.placement.name.lower())


def _take_device_code(module: ModuleOp, native: NativeBuild) -> "DeviceCode | None":
    """Leaves a lowered module with only its host code."""
    if not any(op.name == "gpu.module" for op in module.ops):
        return None
    from kina.targets.cuda.program import DeviceCode

    return DeviceCode(module, find_gpu(native.gpu_arch))


def emit_lowered(module: ModuleOp, native: NativeBuild, stage: str) -> str:
    """The text of `stage`, which is `linalg`, `llvm`, `asm` or `ptx`."""
    if stage == "linalg":
        lower(module, native.target, stop_at_linalg=True)
        return f"{module!s}\n"
    lower(module, native.target)
    device = _take_device_code(module, native)
    if stage == "ptx":
        if device is None:
            raise CompileError(
                "error: the program has no `@device` code\nhelp: pass `--placement device`"
            )
        return native.ptx(device)
    emit = native.llvm_text if stage == "llvm" else native.assembly
    return emit(to_text(module), TO_LLVM)


def report(module: ModuleOp, native: NativeBuild) -> str:
    return report_text(read_exports(module), lower(module, native.target, stop_at_linalg=True))


def build_library(
    module: ModuleOp, native: NativeBuild, kind: LibraryKind, prefix: str, profile: bool
) -> BuiltLibrary:
    native.start_support(_likely_product_types(module))
    exports = read_exports(module)
    lowered = {body.export: body for body in lower(module, native.target, profile=profile)}
    bodies = [lowered[export.name] for export in exports]
    device = _take_device_code(module, native)
    names = (op.get_attr_or_prop("sym_name") for op in module.ops)
    scope = global_scope(name.data for name in names if isinstance(name, StringAttr))
    interface = CInterface(exports, prefix, scope)
    product_scratch = gemm.c_defines(native.target)["KINA_GEMM_SCRATCH"]
    for_python = [SIGNATURES_SYMBOL, PYTHON_SYMBOL, *[PROFILE_SYMBOL] * profile]
    for_python += DEVICE_SYMBOLS if device else ()
    binary = native.library(
        kind,
        mlir=to_text(module),
        pipeline=TO_LLVM,
        table=table_source(interface, bodies, product_scratch),
        product_types={element for body in bodies for element in body.product_types},
        support={name for body in bodies for name in body.support}.union(["profile"] * profile),
        public=interface.public + (for_python if kind == "shared" else []),
        device=device,
    )
    return BuiltLibrary(binary, interface.header(binary))


def _likely_product_types(module: ModuleOp) -> set[str]:
    """Known before lowering, so that their kernels can be built meanwhile."""
    types = {op.type for op in module.walk() if isinstance(op, k.MatmulOp)}
    dtypes = {type.dtype for type in types if type.placement is k.Placement.HOST}
    return {{k.DType.F64: "f64", k.DType.I32: "i32"}.get(dtype, "f32") for dtype in dtypes}
