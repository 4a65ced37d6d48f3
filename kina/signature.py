"""What a built library says of itself: its functions' types, and the codes that they return.

The compiler writes this and the runtime reads it, so it depends on neither.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from kina.symbolic import RunTimeSizes, Size, fixed, is_fixed, parse_size, product, substitute

LIBRARY_FORMAT = 2
"""The version of the signatures' JSON, and of the way into a library from Python.

Format 1 is the same without run-time sizes and handles.
"""

SIGNATURES_SYMBOL = "kina_signatures"
PYTHON_SYMBOL = "kina_python"
PROFILE_SYMBOL = "kina_profile_report"
DEVICE_SYMBOLS = (
    "kina_device_call",
    "kina_device_failure",
    "kina_device_call_with_numbers",
    "kina_device_find_arrays",
)


HANDLE = "handle"
"""The first parameter of an export that `bind` has split. As a keyword, it is no user's."""


def preparer_of(export: str) -> str:
    """The export that makes its handle. No source name has a point."""
    return f"{export}.prepare"


class Status(IntEnum):
    """What a function of a library returns. The header has each with `KINA_` before it."""

    OK = 0
    BAD_DESCRIPTOR = 1
    INDEX_OUT_OF_RANGE = 2
    OUT_OF_MEMORY = 3
    NO_DEVICE = 4
    UNSUPPORTED_CPU = 5
    OVERLAPPING_RESULTS = 6
    DEVICE_FAILED = 7
    INTERRUPTED = 8
    """A signal handler of Python raised. A caller in C never gets this, and the header omits it."""
    BAD_SIZE = 9
    BAD_FILE = 10
    STRAY_ACCESS = 100
    """Only a checked build gives this, so the header omits it too."""


STATUS_TEXT = {
    Status.OK: "success",
    Status.BAD_DESCRIPTOR: "a descriptor is null, or has the wrong sizes, strides or alignment",
    Status.INDEX_OUT_OF_RANGE: "index out of range",
    Status.OUT_OF_MEMORY: "out of memory",
    Status.NO_DEVICE: "no device was found",
    Status.UNSUPPORTED_CPU: "this CPU lacks instructions that the library was built for",
    Status.OVERLAPPING_RESULTS: "two results overlap in memory",
    Status.DEVICE_FAILED: "a call to the GPU driver failed",
    Status.BAD_SIZE: "a run-time size breaks a requirement of the program",
    Status.BAD_FILE: "a file cannot be read, is damaged, or does not fit the tree",
}


class Element(NamedTuple):
    numpy_name: str
    c_name: str
    itemsize: int


ELEMENTS = {
    "F16": Element("float16", "uint16_t", 2),
    "BF16": Element("bfloat16", "uint16_t", 2),
    "F32": Element("float32", "float", 4),
    "F64": Element("float64", "double", 8),
    "I32": Element("int32", "int32_t", 4),
    "I64": Element("int64", "int64_t", 8),
    "U32": Element("uint32", "uint32_t", 4),
    "Bool": Element("bool", "uint8_t", 1),
    "I8": Element("int8", "int8_t", 1),
    "U8": Element("uint8", "uint8_t", 1),
}
"""A built library knows a dtype by its position here, so a new one goes at the end."""


_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
ARGUMENT_FLAGS = _C_CONTIGUOUS | _ALIGNED
"""NumPy's flags of an array that compiled code can read as it is."""
RESULT_FLAGS = ARGUMENT_FLAGS | _WRITEABLE

C_DEFINES = {
    **{f"KINA_{code.name}": code.value for code in Status},
    "KINA_DTYPE_COUNT": len(ELEMENTS),
    "KINA_ARGUMENT_FLAGS": ARGUMENT_FLAGS,
    "KINA_RESULT_FLAGS": RESULT_FLAGS,
}
"""How the support C knows the above."""


@dataclass(frozen=True, repr=False)
class TensorType:
    dtype: str
    """As Kina spells it, such as `F32`."""
    shape: tuple[Size, ...]
    """A size that is no `int` is known only at run time."""
    placement: str = "host"
    """Or `device`."""

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * ELEMENTS[self.dtype].itemsize

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        return tuple(map(fixed, self.shape))

    def at(self, sizes: Mapping[str, Size]) -> "TensorType":
        """With these values for the run-time sizes that they name."""
        if is_fixed(self.shape):
            return self
        return replace(self, shape=tuple(substitute(size, sizes) for size in self.shape))

    def __repr__(self) -> str:
        placement = "" if self.placement == "host" else f", @{self.placement}"
        return f"tensor<{self.dtype}, {list(self.shape)}{placement}>"


Type: TypeAlias = "TensorType | tuple[Type, ...] | dict[str, Type]"
"""The fields of a record are in sorted order."""


def children(tree: "tuple[Type, ...] | dict[str, Type]") -> list[tuple[str, Type]]:
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [(str(key), child) for key, child in items]


def leaves(tree: Type, path: str) -> Iterator[tuple[str, TensorType]]:
    """Each leaf in order, with its name: `path`, then the fields and positions down to it."""
    if isinstance(tree, TensorType):
        yield path, tree
        return
    for key, child in children(tree):
        yield from leaves(child, f"{path}.{key}" if path else key)


def tree_at(tree: Type, sizes: Mapping[str, Size]) -> Type:
    """`TensorType.at` of each leaf."""
    if isinstance(tree, dict):
        return {name: tree_at(child, sizes) for name, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(tree_at(child, sizes) for child in tree)
    return tree.at(sizes)


def spell(tree: Type) -> str:
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{name}: {spell(child)}" for name, child in tree.items()) + "}"
    if isinstance(tree, tuple):
        return "(" + ", ".join(map(spell, tree)) + ")"
    return repr(tree)


class Export(NamedTuple):
    name: str
    parameters: dict[str, Type]
    result: Type
    sizes: RunTimeSizes = RunTimeSizes({})

    def at(self, sizes: Mapping[str, int]) -> "Export":
        """With all of its run-time sizes fixed."""
        parameters = {name: tree_at(tree, sizes) for name, tree in self.parameters.items()}
        return Export(self.name, parameters, tree_at(self.result, sizes))

    @property
    def parameter_leaves(self) -> list[tuple[str, TensorType]]:
        return [leaf for name, tree in self.parameters.items() for leaf in leaves(tree, name)]

    @property
    def result_leaves(self) -> list[tuple[str, TensorType]]:
        return list(leaves(self.result, "result"))

    def __str__(self) -> str:
        parameters = ", ".join(f"{name}: {spell(tree)}" for name, tree in self.parameters.items())
        marked = ", ".join(f"?{name}" for name in self.sizes.sources)
        return f"{self.name}{marked and f'<{marked}>'}({parameters}) -> {spell(self.result)}"


def write_signatures(
    exports: Sequence[Export], symbols: Sequence[str], library_symbols: Mapping[str, str]
) -> str:
    functions = [
        {
            "name": export.name,
            "symbol": symbol,
            "parameters": [[name, _to_json(tree)] for name, tree in export.parameters.items()],
            "result": _to_json(export.result),
            **({"sizes": export.sizes.to_json()} if export.sizes.sources else {}),
        }
        for export, symbol in zip(exports, symbols, strict=True)
    ]
    used = {word: library_symbols[word] for word in ("last_error", "release")}
    document = {"format": LIBRARY_FORMAT, "functions": functions, **used}
    return json.dumps(document, separators=(",", ":"))


def read_exports(document: dict[str, Any]) -> list[Export]:
    return [
        Export(
            function["name"],
            {name: _from_json(tree) for name, tree in function["parameters"]},
            _from_json(function["result"]),
            RunTimeSizes.from_json(function["sizes"]) if "sizes" in function else RunTimeSizes({}),
        )
        for function in document["functions"]
    ]


def _to_json(tree: Type) -> dict[str, Any]:
    if isinstance(tree, dict):
        return {"record": {name: _to_json(child) for name, child in tree.items()}}
    if isinstance(tree, tuple):
        return {"tuple": [_to_json(child) for child in tree]}
    placement = {} if tree.placement == "host" else {"placement": tree.placement}
    shape = [size if isinstance(size, int) else str(size) for size in tree.shape]
    return {"dtype": tree.dtype, "shape": shape, **placement}


def _from_json(data: dict[str, Any]) -> Type:
    if "record" in data:
        return {name: _from_json(child) for name, child in data["record"].items()}
    if "tuple" in data:
        return tuple(_from_json(child) for child in data["tuple"])
    shape = tuple(parse_size(size) if isinstance(size, str) else size for size in data["shape"])
    return TensorType(data["dtype"], shape, data.get("placement", "host"))
