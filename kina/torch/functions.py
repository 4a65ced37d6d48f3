"""Kina functions on PyTorch tensors: from the arguments of a call to its program."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from kina.compiler.cached import Files, load_outline, new_request, path_of
from kina.compiler.request import Request
from kina.compiler.specialiser import Specialiser, has_device_arguments
from kina.errors import ArgumentError, LoadError
from kina.runtime.argument_keys import Key, dtype_key, plain_key, tensor_key
from kina.runtime.arguments import bind, is_number, mismatch, require_kind, require_type
from kina.runtime.arrays import describe
from kina.signature import ELEMENTS, TensorType
from kina.specialisation import Call, Declaration, Parameter
from kina.torch.custom_op import (
    PROGRAMS,
    Program,
    TorchStructure,
    call_program,
    key_of_request,
    program_of,
    registered,
)
from kina.torch.modules import KINA_DTYPES, TORCH_DTYPES, torch
from kina.torch.traced_sizes import concrete, concrete_sizes

_NUMPY_NAMES = {dtype: ELEMENTS[name].numpy_name for dtype, name in KINA_DTYPES.items()}
_PLACEMENTS = {"cpu": "host", "cuda": "device"}
_MOVE_TO = {
    "host": "; it must be dense, and on the CPU",
    "device": "; it must be dense, and on the GPU",
}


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
    parameters, is_fully_annotated, _ = outline.get(name, Declaration([], True))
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
    ) -> Program:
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
        return program.outputs.unflatten(call_program(tensors, program.key))

    def __deepcopy__(self, _: object) -> "TorchFunction":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # Only what `function` was given is stored, and the file is built again.
        request = self._request
        return restore, (_PICKLE_FORMAT, request.name, *(request.exports or ()), request.defines)


class _ExportedFunction(TorchFunction):
    def __init__(self, request: Request, files: Files) -> None:
        self._program = registered(Program(request, files))
        super().__init__(request, self._program.export.name)

    def _select(
        self, arguments: tuple[Any, ...], named: dict[str, Any], leaves: list[Any]
    ) -> Program:
        parameters = self._program.export.parameters
        if named or len(arguments) != len(parameters):
            arguments = bind(list(parameters), arguments, named)
        leaves += self._program.inputs.flatten_children(arguments)
        return _placed(self._program, leaves)

    def __repr__(self) -> str:
        return f"<kina.torch function {self._program.export}>"


def _placed(program: Program, leaves: Sequence[Any]) -> Program:
    """`program`, or its build for the GPU if it is given a CUDA tensor that it cannot take."""
    for value, needed in zip(leaves, program.inputs.leaves, strict=True):
        if isinstance(value, torch.Tensor) and value.is_cuda and needed.placement == "host":
            return getattr(PROGRAMS, _key_on_device(program.key))
    return program


@torch.compiler.assume_constant_result
def _key_on_device(key: str) -> str:
    return program_of(f"{key}/device").key


class _SpecialisingFunction(TorchFunction):
    def __init__(
        self, request: Request, files: Files, name: str, parameters: Sequence[Parameter]
    ) -> None:
        def build(call: Call) -> str:
            placement = "device" if has_device_arguments(call) else "host"
            placed = request._replace(call=call, placement=placement)
            return registered(Program(placed, files)).key

        super().__init__(request, name)
        self._key = key_of_request(request, files)
        self._specialiser = _SPECIALISERS.setdefault(
            self._key, Specialiser(name, parameters, build)
        )

    def _select(
        self, arguments: tuple[Any, ...], named: dict[str, Any], leaves: list[Any]
    ) -> Program:
        keys = self._specialiser.keys_of(arguments, named, _key_of, leaves)
        general = concrete_sizes(self._specialiser.general(keys))
        key = _specialise(self._key, general, True) or _specialise(
            self._key, concrete_sizes(keys), False
        )
        return getattr(PROGRAMS, key)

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
    if isinstance(value, TorchStructure.records):
        value = dict(value.items())
    elif isinstance(value, TorchStructure.tuples):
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
    """It is as wide as the number, and `Program.run` checks that it fits its parameter."""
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
