"""The types of what a module exports, as the C and Python interfaces see them."""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from kina.dialects import kina as k
from kina.dialects.kina.module import Signature, Tree, is_public, run_time_sizes
from kina.signature import (
    Export,
    TensorType,
    Type,
)
from kina.symbolic import variable


def read_exports(module: ModuleOp) -> list[Export]:
    """The types of the public functions of a module that has not been lowered."""
    exports: list[Export] = []
    for function in module.ops:
        if isinstance(function, FuncOp) and is_public(function):
            signature = Signature.of(function)
            assert signature is not None
            sizes = run_time_sizes(function)
            leaves = list(map(_leaf_type, function.function_type.inputs))
            # The IR may have another form of the same size, such as `2 * floor(n / 2)`.
            for name, (leaf, axis) in sizes.sources.items():
                shape = leaves[leaf].shape
                named = (*shape[:axis], variable(name), *shape[axis + 1 :])
                leaves[leaf] = replace(leaves[leaf], shape=named)
            inputs, outputs = iter(leaves), map(_leaf_type, function.function_type.outputs)
            parameters = {name: _typed(tree, inputs) for name, tree in signature.parameters.items()}
            result = _typed(signature.result, outputs)
            exports.append(Export(function.sym_name.data, parameters, result, sizes))
    return exports


def _typed(tree: Tree, tensors: Iterator[TensorType]) -> Type:
    if isinstance(tree, dict):
        return {name: _typed(tree[name], tensors) for name in sorted(tree)}
    if isinstance(tree, list):
        return tuple(_typed(child, tensors) for child in tree)
    return next(tensors)


def _leaf_type(type: Attribute) -> TensorType:
    tensor = k.Tensor.of(type)
    return TensorType(tensor.dtype.name, tensor.shape, tensor.placement.name.lower())
