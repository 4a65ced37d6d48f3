"""The backward pass of an export, as an export."""

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue

from kina.dialects import kina as k
from kina.dialects.kina.module import SIGNATURE_ATTRIBUTE, SIZES_ATTRIBUTE, Signature, is_public
from kina.transforms.editing import erase_prints
from kina.transforms.inline import InlinePass


def replace_by_pullback(
    module: ModuleOp, wrt: Sequence[int], seeded: Sequence[int], order: int
) -> None:
    """Puts `handle f(...) with reverseMode(ct)` in the place of the only export, `f`.

    It takes the leaves of the arguments, and then a seed for each of the results `seeded`.
    It gives a tuple of the gradients for the arguments `wrt`.
    """
    # The forward pass has printed already. With calls inlined, a rule's prints can be told apart.
    InlinePass().apply(Context(), module)
    for function in module.ops:
        erase_prints(function.regions[0].block)

    (primal,) = (op for op in module.ops if isinstance(op, FuncOp) and is_public(op))
    inputs, outputs = primal.function_type.inputs.data, primal.function_type.outputs.data
    parameters = [*inputs, *(outputs[position] for position in seeded)]
    results = [inputs[position] for position in wrt]
    export = FuncOp(primal.sym_name.data, (parameters, results), visibility="public")
    export.location = primal.location
    names = dict.fromkeys(f"leaf{position}" for position in range(len(parameters)))
    Signature(names, [None for _ in results]).attach(export)
    if sizes := primal.attributes.pop(SIZES_ATTRIBUTE, None):
        export.attributes[SIZES_ATTRIBUTE] = sizes

    # No source name has a point, and no other symbol has a word after one.
    primal.sym_name = StringAttr(f"{primal.sym_name.data}.order{order}")
    primal.sym_visibility = StringAttr("private")
    del primal.attributes[SIGNATURE_ATTRIBUTE]

    block = export.body.block
    given = dict(zip(seeded, block.args[len(inputs) :], strict=True))
    seeds: list[SSAValue] = []
    for position, tensor in enumerate(map(k.Tensor.of, outputs)):
        if position in given:
            seeds.append(given[position])
        elif tensor.dtype.is_float:
            block.add_op(zero := k.FullOp(tensor, 0))
            seeds.append(zero.result)
    handle = k.HandleReverseOp(primal, block.args[: len(inputs)], wrt, seeds)
    block.add_ops([handle, ReturnOp(*handle.results[len(outputs) :])])
    for op in block.ops:
        op.location = primal.location
    module.body.block.add_op(export)
