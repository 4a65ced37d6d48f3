"""`torch.compile(model, backend="kina")`.

AOTAutograd gives a forward and a backward graph of ATen's ops. Each run of ops that have rules
becomes one Kina function, and the rest stays with PyTorch.
"""

import importlib
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from kina.torch.graph import Translation, is_number, name_of, symbols_of
from kina.torch.modules import torch
from kina.torch.preparation import decompositions
from kina.torch.subgraphs import Subgraph

_aot_autograd = importlib.import_module("torch._dynamo.backends.common").aot_autograd
_partitioners: Any = importlib.import_module("torch._functorch.partitioners")
_aten = torch.ops.aten


@torch.library.custom_op(
    "kina::attention_backward",
    mutates_args=(),
    schema="(Tensor cotangent, Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, "
    "float? scale) -> (Tensor, Tensor, Tensor)",
)
def _attention_backward(
    cotangent: Any, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None
) -> Any:
    """PyTorch's op also takes the rows' totals, which Kina's attention keeps to itself."""
    options = {"attn_mask": mask, "scale": scale}
    saved = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, **options)
    backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(
        x.contiguous() for x in backward(cotangent, q, k, v, *saved, 0.0, causal, **options)
    )


def _describe_gradients(_: Any, *operands: Any) -> Any:
    return tuple(x.new_empty(x.shape) for x in operands[:3])


_attention_backward.register_fake(_describe_gradients)


def _without_totals(*arguments: Any, attn_mask: Any = None, scale: float | None = None) -> Any:
    cotangent, q, k, v, _, _, _, causal = arguments
    gradients = _attention_backward(cotangent, q, k, v, attn_mask, causal, scale)
    # The views that follow were traced for the layout of PyTorch's op.
    return tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in gradients)


def compile_graph(module: Any, example_inputs: Sequence[Any], **_: object) -> Any:
    """Dynamo finds this through the entry point `torch_dynamo_backends`."""
    table = decompositions(torch._decomp._core_aten_decompositions_post_autograd())
    table[_aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _without_totals
    visible: list[int | None] = [None]

    def partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        visible[0] = num_fwd_outputs
        _warn_of(_refusals(joint.graph))
        cut = _partitioners.min_cut_rematerialization_partition
        return cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)

    def forward(graph: Any, _: object) -> Any:
        if visible[0] is None:
            _warn_of(_refusals(graph.graph))
        return _compiled(graph, visible[0])

    def backward(graph: Any, _: object) -> Any:
        return _compiled(graph, None)

    compilers = {"fw_compiler": forward, "bw_compiler": backward, "partition_fn": partition}
    return _aot_autograd(decompositions=table, **compilers)(module, example_inputs)


def _warn_of(refusals: dict[Any, str]) -> None:
    names = sorted({what for node, what in refusals.items() if _gives_tensors(node)})
    if names:
        warnings.warn(f"Kina leaves these to PyTorch: {'; '.join(names)}", stacklevel=1)


def _tensors(node: Any) -> list[Any]:
    leaves = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _gives_tensors(node: Any) -> bool:
    return bool(_tensors(node))


def _size_sources(graph: Any) -> dict[Any, tuple[Any, int | None]]:
    """For each dynamic size, the input that is it, or that has it as an axis."""
    sources: dict[Any, tuple[Any, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            is_symbol = isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
            if is_symbol and size.node.shape_env.bound_sympy(size.node.expr).lower >= 1:
                sources.setdefault(size.node.expr, (node, axis))
    return sources


def _refusals(graph: Any) -> dict[Any, str]:
    translation = Translation(_size_sources(graph))
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        devices = {x.device.type for each in (node, *node.all_input_nodes) for x in _tensors(each)}
        if devices - {"cpu"} and node.target is not operator.getitem:
            translation.refused[node] = f"all that is on {max(devices - {'cpu'})}"
        else:
            translation.add(node)
    return translation.refused


def _view_chain(node: Any) -> list[Any]:
    """A node, and then each that it is a view of."""
    whole = node.args[0] if node.target is operator.getitem else node
    if node.op == "call_function" and getattr(whole.target, "is_view", False):
        return [node, *_view_chain(node.args[0])]
    return [node]


def _shared_views(results: Sequence[Any], visible: Sequence[Any]) -> Iterator[Any]:
    """Results that share memory with an input or with each other, as they must go on doing."""
    bases = [_view_chain(node)[-1] for node in dict.fromkeys(visible)]
    for *views, base in map(_view_chain, results):
        if base.op != "call_function" or (views and views[0] in visible and bases.count(base) > 1):
            yield from views


def _compiled(module: Any, visible_count: int | None) -> Callable[[list[Any]], Any]:
    """`visible_count` results are for the caller, and the others only for the backward pass."""
    graph = module.graph
    given = graph.output_node().args[0]
    results, visible = (
        [node for node in nodes if isinstance(node, torch.fx.Node)]
        for nodes in (given, given[:visible_count])
    )
    kept = {*_refusals(graph), *_shared_views(results, visible)}
    splitter = _Splitter(graph, set(results) - set(visible))
    for node in graph.nodes:
        whole = node.args[0] if node.target is operator.getitem else node
        if name_of(node) == "aten._assert_tensor_metadata":
            continue
        if whole.op == "call_function" and whole not in kept and _gives_tensors(whole):
            splitter.translate(node)
        else:
            splitter.keep(node)
    split = torch.fx.GraphModule(module, splitter.graph)
    return torch._functorch.aot_autograd.make_boxed_func(split.forward)


class _Splitter:
    """Copies a graph, with one call in the place of each run of nodes that Kina has."""

    def __init__(self, graph: Any, saved: Collection[Any]) -> None:
        self.graph: Any = torch.fx.Graph()
        self._saved, self._sizes = saved, _size_sources(graph)
        self._copies: dict[Any, Any] = {}
        self._pending: dict[Any, None] = {}

    def translate(self, node: Any) -> None:
        if node.target is operator.getitem and node.args[0] not in self._pending:
            return  # it came with its tuple
        parts = [user for user in node.users if user.target is operator.getitem]
        self._pending |= dict.fromkeys([node, *parts])

    def keep(self, node: Any) -> None:
        if any(operand in self._pending for operand in node.all_input_nodes):
            self._flush()
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _flush(self) -> None:
        nodes, self._pending = self._pending, {}
        operands = dict.fromkeys(
            x for node in nodes for x in node.all_input_nodes if x not in nodes
        )
        inputs = [node for node in operands if not is_number(node)]
        users = {node: [user for user in node.users if user not in nodes] for node in nodes}
        # What only the backward pass reads stays in the layout that it has in Kina.
        outputs = {
            node: node in self._saved and all(user.op == "output" for user in users[node])
            for node in nodes
            if users[node]
        }
        used = symbols_of([node.meta["val"] for node in (*operands, *nodes)])
        symbols = [symbol for symbol in self._sizes if symbol in used]
        subgraph = Subgraph(list(nodes), symbols, inputs, outputs)
        arguments = [*map(self._size, symbols)], [self._copies[node] for node in inputs]
        call = self.graph.call_function(subgraph.run, arguments)
        for position, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, position))

    def _size(self, symbol: Any) -> Any:
        node, axis = self._sizes[symbol]
        copy = self._copies[node]
        return copy if axis is None else self.graph.call_method("size", (copy, axis))
