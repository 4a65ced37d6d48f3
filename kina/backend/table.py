"""The C of one library: its public functions, and a table for `support/entry.c`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from kina.codegen.bodies import CompiledBody
from kina.signature import ELEMENTS, SIGNATURES_SYMBOL, Export, TensorType, write_signatures

_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(ELEMENTS)}


def table_source(
    exports: Sequence[Export],
    bodies: Sequence[CompiledBody],
    symbols: Sequence[str],
    product_scratch: int,
) -> str:
    lines = ['#include "entry.h"']
    rows: list[str] = []
    for index, (export, body, symbol) in enumerate(zip(exports, bodies, symbols, strict=True)):
        parameters = [tensor for _, tensor in export.parameter_leaves]
        results = [tensor for _, tensor in export.result_leaves]
        lines += _leaves(index, parameters + results, body)
        lines.append(f"kina_body kina_table_body_{index} __asm__({_string(body.symbol)});")
        lines += _public_function(index, symbol, len(parameters) + len(results))
        scratch = body.scratch_bytes + (product_scratch if body.product_types else 0)
        fields = {
            "body": f"kina_table_body_{index}",
            "parameter_count": len(parameters),
            "result_count": len(results),
            "leaves": f"kina_table_leaves_{index}",
            "slot_count": body.slot_count,
            "arena_bytes": body.arena_bytes,
            "scratch_bytes": scratch,
            "is_parallel": int(body.is_parallel),
        }
        if body.device_arena_bytes is not None:
            lines.append("kina_device_runner kina_run_on_device;")
            fields["run_on_device"] = "kina_run_on_device"
            fields["device_arena_bytes"] = body.device_arena_bytes
        rows.append(f"  {_braces(f'.{name} = {value}' for name, value in fields.items())},")
    lines += ["const kina_export kina_exports[] = {", *rows, "  {0},", "};"]
    lines.append(
        f"const char {SIGNATURES_SYMBOL}[] = {_string(write_signatures(exports, symbols))};"
    )
    return "\n".join(lines) + "\n"


def _leaves(index: int, tensors: Sequence[TensorType], body: CompiledBody) -> Iterator[str]:
    shareable = {
        parameter: [result for _, result in pairs]
        for parameter, pairs in itertools.groupby(sorted(body.shareable), lambda pair: pair[0])
    }
    yield f"static const kina_leaf kina_table_leaves_{index}[] = {{"
    for leaf, tensor in enumerate(tensors):
        fields = [
            _DTYPE_NUMBERS[tensor.dtype],
            ELEMENTS[tensor.dtype].itemsize,
            len(tensor.shape),
            tensor.nbytes,
            f"(const int64_t[]){_braces(tensor.shape or [0])}",
            f"(const int32_t[]){_braces([*shareable.get(leaf, []), -1])}",
            int(tensor.placement == "device"),
        ]
        yield f"  {_braces(fields)},"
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


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _string(text: str) -> str:
    plain = set(range(0x20, 0x7F)) - set(b'"\\?')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'
