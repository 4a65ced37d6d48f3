"""The C header of a library."""

import hashlib
import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from kina.backend.c_names import Scope
from kina.backend.native import C_FILES
from kina.signature import (
    ELEMENTS,
    HANDLE,
    STATUS_TEXT,
    Export,
    TensorType,
    Type,
    children,
    leaves,
    preparer_of,
)
from kina.symbolic import RunTimeSizes, fixed, is_fixed

_TEMPLATES = Path(__file__).with_name("templates")
_ALIGNMENT = 64
_HELPER_SUFFIXES = ("_BYTES", "_bind", "_alloc", "_free")
_SIZED_HELPER_SUFFIXES = ("_lay_out", "_bytes", "_bind", "_alloc", "_free")


class _Struct(NamedTuple):
    """The C form of a tree that has at least one leaf."""

    tag: str
    members: list[str]
    """The way from a value of it to each leaf, such as `.layers.w`."""


class _Sizes(NamedTuple):
    """How the helpers of one export find the sizes of its leaves, in an array `shapes`."""

    struct: str
    starts: list[int]
    """Where the sizes of each leaf start, and last where they all end."""
    read: str
    """Statements that put the run-time sizes there."""
    complete: str
    """A call that fills in the rest."""


class _Loadable(NamedTuple):
    """A tree that a weights file can fill, and where its leaves are among its export's."""

    name: str
    members: list[str]
    export: int
    first_leaf: int
    root: str
    """What its leaves' names start with, or a name as long."""


class CInterface:
    """The public names of a library, and the header that declares them."""

    def __init__(
        self, exports: Sequence[Export], prefix: str, scope: Scope, with_loader: bool
    ) -> None:
        self.exports = exports
        self.symbols = [scope.claim(f"{prefix}_{export.name}") for export in exports]
        self.library_symbols: dict[str, str] = {}
        """The functions that belong to no export, by what follows the prefix."""

        def library_symbol(word: str) -> str:
            if word not in self.library_symbols:
                self.library_symbols[word] = scope.claim(f"{prefix}_{word}")
            return self.library_symbols[word]

        self._writer = _Writer(scope, library_symbol)
        served = {preparer_of(x.name): s for x, s in zip(exports, self.symbols, strict=True)}
        for number, (export, symbol) in enumerate(zip(exports, self.symbols, strict=True)):
            self._writer.declare(export, symbol, number, served.get(export.name))
        # These come as late as they can, so that they take no name from the program.
        if with_loader:
            self._writer.declare_loaders()
        self._has_sizes = any(export.sizes.sources for export in exports)
        for word in "exports", "last_error", "set_threads", "release", *["call"] * self._has_sizes:
            library_symbol(word)

    @property
    def public(self) -> list[str]:
        return [*self.symbols, *self.library_symbols.values()]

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
            sizes=_fill("sizes", **self.library_symbols) if self._has_sizes else "",
            memrefs="\n".join(self._writer.memrefs.values()),
            declarations="\n".join(self._writer.parts),
            **self.library_symbols,
        )


def is_generated(header: bytes) -> bool:
    """Whether replacing `header` would lose nothing that a person wrote."""
    return not header or b"// Written by kinac." in header


class _Writer:
    def __init__(self, scope: Scope, library_symbol: Callable[[str], str]) -> None:
        self.memrefs: dict[str, str] = {}
        self.parts: list[str] = []
        self._scope, self._library_symbol = scope, library_symbol
        self._structs: dict[str, _Struct] = {}
        self._loadable: list[_Loadable] = []

    def declare(self, export: Export, symbol: str, number: int, served: str | None) -> None:
        """If `export` makes a handle, `served` is the symbol of the export that takes it."""
        self.parts.append(_comment(str(export._replace(sizes=RunTimeSizes({})))))
        for requirement in export.sizes.requirements:
            self.parts.append(_comment(f"Needs {requirement.margin} >= 0: {requirement.message}"))
        self._flat_function(export, symbol)
        # A tuple of results is passed as its components, so that each can be a parameter's tree.
        trees = list(export.parameters.items())
        if served:
            trees.append((HANDLE, export.result))
        elif isinstance(export.result, tuple):
            trees += [(f"result_{key}", tree) for key, tree in children(export.result)]
        else:
            trees.append(("result", export.result))
        trees, owner = [each for each in trees if _has_leaves(each[1])], served or symbol
        sizes = self._sizes(export, symbol, owner, number) if export.sizes.sources else None
        helpers: list[str] = []
        first_leaf = 0
        for name, tree in trees:
            if served or name != HANDLE:  # a handle's are declared with what makes it
                helpers.append(self._tree_helpers(f"{owner}_{name}", tree, sizes, first_leaf))
            placements = [tensor.placement for _, tensor in leaves(tree, "")]
            if name != HANDLE and "device" not in placements:
                members = self._struct(tree, name).members
                self._loadable.append(_Loadable(helpers[-1], members, number, first_leaf, name))
            first_leaf += len(placements)
        function = self._tree_function(symbol, owner, trees)
        if served and all(tensor.placement == "host" for _, tensor in export.result_leaves):
            self._handle_maker(served, function, trees, helpers[-1], sizes)

    def declare_loaders(self) -> None:
        if not self._loadable:
            return
        symbols = {word: self._library_symbol(word) for word in ("load", "exports")}
        self.parts.append(_fill("loader", **symbols))
        for tree in self._loadable:
            addresses = (_address("tree", member) for member in tree.members)
            helper = _fill(
                "load",
                function=self._scope.claim(f"{tree.name}_load"),
                name=tree.name,
                leaves=",\n      ".join(addresses),
                export=str(tree.export),
                first=str(tree.first_leaf),
                count=str(len(tree.members)),
                root_length=str(len(tree.root)),
                **symbols,
            )
            self.parts.append(helper)

    def _sizes(self, export: Export, symbol: str, owner: str, number: int) -> _Sizes:
        """Declares the struct of an export's run-time sizes, and the function that reads them."""
        struct, fields = self._scope.claim(f"{symbol}_sizes", ["_of"]), Scope()
        sources = {fields.claim(name): source for name, source in export.sizes.sources.items()}
        names = Scope(lambda name: name in (struct, "sizes"))
        parameters: dict[str, str] = {}
        leaf_addresses: list[str] = []
        for name, tree in export.parameters.items():
            if _has_leaves(tree):
                tag, members = self._struct(tree, f"{owner}_{name}")
                parameter = names.claim(name)
                parameters[parameter] = f"const struct {tag} *{parameter}"
                leaf_addresses += [_address(parameter, member) for member in members]
        values = [f"({leaf_addresses[leaf]})->sizes[{axis}]" for leaf, axis in sources.values()]
        self.parts += [
            f"typedef struct {struct} {{\n  int64_t {', '.join(sources)};\n}} {struct};\n",
            f"{_call(f'static inline {struct} {struct}_of', list(parameters.values()))} {{",
            f"  {', '.join(f'(void){parameter}' for parameter in parameters)};",
            f"  const {struct} sizes = {{{', '.join(values)}}};\n  return sizes;\n}}\n",
        ]
        ranks = (len(tensor.shape) for _, tensor in export.parameter_leaves + export.result_leaves)
        starts = [0, *itertools.accumulate(ranks)]
        read = (f"  shapes[{starts[at] + axis}] = sizes.{f};" for f, (at, axis) in sources.items())
        complete, exports = map(self._library_symbol, ("shapes", "exports"))
        return _Sizes(
            struct, starts, "\n".join(read), f"{complete}({exports}() + {number}, shapes)"
        )

    def _flat_function(self, export: Export, symbol: str) -> None:
        names = Scope()
        parameters = [
            f"const struct {self._memref(tensor)} *{names.claim(path)}"
            for path, tensor in export.parameter_leaves + export.result_leaves
        ]
        self.parts.append(f"{_call(f'int32_t {symbol}', parameters or ['void'])};\n")

    def _tree_function(self, symbol: str, owner: str, trees: list[tuple[str, Type]]) -> str:
        names = Scope(lambda name: name == symbol)
        parameters: list[str] = []
        arguments: list[str] = []
        for name, tree in trees:
            struct, parameter = self._struct(tree, f"{owner}_{name}"), names.claim(name)
            parameters.append(f"const struct {struct.tag} *{parameter}")
            arguments += [_address(parameter, member) for member in struct.members]
        function = self._scope.claim(f"{symbol}_trees")
        head = f"static inline int32_t {function}"
        body = textwrap.indent(_call(f"return {symbol}", arguments), "  ")
        self.parts.append(f"{_call(head, parameters or ['void'])} {{\n{body};\n}}\n")
        return function

    def _handle_maker(
        self,
        served: str,
        prepare: str,
        trees: list[tuple[str, Type]],
        handle: str,
        sizes: _Sizes | None,
    ) -> None:
        names = Scope(lambda name: name in (HANDLE, "code") or not self._scope.is_free(name))
        tags = {names.claim(name): self._struct(tree, name).tag for name, tree in trees[:-1]}
        parameters = (f"const struct {tag} *{name}" for name, tag in tags.items())
        read = [f"{sizes.struct}_of({', '.join(tags)})"] if sizes else []
        maker = _fill(
            "bind",
            name=self._scope.claim(f"{served}_bind"),
            function=served,
            handle=handle,
            parameters=", ".join([f"{handle} *{HANDLE}", *parameters]),
            allocation=", ".join([HANDLE, *read]),
            prepare=prepare,
            arguments=", ".join([*tags, HANDLE]),
            release=self._library_symbol("release"),
        )
        self.parts.append(maker)

    def _tree_helpers(self, name: str, tree: Type, sizes: _Sizes | None, first_leaf: int) -> str:
        """Declares a tree's type and its helpers, and gives the name of the type."""
        struct, tensors = self._struct(tree, name), [tensor for _, tensor in leaves(tree, "")]
        if sizes and not all(is_fixed(tensor.shape) for tensor in tensors):
            return self._sized_helpers(name, tensors, struct, sizes, first_leaf)
        return self._helpers(name, tensors, struct)

    def _helpers(self, name: str, tensors: list[TensorType], struct: _Struct) -> str:
        statements: list[str] = []
        offset = 0
        for member, tensor in zip(struct.members, tensors, strict=True):
            address = f"(void *)((char *)memory + {offset})"
            statements.append(self._bind(member, tensor, address, list(map(str, tensor.shape))))
            offset += fixed(tensor.nbytes + -tensor.nbytes % _ALIGNMENT)
        name = self._scope.claim(name, _HELPER_SUFFIXES)
        common = _helper_fields(name, tensors, struct, statements)
        self.parts.append(_fill("tree", bytes=str(offset), **common))
        return name

    def _sized_helpers(
        self, name: str, tensors: list[TensorType], struct: _Struct, sizes: _Sizes, first_leaf: int
    ) -> str:
        statements: list[str] = []
        for leaf, (member, tensor) in enumerate(zip(struct.members, tensors, strict=True)):
            shape = [f"shapes[{n}]" for n in range(*sizes.starts[first_leaf + leaf :][:2])]
            nbytes = " * ".join([*shape, str(ELEMENTS[tensor.dtype].itemsize)])
            padded = f"({nbytes} + {_ALIGNMENT - 1}) / {_ALIGNMENT} * {_ALIGNMENT}"
            statements += [
                self._bind(member, tensor, "at", shape),
                f"  at += (uintptr_t)({padded});",
            ]
        name = self._scope.claim(name, _SIZED_HELPER_SUFFIXES)
        helpers = _fill(
            "sized_tree",
            sizes=sizes.struct,
            count=str(sizes.starts[-1]),
            read=sizes.read,
            complete=sizes.complete,
            **_helper_fields(name, tensors, struct, statements),
        )
        self.parts.append(helpers)
        return name

    def _bind(self, member: str, tensor: TensorType, address: str, shape: list[str]) -> str:
        """A statement that points one leaf of `tree` at an address."""
        data = f"({ELEMENTS[tensor.dtype].c_name} *){address}"
        view = self._memref(tensor).replace("memref", "view")
        place = f"tree->{member[1:]}" if member else "*tree"
        return f"  {place} = {view}({', '.join([data, *shape])});"

    def _struct(self, tree: Type, name: str) -> _Struct:
        """Equal trees share one struct, so that one function's result is another's argument."""
        if isinstance(tree, TensorType):
            return _Struct(self._memref(tree), [""])
        if (key := _spell(tree)) not in self._structs:
            self._structs[key] = self._new_struct(tree, name)
        return self._structs[key]

    def _new_struct(self, tree: tuple[Type, ...] | dict[str, Type], name: str) -> _Struct:
        fields = Scope()
        lines: list[str] = []
        members: list[str] = []
        for key, child in children(tree):
            if not _has_leaves(child):
                continue
            field = fields.claim(key if isinstance(tree, dict) else f"_{key}")
            struct = self._struct(child, f"{name}_{key}")
            note = f"  // {_spell(child)}" if isinstance(child, TensorType) else ""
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


def _helper_fields(
    name: str, tensors: list[TensorType], struct: _Struct, statements: list[str]
) -> dict[str, str]:
    return {
        "name": name,
        "tag": struct.tag,
        "bind": "\n".join(statements),
        "block": f"tree->{f'{struct.members[0]}.allocated'[1:]}",
        "element": ELEMENTS[tensors[0].dtype].c_name,
    }


def _dense_layout(rank: int) -> Iterator[list[str]]:
    if rank:
        sizes = [f"size{axis}" for axis in range(rank)]
        yield sizes
        yield [" * ".join(sizes[axis + 1 :]) or "1" for axis in range(rank)]


def _spell(tree: Type) -> str:
    """With `?` for each run-time size, so that a tree's C type does not depend on their names."""
    if not isinstance(tree, TensorType):
        parts = ", ".join(f"{key!r}: {_spell(part)}" for key, part in children(tree))
        return f"{{{parts}}}" if isinstance(tree, dict) else f"({parts})"
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in tree.shape)
    return str(tree).replace(str(list(tree.shape)), f"[{sizes}]")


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
