"""Marks the parameters that a request binds, for the pass `kina-bind`."""

from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from kina.compiler.request import Request
from kina.dialects.kina.module import (
    Signature,
    attach_bound_parameters,
    bound_parameters,
    is_public,
)
from kina.errors import CompileError
from kina.specialisation import owner_of


def mark_bound(module: ModuleOp, request: Request) -> None:
    exports = {
        op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp) and is_public(op)
    }
    for name, wanted in request.bound:
        if name not in exports:
            raise CompileError(
                f"{request.name}: error: there is no export `{name}` to bind\n"
                f"help: the exports are: {', '.join(exports) or 'none'}"
            )
        parameters = list(cast(Signature, Signature.of(exports[name])).parameters)
        if request.call:
            wanted = [each for each in parameters if owner_of(each) in wanted]
        for unknown in (each for each in wanted if each not in parameters):
            raise CompileError(
                f"{request.name}: error: `{name}` has no parameter `{unknown}` to bind\n"
                f"help: it takes ({', '.join(parameters)})"
            )
        attach_bound_parameters(exports[name], [*(bound_parameters(exports[name]) or ()), *wanted])
