"""The text of `kinac --report`."""

from collections.abc import Iterator, Sequence

from kina.codegen.bodies import CompiledBody
from kina.signature import Export


def _amount(count: int) -> str:
    for suffix, unit in ("G", 10**9), ("M", 10**6), ("k", 10**3):
        if count >= unit:
            return f"{count / unit:.1f} {suffix}"
    return f"{count} "


def _lines(export: Export, body: CompiledBody) -> Iterator[str]:
    yield (
        f"{export.name}: {len(body.steps)} steps, an arena of {_amount(body.arena_bytes)}B, "
        f"{_amount(body.scratch_bytes)}B of temporaries for each thread"
    )
    if body.device_arena_bytes is not None:
        launches = sum(step.iterations for step in body.steps if step.summary.startswith("@device"))
        yield f"on the GPU: {launches} launches, an arena of {_amount(body.device_arena_bytes)}B"
    yield f"{'runs':>9} {'operations':>10} {'bytes':>9}  step"
    for step in body.steps:
        amounts = f"{_amount(step.operations):>10} {_amount(step.traffic):>9}"
        yield f"{step.iterations:9} {amounts}  {step}"
    # Results of one type are interchangeable, so name only the parameters that none may overwrite.
    types = {tensor for _, tensor in export.result_leaves}
    free = {parameter for parameter, _ in body.shareable}
    leaves = enumerate(export.parameter_leaves)
    if kept := [path for n, (path, tensor) in leaves if tensor in types and n not in free]:
        yield f"copied first if also passed as a result: {', '.join(kept)}"


def report_text(exports: Sequence[Export], bodies: Sequence[CompiledBody]) -> str:
    return "\n".join("\n".join(_lines(*pair)) + "\n" for pair in zip(exports, bodies, strict=True))
