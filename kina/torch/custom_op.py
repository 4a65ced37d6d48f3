"""The custom operator `kina::call`, which runs a built program that it names by a key.

The backward pass of a program is another program, called in the same way, so autograd goes to any
order.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from kina.compiler.cached import Files, load_with_files
from kina.compiler.jit import require_unchanged
from kina.compiler.request import Pullback, Request
from kina.errors import ArgumentError, LoadError
from kina.runtime.trees import Structure
from kina.signature import TensorType
from kina.torch.modules import TORCH_DTYPES, as_numpy, torch
from kina.torch.traced_sizes import shape_at

_FORWARD_MODE = torch.autograd.forward_ad


class TorchStructure(Structure):
    records = (Mapping, torch.nn.ParameterDict)
    tuples = (tuple, list, torch.nn.ParameterList)


class Program:
    """An export, or one of its backward passes, as a function of flat lists of tensors."""

    def __init__(self, request: Request, files: Files, key: str | None = None) -> None:
        library, found = load_with_files(request)
        require_unchanged(request, files, found, "kina.torch.function")
        (name,) = library
        self.request, self.files, self.function = request, files, library[name]
        self.key = key or key_of_request(request, files)
        self.export = self.function.signature
        self.inputs = TorchStructure(self.export.parameters)
        self.outputs = Structure(self.export.result)
        self.marked_axes = [
            tuple(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
            for tensor in self.inputs.leaves
        ]

    def new_results(self, tensors: Sequence[Any]) -> list[Any]:
        gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), "cuda")
        devices = {"host": "cpu", "device": gpu}
        sources = self.export.sizes.sources.items()
        sizes = {name: tensors[leaf].shape[axis] for name, (leaf, axis) in sources}
        return [
            torch.empty(
                shape_at(result.shape, sizes) if sizes else result.shape,
                dtype=TORCH_DTYPES[result.dtype],
                device=devices[result.placement],
            )
            for result in self.outputs.leaves
        ]

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        results = self.new_results(tensors)
        values = (
            tensor.item() if _holds_number(tensor, needed) else _view(tensor)
            for tensor, needed in zip(tensors, self.inputs.leaves, strict=True)
        )
        arguments = self.inputs.unflatten(values).values()
        self.function(*arguments, out=self.outputs.unflatten(map(_view, results)))
        return results


PROGRAMS = SimpleNamespace()
"""By key. In a dict, `torch.compile` would not see those that are added as it traces."""


def key_of_request(request: Request, files: Files) -> str:
    """`torch.compile` keeps graphs on disk, so a key must mean the same in every process."""
    return hashlib.sha256(ascii((request, files)).encode()).hexdigest()[:32]


def registered(program: Program) -> Program:
    return vars(PROGRAMS).setdefault(program.key, program)


def _backward_key(key: str, pullback: Pullback) -> str:
    """It says how to build its program, since a graph from disk may be the first to name it."""
    return f"{key}/{json.dumps(pullback)}"


def program_of(key: str) -> Program:
    """A backward pass is built on first use, for just the gradients that are needed."""
    if not hasattr(PROGRAMS, key):
        primal_key, _, change = key.rpartition("/")
        if not primal_key:
            raise LoadError(
                "this graph calls a Kina function: make it with `kina.torch.function` first"
            )
        primal = program_of(primal_key)
        if change == "device":
            request = primal.request._replace(placement="device")
        else:
            pullback = Pullback(*map(tuple, json.loads(change)))
            request = primal.request._replace(pullbacks=(*primal.request.pullbacks, pullback))
        registered(Program(request, primal.files, key))
    return getattr(PROGRAMS, key)


def _holds_number(tensor: Any, needed: TensorType) -> bool:
    """Whether it stands for a Python number, and so is as wide as that, and on the CPU."""
    return tensor.dtype != TORCH_DTYPES[needed.dtype] or tensor.is_cuda != (
        needed.placement == "device"
    )


def _view(tensor: Any) -> Any:
    """The tensor's own memory. DLPack orders a call after the work on PyTorch's current stream."""
    if tensor.is_cuda:
        return tensor.detach().resolve_neg().contiguous()
    return as_numpy(tensor)


def _run(tensors: Sequence[Any], key: str) -> list[Any]:
    return program_of(key).run(tensors)


def _describe_results(tensors: Sequence[Any], key: str) -> list[Any]:
    return program_of(key).new_results(tensors)


def _save(ctx: Any, inputs: tuple[Sequence[Any], str], output: object) -> None:
    tensors, ctx.key = inputs
    ctx.save_for_backward(*tensors)
    # An unused result gets no seed: a zero would turn its infinite derivatives into NaN.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[list[Any], None]:
    tensors = ctx.saved_tensors
    wrt = tuple(position for position, needed in enumerate(ctx.needs_input_grad[0]) if needed)
    seeds = {
        position: cotangent
        for position, cotangent in enumerate(cotangents)
        if cotangent is not None and cotangent.is_floating_point()
    }
    gradients: dict[int, Any] = {}
    if seeds:
        key = _backward_key(ctx.key, Pullback(wrt, tuple(seeds)))
        gradients = dict(zip(wrt, call_program([*tensors, *seeds.values()], key), strict=True))
    return [gradients.get(position) for position in range(len(tensors))], None


def call_program(tensors: Sequence[Any], key: str) -> list[Any]:
    # PyTorch would silently take the operator's result for a constant.
    if _FORWARD_MODE._current_level >= 0 and _may_have_tangents(tensors):
        raise ArgumentError(
            "a Kina function takes no tangents from PyTorch's forward mode; "
            "export one that uses `forwardMode`"
        )
    return _operator(tensors, key)


def _may_have_tangents(tensors: Sequence[Any]) -> bool:
    """Those of a traced tensor, and those of an outer `torch.func.jvp`, cannot be seen."""
    return (
        torch.compiler.is_compiling()
        or len(torch._C._functorch.get_interpreter_stack() or ()) > 1
        or any(_FORWARD_MODE.unpack_dual(tensor).tangent is not None for tensor in tensors)
    )


_operator = torch.library.custom_op(
    "kina::call",
    _run,
    mutates_args=(),
    schema="(Tensor[] tensors, str key) -> Tensor[]",
    tags=torch.Tag.cudagraph_unsafe,  # a call waits for the GPU, which a graph cannot record
)
_operator.register_fake(_describe_results)
_operator.register_autograd(_backward, setup_context=_save)
