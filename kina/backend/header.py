"""The C header of a library."""

import hashlib
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from kina.backend.c_names import Scope
from kina.backend.native import C_FILES
from kina.signature import (
    ELEMENTS,
    STATUS_TEXT,
    Export,
    TensorType,
    Type,
    children,
    leaves,
    spell,
)

_TEMPLATES = Path(__file__).with_name("templates")
_ALIGNMENT = 64
_HELPER_SUFFIXES = ("_BYTES", "_bind", "_alloc", "_free")


class _Struct(NamedTuple):
    """The C form of a tree that has at least one leaf."""

    tag: str
    members: list[str]
    """The way from a value of it to each leaf, such as `.layers.w`."""


class CInterface:
    """The public names of a library, and the header that declares them."""

    def __init__(self, exports: Sequence[Export], prefix: str, scope: Scope) -> None:
        self.exports = exports
        self.symbols = [scope.claim(f"{prefix}_{export.name}") for export in exports]
        self._writer = _Writer(scope)
        for export, symbol in zip(exports, self.symbols, strict=True):
            self._writer.declare(export, symbol)
        # These come last, so that they never take a name from the program.
        self.list_symbol = scope.claim(f"{prefix}_exports")
        self.error_symbol = scope.claim(f"{prefix}_last_error")

    @property
    def public(self) -> list[str]:
        return [*self.symbols, self.list_symbol, self.error_symbol]

    def header(self, binary: bytes) -> str:
        """Its guard is that of `binary`, so another library's header is never taken for it."""
        statuses = [(f"KINA_{code.name}", code.value, text) for code, text in STATUS_TEXT.items()]
        return _fill(
            "library",
            guard=f"KINA_LIBRARY_{hashlib.sha256(binary).hexdigest()[:16].upper()}",
            claims="".join(_fill("claim", symbol=symbol) for symbol in self.symbols),
            codes="\n".join(f"  {name} = {value},  // {text}" for name, value, text in statuses),
            cases="\n".join(f'    case {name}: return "{text}";' for name, _, text in statuses),
            export_info=C_FILES["export_info.h"].read_text("utf-8"),
            list_symbol=self.list_symbol,
            error_symbol=self.error_symbol,
            memrefs="\n".join(self._writer.memrefs.values()),
            declarations="\n".join(self._writer.parts),
        )


def is_generated(header: bytes) -> bool:
    """Whether replacing `header` would lose nothing that a person wrote."""
    return not header or b"// Written by kinac." in header


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self.memrefs: dict[str, str] = {}
        self.parts: list[str] = []
        self._scope = scope
        self._structs: dict[str, _Struct] = {}

    def declare(self, export: Export, symbol: str) -> None:
        self.parts.append(_comment(str(export)))
        self._flat_function(export, symbol)
        # A tuple of results is passed as its components, so that each can be a parameter's tree.
        trees = list(export.parameters.items())
        if isinstance(export.result, tuple):
            trees += [(f"result_{key}", tree) for key, tree in children(export.result)]
        else:
            trees.append(("result", export.result))
        self._tree_function(symbol, [(name, tree) for name, tree in trees if _has_leaves(tree)])

    def _flat_function(self, export: Export, symbol: str) -> None:
        names = Scope()
        parameters = [
            f"const struct {self._memref(tensor)} *{names.claim(path)}"
            for path, tensor in export.parameter_leaves + export.result_leaves
        ]
        self.parts.append(f"{_call(f'int32_t {symbol}', parameters or ['void'])};\n")

    def _tree_function(self, symbol: str, trees: list[tuple[str, Type]]) -> None:
        names = Scope(lambda name: name == symbol)
        parameters: list[str] = []
        arguments: list[str] = []
        for name, tree in trees:
            struct = self._struct(tree, f"{symbol}_{name}")
            self._helpers(self._scope.claim(f"{symbol}_{name}", _HELPER_SUFFIXES), tree, struct)
            parameter = names.claim(name)
            parameters.append(f"const struct {struct.tag} *{parameter}")
            arguments += [_address(parameter, member) for member in struct.members]
        head = f"static inline int32_t {self._scope.claim(f'{symbol}_trees')}"
        body = textwrap.indent(_call(f"return {symbol}", arguments), "  ")
        self.parts.append(f"{_call(head, parameters or ['void'])} {{\n{body};\n}}\n")

    def _helpers(self, name: str, tree: Type, struct: _Struct) -> None:
        tensors = [tensor for _, tensor in leaves(tree, "")]
        statements: list[str] = []
        offset = 0
        for member, tensor in zip(struct.members, tensors, strict=True):
            data = f"({ELEMENTS[tensor.dtype].c_name} *)(void *)((char *)memory + {offset})"
            view = self._memref(tensor).replace("memref", "view")
            place = f"tree->{member[1:]}" if member else "*tree"
            statements.append(f"  {place} = {view}({', '.join([data, *map(str, tensor.shape)])});")
            offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        helpers = _fill(
            "tree",
            name=name,
            tag=struct.tag,
            bytes=str(offset),
            bind="\n".join(statements),
            block=f"tree->{f'{struct.members[0]}.allocated'[1:]}",
            element=ELEMENTS[tensors[0].dtype].c_name,
        )
        self.parts.append(helpers)

    def _struct(self, tree: Type, name: str) -> _Struct:
        """Equal trees share one struct, so that one function's result is another's argument."""
        if isinstance(tree, TensorType):
            return _Struct(self._memref(tree), [""])
        if spell(tree) not in self._structs:
            self._structs[spell(tree)] = self._new_struct(tree, name)
        return self._structs[spell(tree)]

    def _new_struct(self, tree: tuple[Type, ...] | dict[str, Type], name: str) -> _Struct:
        fields = Scope()
        lines: list[str] = []
        members: list[str] = []
        for key, child in children(tree):
            if not _has_leaves(child):
                continue
            field = fields.claim(key if isinstance(tree, dict) else f"_{key}")
            struct = self._struct(child, f"{name}_{key}")
            note = f"  // {child}" if isinstance(child, TensorType) else ""
            lines.append(f"  struct {struct.tag} {field};{note}\n")
            members += [f".{field}{member}" for member in struct.members]
        tag = self._scope.claim(f"{name}_tree")
        self.parts.append(f"struct {tag} {{\n{''.join(lines)}}};\n")
        return _Struct(tag, members)

    def _memref(self, tensor: TensorType) -> str:
        rank = len(tensor.shape)
        suffix = f"{tensor.dtype.lower()}_{rank}"
        if suffix not in self.memrefs:
            self.memrefs[suffix] = _fill(
                "memref",
                suffix=suffix,
                guard=f"KINA_MEMREF_{suffix.upper()}",
                element=ELEMENTS[tensor.dtype].c_name,
                axes=f"\n  int64_t sizes[{rank}], strides[{rank}];" if rank else "",
                sizes="".join(f", int64_t size{axis}" for axis in range(rank)),
                layout="".join(f", {{{', '.join(part)}}}" for part in _dense_layout(rank)),
            )
        return f"kina_memref_{suffix}"


def _dense_layout(rank: int) -> Iterator[list[str]]:
    if rank:
        sizes = [f"size{axis}" for axis in range(rank)]
        yield sizes
        yield [" * ".join(sizes[axis + 1 :]) or "1" for axis in range(rank)]


def _has_leaves(tree: Type) -> bool:
    return any(leaves(tree, ""))


def _address(parameter: str, member: str) -> str:
    return f"&{parameter}->{member[1:]}" if member else parameter


def _call(head: str, items: Sequence[str]) -> str:
    line = f"{head}({', '.join(items)})"
    return line if len(line) < 96 else f"{head}(\n    " + ",\n    ".join(items) + ")"


def _comment(text: str) -> str:
    # A backslash, or the trigraph for one, would carry the comment on to the next line.
    plain = "".join(c if " " <= c <= "~" and c not in "\\?" else "_" for c in text)
    return textwrap.fill(plain, 100, initial_indent="// ", subsequent_indent="//     ")


def _fill(template: str, **values: str) -> str:
    return Template((_TEMPLATES / f"{template}.h.in").read_text("utf-8")).substitute(values)
