"""The text of `kinac --report`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from kina.codegen.bodies import CompiledBody
from kina.signature import Export, TensorType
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


def _namesake(path: str, others: dict[int, str]) -> int | None:
    """The leaf whose path ends most like `path`, if only one does."""

    def fields_in_common(other: str) -> int:
        pairs = zip(reversed(path.split(".")), reversed(other.split(".")), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    shared = {number: fields_in_common(other) for number, other in others.items()}
    best = [n for n, length in shared.items() if length == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _copied_first(export: Export, body: CompiledBody) -> Iterator[tuple[str, TensorType, str]]:
    """The parameters that a call in place has to copy, and as which result, unless as any.

    Of several results of its type, a parameter is taken to be passed as the one at its own place.
    """
    parameters, results = _by_type(export.parameter_leaves), _by_type(export.result_leaves)
    result_times = body.leaf_times[len(export.parameter_leaves) :]

    def may_share(parameter: int, result: int) -> bool:
        is_done = body.leaf_times[parameter] < result_times[result]
        return is_done or (parameter, result) in body.shareable

    for tensor, paths in parameters.items():
        like = results.get(tensor, {})
        in_order = dict(zip(paths, like, strict=True)) if len(paths) == len(like) else {}
        for number, path in paths.items() if like else ():
            own = in_order[number] if in_order else _namesake(path, like)
            if not any(may_share(number, result) for result in like):
                yield path, tensor, ""
            elif own is not None and not may_share(number, own):
                yield path, tensor, like[own]


def _by_type(leaves: Sequence[tuple[str, TensorType]]) -> dict[TensorType, dict[int, str]]:
    """The path of each leaf, by its number."""
    paths: dict[TensorType, dict[int, str]] = {}
    for number, (path, tensor) in enumerate(leaves):
        paths.setdefault(tensor, {})[number] = path
    return paths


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
    copies = [
        f"{path} ({_amount(count(tensor.nbytes))}B{result and f', as {result}'})"
        for path, tensor, result in _copied_first(export, body)
    ]
    if copies:
        yield f"copied first if also passed as a result: {', '.join(copies)}"


def report_text(
    exports: Sequence[Export], bodies: Sequence[CompiledBody], given: Mapping[str, int]
) -> str:
    pairs = zip(exports, bodies, strict=True)
    return "\n".join("\n".join(_lines(*pair, given)) + "\n" for pair in pairs)
