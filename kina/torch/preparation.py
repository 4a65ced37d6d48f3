"""Leaves PyTorch to decompose the ops that have no rule, and only those."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kina.torch.modules import torch
from kina.torch.rules import RULES

_ALSO_DECOMPOSED = """addmv alpha_dropout copysign fmax fmin grid_sampler_2d hypot ldexp
native_batch_norm _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
narrow_copy permute_copy unbind_copy view_copy as_strided_copy adaptive_max_pool2d
adaptive_max_pool3d"""


def decompositions(table: Any) -> dict[Any, Any]:
    """One of PyTorch's tables, for just the ops that have no rule."""
    more = torch._decomp.get_decompositions(
        [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()]
    )
    return {op: rule for op, rule in {**more, **table}.items() if str(op) not in RULES}


def functional(exported: Any) -> Any:
    """With no op in place, and only the ops that have a rule or cannot be decomposed."""
    signature = exported.graph_signature
    targets = [spec.target for spec in signature.input_specs if spec.target is not None]
    # PyTorch pastes the weights' names into Python source, and its guards if it has examples.
    plain = {target: f"weight_{position}" for position, target in enumerate(targets)}
    program = _renamed(exported, plain)
    program._example_inputs, program._graph_module = None, _keeping_no_grad(exported.graph_module)
    if shapes := torch.export.exported_program._get_shape_env(program.graph_module):
        # Loading a program puts derived dimensions here, which decomposing does not expect.
        for size in [size for size in shapes.var_to_range if not size.is_Symbol]:
            del shapes.var_to_range[size]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # of PyTorch's own code
        program = program.run_decompositions(decompositions(torch.export.default_decompositions()))
    return _renamed(program, {name: target for target, name in plain.items()})


def _renamed(exported: Any, names: Mapping[str, str]) -> Any:
    def specs(old: Sequence[Any]) -> list[Any]:
        return [replace(spec, target=names.get(spec.target, spec.target)) for spec in old]

    program, signature = copy.copy(exported), exported.graph_signature
    program._graph_signature = type(signature)(
        specs(signature.input_specs), specs(signature.output_specs)
    )
    program._state_dict, program._constants = (
        {names.get(key, key): value for key, value in stored.items()}
        for stored in (exported.state_dict, exported.constants)
    )
    return program


def _keeping_no_grad(root: Any) -> Any:
    """Decomposing would forget which parts ran under `no_grad`."""

    def switches(module: Any) -> list[Any]:
        switch = torch.ops.higher_order.wrap_with_set_grad_enabled
        return module.graph.find_nodes(op="call_function", target=switch)

    if any(map(switches, root.modules())):
        root = copy.deepcopy(root)
        for module in root.modules():
            for node in switches(module):
                if not node.args[0]:
                    _detach_results(getattr(module, node.args[1].target))
    return root


def _detach_results(module: Any) -> None:
    output = module.graph.output_node()
    for result in output.all_input_nodes:
        if isinstance(result.meta.get("val"), torch.Tensor) and result.op != "placeholder":
            with module.graph.inserting_before(output):
                detached = module.graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            output.replace_input_with(result, detached)
    module.recompile()
