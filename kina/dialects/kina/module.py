"""What a module of the dialect holds besides ops: its version, its exports and source positions."""

import json
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation

from kina.symbolic import RunTimeSizes

FORMAT_VERSION = 2
"""The version of the printed dialect. Version 1 had no run-time sizes."""

VERSION_ATTRIBUTE = "kina.version"
SIGNATURE_ATTRIBUTE = "kina.signature"
SIZES_ATTRIBUTE = "kina.run_time_sizes"
BOUND_ATTRIBUTE = "kina.bound"

Tree: TypeAlias = "list[Tree] | dict[str, Tree] | None"
"""The structure of a value: a list is a tuple, a dict is a record, and None is a tensor."""


def leaf_count(tree: Tree) -> int:
    if tree is None:
        return 1
    return sum(map(leaf_count, tree.values() if isinstance(tree, dict) else tree))


class Signature(NamedTuple):
    """How an exported function's flat arguments and results group into trees.

    Leaves go depth first, with the fields of a record sorted by name.
    """

    parameters: dict[str, Tree]
    result: Tree

    def attach(self, function: FuncOp) -> None:
        function.attributes[SIGNATURE_ATTRIBUTE] = StringAttr(json.dumps(self._asdict()))

    @staticmethod
    def of(function: FuncOp) -> "Signature | None":
        """The signature of `function`, or None if it has none."""
        text = function.attributes.get(SIGNATURE_ATTRIBUTE)
        return Signature(**json.loads(text.data)) if isinstance(text, StringAttr) else None


def attach_run_time_sizes(function: FuncOp, sizes: RunTimeSizes) -> None:
    if sizes.sources:
        function.attributes[SIZES_ATTRIBUTE] = StringAttr(json.dumps(sizes.to_json()))


def run_time_sizes(function: FuncOp) -> RunTimeSizes:
    """Those of an export. One whose sizes are all fixed has no sources."""
    text = function.attributes.get(SIZES_ATTRIBUTE)
    if isinstance(text, StringAttr):
        return RunTimeSizes.from_json(json.loads(text.data))
    return RunTimeSizes({})


def attach_bound_parameters(function: FuncOp, names: list[str]) -> None:
    function.attributes[BOUND_ATTRIBUTE] = StringAttr(json.dumps(names))


def bound_parameters(function: FuncOp) -> list[str] | None:
    """Those that `kina-bind` is to replace by a handle, or None if it is to leave the export."""
    text = function.attributes.get(BOUND_ATTRIBUTE)
    return json.loads(text.data) if isinstance(text, StringAttr) else None


def new_module(functions: list[FuncOp]) -> ModuleOp:
    return ModuleOp([*functions], {VERSION_ATTRIBUTE: IntegerAttr(FORMAT_VERSION, i64)})


def source_location(file: str, line: int, column: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


def describe_location(location: Attribute) -> str:
    if not isinstance(location, FileLineColLoc):
        return "<unknown>"
    return f"{location.filename.data}:{location.line.data}:{location.column.data}"


def is_in_library(location: Attribute, caller: Attribute) -> bool:
    """Whether `location` is in a library module, such as `<nn>`, that `caller` is outside of."""
    if not isinstance(location, FileLineColLoc) or not isinstance(caller, FileLineColLoc):
        return False
    return location.filename.data.startswith("<") and location.filename != caller.filename


def is_public(op: Operation) -> bool:
    """Whether `op` is a function that callers outside the module may use."""
    return isinstance(op, FuncOp) and op.sym_visibility in (None, StringAttr("public"))
