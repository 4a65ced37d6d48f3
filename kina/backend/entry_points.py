"""The C of one library: its public functions, and its exports for `support/entry.c`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from kina.backend.header import CInterface
from kina.codegen.bodies import CompiledBody
from kina.codegen.size_program import SizeProgram
from kina.signature import ELEMENTS, SIGNATURES_SYMBOL, TensorType, write_signatures
from kina.symbolic import Size, fixed, variables

_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(ELEMENTS)}
_LIBRARY_FUNCTIONS = {
    "exports": "const kina_export_info *{}(void) {{ return kina_table_list; }}",
    "last_error": "const char *{}(void) {{ return kina_explanation(); }}",
    "set_threads": "void {}(int32_t count) {{ kina_set_threads(count); }}",
    "release": "void {}(void) {{ kina_release_workspaces(); }}",
    "load": """int32_t {}(const kina_leaf_info *leaves, int32_t count, int32_t root_length,
    const void *const *descriptors, const char *path) {{
  return kina_load_tree(leaves, count, root_length, descriptors, path);
}}""",
    "shapes": """int32_t {}(const kina_export_info *f, int64_t *shapes) {{
  return kina_complete_shapes(&kina_exports[f - kina_table_list], shapes);
}}""",
    "call": """int32_t {}(const kina_export_info *f, const int64_t *shapes, void *const *data) {{
  return kina_enter_pointers(&kina_exports[f - kina_table_list], shapes, data);
}}""",
}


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
            "is_parallel": int(body.is_parallel),
        }
        if body.size_program:
            lines += _sizing(index, parameters + results, body, body.size_program)
            fields["sizing"] = f"&kina_table_sizing_{index}"
        else:
            fields["arena_bytes"] = fixed(body.arena_bytes)
            fields["scratch_bytes"] = fixed(body.scratch_bytes)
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
    lines += [_LIBRARY_FUNCTIONS[w].format(name) for w, name in interface.library_symbols.items()]
    signatures = write_signatures(exports, symbols, interface.library_symbols)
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


def _sizing(
    index: int, tensors: Sequence[TensorType], body: CompiledBody, program: SizeProgram
) -> Iterator[str]:
    leaf_words: list[Size] = [size for t in tensors for size in (t.nbytes, *t.shape)]
    layout = program.array([body.arena_bytes, body.scratch_bytes, *leaf_words])
    sources = program.sizes.sources
    requirements: list[str] = []
    for each in program.sizes.checks:
        numbers = map(list(sources).index, variables([each.margin]) or sources)
        named = f"(const int32_t[]){_braces([*numbers, -1])}"
        requirements.append(_braces([named, _string(each.refusal)]))
    named_sources = (_braces([_string(name), *source]) for name, source in sources.items())
    steps = (_braces(map(int, step)) for step in program.steps)
    fields = _struct(
        variable_count=len(sources),
        word_count=len(program.words),
        step_count=len(program.steps),
        variables=f"(const kina_variable[]){_braces(named_sources)}",
        words=f"(const int64_t[]){_braces(program.words)}",
        steps=f"(const kina_size_step[]){_braces(steps)}",
        requirements=f"(const kina_requirement[]){_braces(requirements)}",
        slot=body.words_slot,
        layout=layout,
    )
    yield f"static const kina_sizing kina_table_sizing_{index} = {fields};"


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
        yield f"  return kina_enter_pointers(&kina_exports[{index}], NULL, data);"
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


def _extent(tensor: TensorType) -> dict[str, object]:
    sizes = [size if isinstance(size, int) else -1 for size in tensor.shape]
    return {
        "rank": len(sizes),
        "sizes": f"(const int64_t[]){_braces(sizes or [0])}",
        "bytes": 0 if -1 in sizes else tensor.nbytes,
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
