"""A run of a graph's nodes as one Kina function, for the backend."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from kina.compiler.cached import compile_source
from kina.errors import CompileError
from kina.runtime.arrays import Array, numpy_dtype
from kina.runtime.function import Function
from kina.signature import TensorType
from kina.torch.graph import Translation, tensor_for
from kina.torch.modules import as_numpy, torch
from kina.torch.result_memory import ResultMemory
from kina.torch.sizes import numbers, symbol_term
from kina.torch.tensors import Order
from kina.torch.terms import Name, Term, reachable, text, tupled
from kina.torch.text.calls import grouped
from kina.torch.text.functions import Body, Outliner
from kina.torch.text.printer import Export, Parameter, print_program

_hint = torch.fx.experimental.symbolic_shapes.optimization_hint
_MEMORY = ResultMemory()


class _Source(NamedTuple):
    code: str
    orders: list[Order]
    """Of each result."""
    has_key: bool


def _order_in_memory(tensor: Any) -> Order:
    strides = [_hint(stride) for stride in tensor.stride()]
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


class Subgraph:
    """It is built at its first call, for the layouts of the tensors that it is given."""

    def __init__(
        self,
        nodes: Sequence[Any],
        symbols: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Mapping[Any, bool],
    ) -> None:
        """`outputs` says whether each may have any layout, or needs the one that was traced."""
        self._nodes, self._symbols, self._inputs = nodes, symbols, inputs
        self._outputs = {
            node: None if is_free else _order_in_memory(node.meta["val"])
            for node, is_free in outputs.items()
        }
        self._sources: dict[tuple[Order | None, ...], _Source] = {}
        self._builds: dict[tuple[str, tuple[int, ...]], Function] = {}
        self._needs_fixed_sizes = False

    def run(self, sizes: Sequence[int], tensors: Sequence[Any]) -> list[Any]:
        orders = tuple([None if _is_row_major(x) else _order_in_memory(x) for x in tensors])
        if orders not in self._sources:
            self._sources[orders] = self._translate(orders)
        source = self._sources[orders]
        # An empty array brings each dynamic size, since a tensor may have only their product.
        arguments: list[Array] = [np.empty((size, 0), np.bool_) for size in sizes]
        for tensor, order in zip(tensors, orders, strict=True):
            arguments.append(as_numpy(tensor).transpose(order) if order else as_numpy(tensor))
        if source.has_key:
            arguments.append(torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32))
        function = self._build(source.code, tuple(sizes))
        sources = function.signature.sizes.sources.items()
        values = {name: arguments[leaf].shape[axis] for name, (leaf, axis) in sources}
        types = function.result if isinstance(function.result, tuple) else [function.result]
        results = [_new_result(cast(TensorType, tensor).at(values)) for tensor in types]
        function(*arguments, out=results if len(results) > 1 else results[0])
        return list(map(_as_tensor, results, source.orders))

    def _build(self, code: str, sizes: tuple[int, ...]) -> Function:
        key = code, sizes if self._needs_fixed_sizes else ()
        if key not in self._builds:
            export = f"fixed=graph<{','.join(map(str, sizes))}>" if key[1] else "graph"
            try:
                self._builds[key] = compile_source(code, exports=[export])[export.partition("=")[0]]
            except CompileError as error:
                if key[1] or not sizes:
                    raise
                # Dynamo has guards, by which it may know more of the sizes than Kina can prove.
                self._needs_fixed_sizes, reason = True, str(error).partition("\n")[0]
                warnings.warn(f"Kina builds a graph for each of its sizes: {reason}", stacklevel=1)
                return self._build(code, sizes)
        return self._builds[key]

    def _translate(self, orders: Sequence[Order | None]) -> _Source:
        translation, generics = Translation(self._symbols), [Name("n") for _ in self._symbols]
        given: dict[Term, Term] = dict(zip(map(symbol_term, self._symbols), generics, strict=True))
        parameters = [Parameter(Name("size"), text("tensor<Bool, [$, 0]>", n)) for n in generics]
        for node, order in zip(self._inputs, orders, strict=True):
            name = Name("x")
            translation.values[node] = x = tensor_for(name, node.meta["val"], order)
            annotation = text(f"tensor<{x.dtype}, $>", numbers(x.array.shape))
            parameters.append(Parameter(name, annotation))
        for node in self._nodes:
            translation.add(node)
        assert not translation.refused, translation.refused
        values = [translation.values[node] for node in self._outputs]
        wanted = [
            x.order if o is None else o for x, o in zip(values, self._outputs.values(), strict=True)
        ]
        result = tupled([x.in_order(order) for x, order in zip(values, wanted, strict=True)])
        translation.adopt([result], ())
        live = set(reachable([result]))
        root = grouped({term: () for term in translation.scopes if term in live}, [])
        names = [*generics, *(name for name, _ in parameters)]
        body = Body(Outliner(root, result, []), (), given | {name: name for name in names})
        body.add(root.items)
        result = body.local(result)
        typed = [Parameter(name, body.local(annotation)) for name, annotation in parameters]
        typed += [Parameter(body.key, text("tensor<U32, [2]>"))] * bool(body.keys)
        code = print_program([], Export("graph", generics, typed, [], result))
        return _Source(code, wanted, bool(body.keys))


def _new_result(tensor: TensorType) -> Array:
    return _MEMORY.empty(tensor.fixed_shape, numpy_dtype(tensor.dtype))


def _is_row_major(tensor: Any) -> bool:
    """Or broadcast, in which case its strides suggest no order."""
    return tensor.is_contiguous() or 0 in tensor.stride()


def _as_tensor(array: Array, order: Order) -> Any:
    permuted = array.transpose([order.index(axis) for axis in range(len(order))])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(permuted.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(permuted)
