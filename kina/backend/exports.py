"""The types of what a module exports, as the C and Python interfaces see them."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from kina.dialects import kina as k
from kina.dialects.kina.module import Signature, Tree, is_public, run_time_sizes
from kina.signature import (
    Export,
    TensorType,
    Type,
)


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
            sizes = run_time_sizes(function)
            exports.append(Export(function.sym_name.data, parameters, result, sizes))
    return exports


def _typed(tree: Tree, tensors: Iterator[k.Tensor]) -> Type:
    if isinstance(tree, dict):
        return {name: _typed(tree[name], tensors) for name in sorted(tree)}
    if isinstance(tree, list):
        return tuple(_typed(child, tensors) for child in tree)
    tensor = next(tensors)
    return TensorType(tensor.dtype.name, tensor.shape, tensor.placement.name.lower())
