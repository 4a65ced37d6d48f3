"""The C of one library: its public functions, and its exports for `support/entry.c`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from kina.backend.header import CInterface
from kina.codegen.bodies import CompiledBody
from kina.signature import ELEMENTS, SIGNATURES_SYMBOL, TensorType, write_signatures

_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(ELEMENTS)}


def entry_points_source(interface: CInterface, bodies: Sequence[CompiledBody]) -> str:
    exports, symbols = interface.exports, interface.symbols
    lines = ['#include "entry.h"']
    rows: list[str] = []
    for index, (export, body, symbol) in enumerate(zip(exports, bodies, symbols, strict=True)):
        parameters = [tensor for _, tensor in export.parameter_leaves]
        results = [tensor for _, tensor in export.result_leaves]
        lines += _leaves(index, parameters + results, body)
        lines.append(f"kina_body kina_table_body_{index} __asm__({_string(body.symbol)});")
        lines += _public_function(index, symbol, len(parameters) + len(results))
        fields = {
            "body": f"kina_table_body_{index}",
            "parameter_count": len(parameters),
            "result_count": len(results),
            "leaves": f"kina_table_leaves_{index}",
            "slot_count": body.slot_count,
            "arena_bytes": body.arena_bytes,
            "scratch_bytes": body.scratch_bytes,
            "is_parallel": int(body.is_parallel),
        }
        if body.device_arena_bytes is not None:
            lines.append("kina_wrapper kina_run_on_device;")
            fields["wrapper"] = "kina_run_on_device"
            fields["device_arena_bytes"] = body.device_arena_bytes
        elif "checked" in body.support:
            lines.append("kina_wrapper kina_run_checked;")
            fields["wrapper"] = "kina_run_checked"
        rows.append(f"  {_struct(**fields)},")
    lines += ["const kina_export kina_exports[] = {", *rows, "  {0},", "};"]
    lines += _export_list(interface)
    lines.append(f"const char *{interface.error_symbol}(void) {{ return kina_explanation(); }}")
    signatures = write_signatures(exports, symbols, interface.error_symbol)
    lines.append(f"const char {SIGNATURES_SYMBOL}[] = {_string(signatures)};")
    return "\n".join(lines) + "\n"


def _leaves(index: int, tensors: Sequence[TensorType], body: CompiledBody) -> Iterator[str]:
    shareable = {
        parameter: [result for _, result in pairs]
        for parameter, pairs in itertools.groupby(sorted(body.shareable), lambda pair: pair[0])
    }
    yield f"static const kina_leaf kina_table_leaves_{index}[] = {{"
    for leaf, tensor in enumerate(tensors):
        fields = _struct(
            dtype=_DTYPE_NUMBERS[tensor.dtype],
            itemsize=ELEMENTS[tensor.dtype].itemsize,
            shareable=f"(const int32_t[]){_braces([*shareable.get(leaf, []), -1])}",
            time=body.leaf_times[leaf],
            **_extent(tensor),
        )
        yield f"  {fields},"
    yield from ["  {0},", "};"]


def _public_function(index: int, symbol: str, leaf_count: int) -> list[str]:
    names = [f"leaf{leaf}" for leaf in range(leaf_count)]
    parameters = ", ".join(f"const void *{name}" for name in names) or "void"
    return [
        f"int32_t {symbol}({parameters}) {{",
        f"  const void *descriptors[] = {_braces(names or ['NULL'])};",
        f"  return kina_enter_memrefs(&kina_exports[{index}], descriptors);",
        "}",
    ]


def _export_list(interface: CInterface) -> Iterator[str]:
    rows: list[str] = []
    for index, export in enumerate(interface.exports):
        call, leaves = f"kina_table_call_{index}", f"kina_table_leaf_info_{index}"
        yield f"static int32_t {call}(void *const *data) {{"
        yield f"  return kina_enter_pointers(&kina_exports[{index}], data);"
        yield from ["}", f"static const kina_leaf_info {leaves}[] = {{"]
        for name, tensor in export.parameter_leaves + export.result_leaves:
            fields = _struct(name=_string(name), dtype=_string(tensor.dtype), **_extent(tensor))
            yield f"  {fields},"
        yield from ["  {0},", "};"]
        row = _struct(
            name=_string(export.name),
            parameter_count=len(export.parameter_leaves),
            result_count=len(export.result_leaves),
            leaves=leaves,
            call=call,
        )
        rows.append(f"  {row},")
    yield from ["static const kina_export_info kina_table_list[] = {", *rows, "  {0},", "};"]
    yield f"const kina_export_info *{interface.list_symbol}(void) {{ return kina_table_list; }}"


def _extent(tensor: TensorType) -> dict[str, object]:
    return {
        "rank": len(tensor.shape),
        "sizes": f"(const int64_t[]){_braces(tensor.shape or [0])}",
        "bytes": tensor.nbytes,
        "on_device": int(tensor.placement == "device"),
    }


def _struct(**fields: object) -> str:
    return _braces(f".{name} = {value}" for name, value in fields.items())


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _string(text: str) -> str:
    plain = set(range(0x20, 0x7F)) - set(b'"\\?')
    return (
        '"'
        + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode(errors="replace"))
        + '"'
    )
