"""Kina functions on PyTorch tensors.

Every call is one custom operator, `kina::call`, which names its program by a key. The backward pass
of a program is another program, called in the same way, so autograd goes to any order.
"""

import hashlib
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kina.compiler.cached import load_with_files, new_request
from kina.compiler.request import Pullback, Request
from kina.errors import ArgumentError, CompileError, LoadError
from kina.runtime.arrays import Array, describe, numpy_dtype
from kina.runtime.function import in_order
from kina.runtime.trees import flatten, unflatten
from kina.signature import ELEMENTS, Export, TensorType

__all__ = ["function"]

# By name, so that the types here do not depend on whether PyTorch is installed.
torch: Any = importlib.import_module("torch")

_DTYPES = {name: getattr(torch, element.numpy_name) for name, element in ELEMENTS.items()}
_RECORDS: Any = (dict, torch.nn.ParameterDict)
_TUPLES: Any = (tuple, list, torch.nn.ParameterList)


def function(
    path: str | os.PathLike[str], name: str, *, defines: Mapping[str, float] | None = None
) -> "TorchFunction":
    """Builds the export `name` of a file, as a callable on CPU tensors that autograd can follow."""
    return TorchFunction(new_request(Path(path).absolute(), defines, [name]))


class TorchFunction:
    """Takes an argument for each parameter, by position or name. Records are dicts."""

    def __init__(self, request: Request) -> None:
        program = _Program(request)
        self._request, self._key, self._export = request, program.key, program.export
        self._leaves = program.export.parameter_leaves
        _PROGRAMS.setdefault(program.key, program)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        export = self._export
        values: list[Any] = []
        try:
            if named or len(arguments) != len(export.parameters):
                arguments = in_order(list(export.parameters), arguments, named)
            for value, (name, tree) in zip(arguments, export.parameters.items(), strict=True):
                flatten(_with_dicts(value), tree, name, values)
            tensors = [_as_tensor(x, *leaf) for x, leaf in zip(values, self._leaves, strict=True)]
        except ArgumentError as error:
            raise ArgumentError(f"{export.name}: {error}") from None
        return unflatten(export.result, iter(_call(tensors, self._key)))

    def __repr__(self) -> str:
        return f"<kina.torch function {self._export}>"

    def __deepcopy__(self, _: object) -> "TorchFunction":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # Only what `function` was given is stored, and the file is built again.
        given = str(self._request.source), self._export.name, self._request.defines
        return _restore, (_PICKLE_FORMAT, *given)


_PICKLE_FORMAT = 1


def _restore(version: int, *given: Any) -> TorchFunction:
    """Stored pickles name this function, so it cannot be renamed or moved."""
    if version > _PICKLE_FORMAT:
        raise LoadError(
            f"this pickled function is of format {version}, and this Kina reads up to format "
            f"{_PICKLE_FORMAT}: upgrade Kina"
        )
    path, name, defines = given
    return function(path, name, defines=defines)


def _with_dicts(value: Any) -> Any:
    """`value`, with plain containers in place of PyTorch's containers of parameters."""
    if isinstance(value, _RECORDS):
        return {key: _with_dicts(child) for key, child in value.items()}
    if isinstance(value, _TUPLES):
        return [_with_dicts(child) for child in value]
    return value


def _as_tensor(value: Any, name: str, needed: TensorType) -> Any:
    dtype = _DTYPES[needed.dtype]
    if isinstance(value, torch.Tensor):
        if value.device.type != "cpu" or value.layout != torch.strided:
            got = f"a {value.layout} tensor on {value.device}; it must be dense, and on the CPU"
        elif value.dtype != dtype or tuple(value.shape) != needed.shape:
            got = f"a tensor of {value.dtype} with shape {list(value.shape)}"
        else:
            return value
    elif not needed.shape and _is_number_of(value, dtype):
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")
    else:
        got = f"{describe(value)}, which is not a torch.Tensor"
    raise ArgumentError(f"`{name}` needs {needed}, but got {got}")


def _is_number_of(value: Any, dtype: Any) -> bool:
    if dtype == torch.bool:
        return type(value) is bool
    if dtype.is_floating_point:
        return type(value) in (int, float) and not torch.finfo(dtype).max < abs(value) < torch.inf
    return type(value) is int and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


class _Program:
    """An export, or one of its backward passes, as a function of flat lists of tensors."""

    def __init__(self, request: Request) -> None:
        library, self.files = load_with_files(request)
        (name,) = library
        self.request, self.function = request, library[name]
        self.export = Export(name, self.function.parameters, self.function.result)
        self.parameters = tuple(self.export.parameters.values())
        self.results = [(t.shape, _DTYPES[t.dtype]) for _, t in self.export.result_leaves]
        self.pullbacks: dict[Pullback, _Program] = {}
        if self.files is None:
            raise CompileError(f"{request.source}: error: it changed while it was being built")
        # `torch.compile` keeps graphs on disk, so a key must mean the same in every process.
        self.key = hashlib.sha256(repr((request, self.files)).encode()).hexdigest()[:32]

    def new_results(self) -> list[Any]:
        return [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self.results]

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        results = self.new_results()
        out = unflatten(self.export.result, map(_view, results))
        self.function(*unflatten(self.parameters, map(_view, tensors)), out=out)
        return results

    def backward(self, pullback: Pullback) -> "_Program":
        """It is built on first use, for just the gradients that are needed."""
        if pullback not in self.pullbacks:
            program = _Program(self.request._replace(pullbacks=(*self.request.pullbacks, pullback)))
            if program.files != self.files:
                raise CompileError(
                    f"{self.request.source}: error: it or an import has changed since "
                    f"`{self.export.name}` was built, so its gradient would be that of another "
                    "function; call `kina.torch.function` again"
                )
            self.pullbacks[pullback] = _PROGRAMS.setdefault(program.key, program)
        return self.pullbacks[pullback]


_PROGRAMS: dict[str, _Program] = {}


def _view(tensor: Any) -> Array:
    """The tensor's own memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.resolve_neg().view(torch.int16).numpy().view(numpy_dtype("BF16"))
    return tensor.numpy(force=True)


def _run(tensors: Sequence[Any], key: str) -> list[Any]:
    return _PROGRAMS[key].run(tensors)


def _describe_results(_: Sequence[Any], key: str) -> list[Any]:
    return _PROGRAMS[key].new_results()


def _save(ctx: Any, inputs: tuple[Sequence[Any], str], output: object) -> None:
    tensors, ctx.key = inputs
    ctx.save_for_backward(*tensors)
    # An unused result gets no seed: a zero would turn its infinite derivatives into NaN.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[list[Any], None]:
    tensors, program = ctx.saved_tensors, _PROGRAMS[ctx.key]
    wrt = tuple(position for position, needed in enumerate(ctx.needs_input_grad[0]) if needed)
    seeds = {
        position: cotangent
        for position, cotangent in enumerate(cotangents)
        if cotangent is not None and program.results[position][1].is_floating_point
    }
    gradients: dict[int, Any] = {}
    if seeds:
        key = program.backward(Pullback(wrt, tuple(seeds))).key
        gradients = dict(zip(wrt, _call([*tensors, *seeds.values()], key), strict=True))
    return [gradients.get(position) for position in range(len(tensors))], None


def _call(tensors: Sequence[Any], key: str) -> list[Any]:
    # PyTorch would silently take the operator's result for a constant.
    for tensor in tensors:
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise ArgumentError(
                "a Kina function takes no tangents from PyTorch's forward mode; "
                "export one that uses `forwardMode`"
            )
    return _operator(tensors, key)


_operator = torch.library.custom_op(
    "kina::call", _run, mutates_args=(), schema="(Tensor[] tensors, str key) -> Tensor[]"
)
_operator.register_fake(_describe_results)
_operator.register_autograd(_backward, setup_context=_save)
