"""Kina functions on PyTorch tensors.

Every call is one custom operator, `kina::call`, which names its program by a key. The backward pass
of a program is another program, called in the same way, so autograd goes to any order.
"""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from kina.compiler.cached import Files, load_outline, load_with_files, new_request, path_of
from kina.compiler.jit import require_unchanged
from kina.compiler.request import Pullback, Request
from kina.compiler.specialiser import Specialiser, has_device_arguments
from kina.errors import ArgumentError, LoadError
from kina.runtime.argument_keys import Key, dtype_key, plain_key, tensor_key
from kina.runtime.arguments import bind, is_number, mismatch, require_kind, require_type
from kina.runtime.arrays import describe
from kina.runtime.trees import Structure
from kina.signature import ELEMENTS, TensorType
from kina.specialisation import Call, Declaration, Parameter
from kina.torch.modules import KINA_DTYPES, TORCH_DTYPES, as_numpy, torch
from kina.torch.traced_sizes import concrete, concrete_sizes, shape_at

_NUMPY_NAMES = {dtype: ELEMENTS[name].numpy_name for dtype, name in KINA_DTYPES.items()}
_PLACEMENTS = {"cpu": "host", "cuda": "device"}
_MOVE_TO = {
    "host": "; it must be dense, and on the CPU",
    "device": "; it must be dense, and on the GPU",
}
_FORWARD_MODE = torch.autograd.forward_ad


class _TorchStructure(Structure):
    records = (Mapping, torch.nn.ParameterDict)
    tuples = (tuple, list, torch.nn.ParameterList)


def function(
    path: str | os.PathLike[str], name: str, *, defines: Mapping[str, float] | None = None
) -> "TorchFunction":
    """The function `name` of a file, as a callable on tensors that autograd can follow.

    One that is generic or lacks types is built for the arguments of each call, as by `kina.jit`:
    on the CPU, once for all the sizes that it marks with `?`.
    Given CUDA tensors, it is built with `@device` as the placement of types that name none.
    """
    request = new_request(path_of(path, "function").absolute(), defines, [name])
    outline, files = load_outline(request)
    parameters, is_fully_annotated = outline.get(name, Declaration([], True))
    if not is_fully_annotated or any(parameter.marked for parameter in parameters):
        return _SpecialisingFunction(request, files, name, parameters)
    return _ExportedFunction(request, files)


class TorchFunction(ABC):
    """Takes an argument for each parameter, by position or name. Records are dicts."""

    def __init__(self, request: Request, name: str) -> None:
        self._request, self._name = request, name

    @abstractmethod
    def _select(
        self, arguments: tuple[Any, ...], named: dict[str, Any], leaves: list[Any]
    ) -> "_Program":
        """The program for a call. The leaves of the arguments are appended to `leaves`."""

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        leaves: list[Any] = []
        try:
            program = self._select(arguments, named, leaves)
            inputs = program.inputs
            tensors = list(
                map(_as_tensor, leaves, inputs.leaves, inputs.paths, program.marked_axes)
            )
        except ArgumentError as error:
            raise ArgumentError(f"{self._name}: {error}") from None
        return program.outputs.unflatten(_call(tensors, program.key))

    def __deepcopy__(self, _: object) -> "TorchFunction":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # Only what `function` was given is stored, and the file is built again.
        request = self._request
        return restore, (_PICKLE_FORMAT, request.name, *(request.exports or ()), request.defines)


class _ExportedFunction(TorchFunction):
    def __init__(self, request: Request, files: Files) -> None:
        self._program = _registered(_Program(request, files))
        super().__init__(request, self._program.export.name)

    def _select(
        self, arguments: tuple[Any, ...], named: dict[str, Any], leaves: list[Any]
    ) -> "_Program":
        parameters = self._program.export.parameters
        if named or len(arguments) != len(parameters):
            arguments = bind(list(parameters), arguments, named)
        leaves += self._program.inputs.flatten_children(arguments)
        return _placed(self._program, leaves)

    def __repr__(self) -> str:
        return f"<kina.torch function {self._program.export}>"


def _placed(program: "_Program", leaves: Sequence[Any]) -> "_Program":
    """`program`, or its build for the GPU if it is given a CUDA tensor that it cannot take."""
    for value, needed in zip(leaves, program.inputs.leaves, strict=True):
        if isinstance(value, torch.Tensor) and value.is_cuda and needed.placement == "host":
            return getattr(_PROGRAMS, _key_on_device(program.key))
    return program


@torch.compiler.assume_constant_result
def _key_on_device(key: str) -> str:
    return _program(f"{key}/device").key


class _SpecialisingFunction(TorchFunction):
    def __init__(
        self, request: Request, files: Files, name: str, parameters: Sequence[Parameter]
    ) -> None:
        def build(call: Call) -> str:
            placement = "device" if has_device_arguments(call) else "host"
            placed = request._replace(call=call, placement=placement)
            return _registered(_Program(placed, files)).key

        super().__init__(request, name)
        self._key = _key_of_request(request, files)
        self._specialiser = _SPECIALISERS.setdefault(
            self._key, Specialiser(name, parameters, build)
        )

    def _select(
        self, arguments: tuple[Any, ...], named: dict[str, Any], leaves: list[Any]
    ) -> "_Program":
        keys = self._specialiser.keys_of(arguments, named, _key_of, leaves)
        general = concrete_sizes(self._specialiser.general(keys))
        key = _specialise(self._key, general, True) or _specialise(
            self._key, concrete_sizes(keys), False
        )
        return getattr(_PROGRAMS, key)

    def __repr__(self) -> str:
        return f"<kina.torch function {self._specialiser}>"


_SPECIALISERS: dict[str, Specialiser[str]] = {}


@torch.compiler.assume_constant_result
def _specialise(function_key: str, keys: tuple[Key, ...], is_general: bool) -> str:
    """The key of a call's program, or "" if each size needs its own.

    `torch.compile` runs this, and does not trace the build.
    """
    specialiser = _SPECIALISERS[function_key]
    build = specialiser.build_general if is_general else specialiser.build
    return specialiser.builds.get(keys) or build(keys) or ""


def _key_of(value: Any, name: str, has_type: bool, leaves: list[Any]) -> Key:
    if isinstance(value, torch.Tensor | torch.dtype):
        dtype = value if isinstance(value, torch.dtype) else value.dtype
        if dtype not in KINA_DTYPES:
            raise ArgumentError(f"`{name}` has the dtype {dtype}, and Kina has no such dtype")
        if dtype is value:
            return dtype_key(KINA_DTYPES[dtype])
        leaves.append(value)
        return tensor_key(
            KINA_DTYPES[dtype], tuple(value.shape), "device" if value.is_cuda else "host"
        )
    if isinstance(value, _TorchStructure.records):
        value = dict(value.items())
    elif isinstance(value, _TorchStructure.tuples):
        value = list(value) if isinstance(value, list | torch.Size) else tuple(value)
    elif isinstance(value, int | float) and not has_type:
        value = concrete(value)
    if key := plain_key(value, name, has_type, leaves, _key_of):
        return key
    raise ArgumentError(f"`{name}` holds {describe(value)}, which is not a torch.Tensor")


_PICKLE_FORMAT = 1


def restore(version: int, *given: Any) -> TorchFunction:
    """A function from what `TorchFunction.__reduce__` stored."""
    if version > _PICKLE_FORMAT:
        raise LoadError(
            f"this pickled function is of format {version}, and this Kina reads up to format "
            f"{_PICKLE_FORMAT}: upgrade Kina"
        )
    path, name, defines = given
    return function(path, name, defines=defines)


def _as_tensor(value: Any, needed: TensorType, name: str, marked_axes: tuple[int, ...]) -> Any:
    """The sizes of the marked axes are checked as the program runs."""
    if not needed.shape and is_number(value):
        require_kind(value, needed, name)
        return _number_as_tensor(value, TORCH_DTYPES[needed.dtype])
    if not isinstance(value, torch.Tensor):
        raise mismatch(name, needed, f"{describe(value)}, which is not a torch.Tensor")
    placement = _PLACEMENTS.get(value.device.type, "") if value.layout == torch.strided else ""
    shape = list(value.shape)
    for axis in marked_axes if len(shape) == len(needed.shape) else ():
        shape[axis] = needed.shape[axis]
    found = placement, _NUMPY_NAMES.get(value.dtype, ""), tuple(shape)
    require_type(value, found, needed, name, (_MOVE_TO[needed.placement], ""))
    return value


def _number_as_tensor(value: Any, dtype: Any) -> Any:
    """It is as wide as the number, and `_Program.run` checks that it fits its parameter."""
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    if dtype == torch.bool:
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")
    if torch.compiler.is_compiling():
        # Only arithmetic keeps a number symbolic, so that another value needs no new graph.
        return torch.ones((), dtype=wide, device="cpu") * value
    try:
        return torch.tensor(value, dtype=wide, device="cpu")
    except (OverflowError, ValueError, RuntimeError):
        raise ArgumentError(f"{describe(value)} is out of range") from None


class _Program:
    """An export, or one of its backward passes, as a function of flat lists of tensors."""

    def __init__(self, request: Request, files: Files, key: str | None = None) -> None:
        library, found = load_with_files(request)
        require_unchanged(request, files, found, "kina.torch.function")
        (name,) = library
        self.request, self.files, self.function = request, files, library[name]
        self.key = key or _key_of_request(request, files)
        self.export = self.function.signature
        self.inputs = _TorchStructure(self.export.parameters)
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


_PROGRAMS = SimpleNamespace()
"""By key. In a dict, `torch.compile` would not see those that are added as it traces."""


def _key_of_request(request: Request, files: Files) -> str:
    """`torch.compile` keeps graphs on disk, so a key must mean the same in every process."""
    return hashlib.sha256(ascii((request, files)).encode()).hexdigest()[:32]


def _registered(program: _Program) -> _Program:
    return vars(_PROGRAMS).setdefault(program.key, program)


def _backward_key(key: str, pullback: Pullback) -> str:
    """It says how to build its program, since a graph from disk may be the first to name it."""
    return f"{key}/{json.dumps(pullback)}"


def _program(key: str) -> _Program:
    """A backward pass is built on first use, for just the gradients that are needed."""
    if not hasattr(_PROGRAMS, key):
        primal_key, _, change = key.rpartition("/")
        if not primal_key:
            raise LoadError(
                "this graph calls a Kina function: make it with `kina.torch.function` first"
            )
        primal = _program(primal_key)
        if change == "device":
            request = primal.request._replace(placement="device")
        else:
            pullback = Pullback(*map(tuple, json.loads(change)))
            request = primal.request._replace(pullbacks=(*primal.request.pullbacks, pullback))
        _registered(_Program(request, primal.files, key))
    return getattr(_PROGRAMS, key)


def _holds_number(tensor: Any, needed: TensorType) -> bool:
    """Whether `_number_as_tensor` made it."""
    return tensor.dtype != TORCH_DTYPES[needed.dtype] or tensor.is_cuda != (
        needed.placement == "device"
    )


def _view(tensor: Any) -> Any:
    """The tensor's own memory. DLPack orders a call after the work on PyTorch's current stream."""
    if tensor.is_cuda:
        return tensor.detach().resolve_neg().contiguous()
    return as_numpy(tensor)


def _run(tensors: Sequence[Any], key: str) -> list[Any]:
    return _program(key).run(tensors)


def _describe_results(tensors: Sequence[Any], key: str) -> list[Any]:
    return _program(key).new_results(tensors)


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
        gradients = dict(zip(wrt, _call([*tensors, *seeds.values()], key), strict=True))
    return [gradients.get(position) for position in range(len(tensors))], None


def _call(tensors: Sequence[Any], key: str) -> list[Any]:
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
