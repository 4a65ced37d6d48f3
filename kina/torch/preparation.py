"""Leaves PyTorch to decompose the ops that have no rule, and only those."""

import copy
import warnings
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
    switch = torch.ops.higher_order.wrap_with_set_grad_enabled
    modules = exported.graph_module.modules()
    if any(module.graph.find_nodes(op="call_function", target=switch) for module in modules):
        # Decomposing would forget which parts ran under `no_grad`.
        root = copy.deepcopy(exported.graph_module)
        for module in root.modules():
            for node in module.graph.find_nodes(op="call_function", target=switch):
                if not node.args[0]:
                    _detach_results(getattr(module, node.args[1].target))
        exported = copy.copy(exported)
        exported._graph_module = root
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # of PyTorch's own code
        return exported.run_decompositions(decompositions(torch.export.default_decompositions()))


def _detach_results(module: Any) -> None:
    output = module.graph.output_node()
    for result in output.all_input_nodes:
        if isinstance(result.meta.get("val"), torch.Tensor) and result.op != "placeholder":
            with module.graph.inserting_before(output):
                detached = module.graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            output.replace_input_with(result, detached)
    module.recompile()
