"""The text of `kinac --report`."""

from collections.abc import Iterator, Mapping, Sequence

from kina.codegen.bodies import CompiledBody
from kina.signature import Export
from kina.symbolic import RunTimeSizes, Size, evaluate, typical, variable

_MOST_TRIED = 1025


def _amount(count: int) -> str:
    for suffix, unit in ("G", 10**9), ("M", 10**6), ("k", 10**3):
        if count >= unit:
            return f"{count / unit:.1f} {suffix}"
    return f"{count} "


def _sizes_to_show(sizes: RunTimeSizes, given: Mapping[str, int]) -> dict[str, int]:
    """Those of a call, or else the equal ones nearest to typical that the program accepts."""
    if given.keys() >= sizes.sources.keys():
        return {name: given[name] for name in sizes.sources}
    usual = typical(variable("n"))
    nearest = sorted(range(1, _MOST_TRIED), key=lambda size: abs(size - usual))
    candidates = [dict.fromkeys(sizes.sources, size) for size in nearest]
    margins = [requirement.margin for requirement in sizes.requirements]
    accepted = (each for each in candidates if all(evaluate(m, each) >= 0 for m in margins))
    return next(accepted, candidates[0])


def _lines(export: Export, body: CompiledBody, given: Mapping[str, int]) -> Iterator[str]:
    sizes = _sizes_to_show(export.sizes, given) if body.size_program else {}
    known = body.size_program.with_maxima(sizes) if body.size_program else {}

    def count(size: Size) -> int:
        return max(evaluate(size, known), 0)

    at = " at " + ", ".join(f"{name} = {size}" for name, size in sizes.items()) if sizes else ""
    yield (
        f"{export.name}{at}: {len(body.steps)} steps, "
        f"an arena of {_amount(count(body.arena_bytes))}B, "
        f"{_amount(count(body.scratch_bytes))}B of temporaries for each thread"
    )
    for requirement in export.sizes.requirements:
        yield f"needs {requirement.margin} >= 0, at {requirement.where}: {requirement.message}"
    if body.device_arena_bytes is not None:
        launches = sum(step.iterations for step in body.steps if step.summary.startswith("@device"))
        yield f"on the GPU: {launches} launches, an arena of {_amount(body.device_arena_bytes)}B"
    yield f"{'runs':>9} {'operations':>10} {'bytes':>9}  step"
    for step in body.steps:
        amounts = f"{_amount(count(step.operations)):>10} {_amount(count(step.traffic)):>9}"
        yield f"{count(step.iterations):9} {amounts}  {step}"
    # Results of one type are interchangeable, so name only the parameters that none may overwrite.
    types = {tensor for _, tensor in export.result_leaves}
    free = {parameter for parameter, _ in body.shareable}
    leaves = enumerate(export.parameter_leaves)
    if kept := [path for n, (path, tensor) in leaves if tensor in types and n not in free]:
        yield f"copied first if also passed as a result: {', '.join(kept)}"


def report_text(
    exports: Sequence[Export], bodies: Sequence[CompiledBody], given: Mapping[str, int]
) -> str:
    pairs = zip(exports, bodies, strict=True)
    return "\n".join("\n".join(_lines(*pair, given)) + "\n" for pair in pairs)
