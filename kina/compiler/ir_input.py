"""A `.mlir` file of the `kina` dialect, checked for all that the frontend would guarantee."""

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnregisteredOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from kina import limits
from kina.compiler.ir_sizes import complete_requirements
from kina.compiler.request import Request
from kina.dialects import kina as k
from kina.dialects.kina.base import require, require_at_most
from kina.dialects.kina.module import (
    BOUND_ATTRIBUTE,
    SIGNATURE_ATTRIBUTE,
    Signature,
    Tree,
    bound_parameters,
    is_public,
)
from kina.dialects.parsing import IRError, locating_errors, new_context, parse_module
from kina.errors import CompileError
from kina.frontend import Emitted, Source
from kina.runtime.trees import Structure
from kina.signature import HANDLE
from kina.transforms.inline import CallGraph
from kina.transforms.simplify.checks import is_below


def read_ir(source: Source, request: Request) -> Emitted:
    if request.defines or request.like or request.placement != "host":
        raise CompileError(
            f"{source.name}: error: IR has its numbers, types and placements already\n"
            "help: pass `-D`, `--like` and `--placement` to `kinac --emit kina`"
        )
    context = new_context()
    context.allow_unregistered = True  # so that they get the error below
    module = parse_module(context, source.text, source.name)
    ops = [inner for outer in module.ops for inner in outer.walk()]
    for op in ops:
        if op.dialect_name() != "kina" and not isinstance(op, FuncOp | CallOp | ReturnOp):
            name = op.op_name.data if isinstance(op, UnregisteredOp) else op.name
            help = "help: kinac builds IR from before convert-kina-to-linalg"
            raise IRError(f"`{name}` is not of the kina dialect\n{help}", op.location)
    with locating_errors():
        module.verify()
        for op in ops:
            try:
                _verify_buildable(op)
            except VerifyException as error:
                raise IRError(str(error), op.location) from None
            _check_index(op)
        graph = CallGraph(module)  # refuses recursion
    for export in filter(is_public, graph.callees_first):
        complete_requirements(export, graph.reached_from(export))
    if request.exports is not None:
        _export_only(module, request.exports, source.name)
    return Emitted(module, (source,), {}, {})


def _verify_buildable(op: Operation) -> None:
    is_top_level = isinstance(op.parent_op(), ModuleOp)
    require(isinstance(op, FuncOp) == is_top_level, "functions, and only they, go at the top level")
    require(all(len(r.blocks) == 1 for r in op.regions), "expected a body of one block")
    arguments = [argument for region in op.regions for argument in region.block.args]
    for tensor in map(k.Tensor.of, [*arguments, *op.results]):
        message = f"{tensor} has over {limits.TENSOR_BYTES:,} bytes"
        require_at_most(tensor.nominal_bytes, limits.TENSOR_BYTES, message)
    if isinstance(op, FuncOp) and is_public(op):
        _verify_export(op)


def _verify_export(function: FuncOp) -> None:
    counts = len(function.args), len(function.function_type.outputs)
    if SIGNATURE_ATTRIBUTE not in function.attributes:
        parameters = dict.fromkeys(f"arg{index}" for index in range(counts[0]))
        results: Tree = [None for _ in range(counts[1])]
        Signature(parameters, None if counts[1] == 1 else results).attach(function)
    try:
        signature = Signature.of(function)
    except (ValueError, TypeError):
        signature = None
    if signature is None or type(signature.parameters) is not dict:
        raise VerifyException(f"`{SIGNATURE_ATTRIBUTE}` must be JSON with parameters and a result")
    require(
        [Structure(tree).leaves for tree in signature] == [[None] * count for count in counts],
        f"`{SIGNATURE_ATTRIBUTE}` must have a null for each argument and each result",
    )
    require(HANDLE not in signature.parameters, f"`{HANDLE}` cannot name a parameter")
    try:
        bound = set(bound_parameters(function) or ())
    except (ValueError, TypeError):
        bound = {None}
    require(bound <= signature.parameters.keys(), f"`{BOUND_ATTRIBUTE}` must list parameters")
    require(not function.sym_name.data.startswith("_"), "an export's name cannot start with `_`")
    for name in function.sym_name.data, *signature.parameters:
        require(name.isascii() and name.isidentifier(), f"`{name}` is not a name of Kina")


def _check_index(op: Operation) -> None:
    """Ops trust their indices, so one that is not known to be in range gets a run-time check."""
    match op:
        case k.GatherOp() | k.ScatterAddOp():
            limit = k.Tensor.of(op.table).shape[0]
        case k.TakeAlongAxisOp():
            limit = k.Tensor.of(op.x).shape[op.axis.data]
        case k.SliceOp() | k.UpdateSliceOp() if k.size_in(op.start) is None:  # else it is verified
            window = op.result if isinstance(op, k.SliceOp) else op.update
            whole, part = (k.Tensor.of(value).shape[op.axis.data] for value in (op.x, window))
            limit = whole - part + 1
        case _:
            return
    if not is_below(op.operands[1], limit):
        check = k.CheckIndexOp(op.operands[1], limit)
        check.location = op.location
        Rewriter.insert_op(check, InsertPoint.before(op))
        op.operands[1] = check.result


def _export_only(module: ModuleOp, names: tuple[str, ...], file: str) -> None:
    public = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp) and is_public(op)}
    for name in names:
        if name not in public:
            raise CompileError(f"{file}: error: there is no public function `{name}`")
    for name in public.keys() - names:
        public[name].sym_visibility = StringAttr("private")
