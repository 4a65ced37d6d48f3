"""The tables that generated code hands to the support C.

A table is declared once, as a `NamedTuple`. Each field is an `int`, a `Size`, a `bool`, an
`IntEnum`, another table, or a `Sequence` of one of those. `c_header` declares the same tables in C,
as `tables.h`:

    class Operand(NamedTuple):          typedef struct {
        dtype: Dtype                      int64_t dtype;  // such as DTYPE_F32
        start: Place                      place start;
        strides: Sequence[int]            LIST(int64_t) strides;
                                        } operand;

There a list is read as `x->strides.count` and `ITEMS(x->strides)[axis]`.
"""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, get_args, get_type_hints

from kina.symbolic import Size

Table = Sequence[Any]

_WORD_BYTES = 8
_PREAMBLE = """\
#pragma once
#include <stdint.h>

// The items lie `distance` bytes after the list, so a table that has one must not be copied.
#define LIST(item) struct { int64_t count; union { int64_t distance; const item *type; }; }
#define ITEMS(list) ((__typeof__((list).type))((const char *)&(list) + (list).distance))
"""


class Place(NamedTuple):
    """`offset` bytes from the address in a slot."""

    slot: int
    offset: Size = 0


def flatten(table: Table) -> list[Size]:
    """Its words. They hold no address, so they mean the same wherever they are put."""
    words: list[Size] = []
    lists: list[tuple[int, Table]] = []

    def add(fields: Table) -> None:
        for field in fields:
            if isinstance(field, Size):
                words.append(field)
            elif hasattr(field, "_fields"):
                add(field)
            else:
                lists.append((len(words), field))
                words.extend((len(field), 0))

    add(table)
    for start, items in lists:  # it grows as nested lists are met
        words[start + 1] = _WORD_BYTES * (len(words) - start)
        add(items)
    return words


def c_header(types: Iterable[type]) -> str:
    """Declares these tables and enums, and all that their fields name."""
    declarations: dict[type, str] = {}

    def declare(kind: type[object]) -> str:
        if get_args(kind) == get_args(Size):
            return "int64_t"
        if arguments := get_args(kind):
            return f"LIST({declare(*arguments)})"
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower()
        if issubclass(kind, IntEnum):
            members = ", ".join(f"{name.upper()}_{each.name} = {each.value}" for each in kind)
            declarations[kind] = f"enum {{ {members} }};"
        if issubclass(kind, int):
            return "int64_t"
        fields = (f"  {declare(type)} {field};\n" for field, type in get_type_hints(kind).items())
        declarations[kind] = f"typedef struct {{\n{''.join(fields)}}} {name};"
        return name

    for kind in types:
        declare(kind)
    return "\n".join([_PREAMBLE, *declarations.values(), ""])
