"""The run-time sizes of an export that was written as IR, where nothing has checked them yet."""

from collections.abc import Iterable, Iterator

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from kina import symbolic
from kina.dialects import kina as k
from kina.dialects.kina.base import require, unproved_margins
from kina.dialects.kina.module import (
    SIZES_ATTRIBUTE,
    attach_run_time_sizes,
    describe_location,
    run_time_sizes,
)
from kina.dialects.parsing import IRError
from kina.frontend.elaborate.requirements import Requirements
from kina.symbolic import Polynomial, Requirement, RunTimeSizes, Size


def complete_requirements(export: FuncOp, reached: Iterable[FuncOp]) -> None:
    """Ops trust their sizes, so what a verifier cannot prove of them becomes a requirement."""
    try:
        sizes = _declared(export)
    except VerifyException as error:
        raise IRError(str(error), export.location) from None
    facts = Requirements(sizes.sources)
    for requirement in sizes.requirements:
        facts.add(requirement)
    for op in (op for function in reached for op in function.walk()):
        tensors = list(_run_time_tensors(op))
        own = [x.data for x in op.properties.values() if isinstance(x, k.SizeAttr)]
        extents = [size for tensor in tensors for size in tensor.shape]
        for name in set(symbolic.variables([*extents, *own])).difference(sizes.sources):
            message = f"`{SIZES_ATTRIBUTE}` of @{export.sym_name.data} has no source for `{name}`"
            raise IRError(message, op.location)
        if not sizes.sources:
            continue
        with unproved_margins() as margins:
            op.verify_()
        margins[:0] = ((size, f"the size {size} is negative") for size in extents)
        where = describe_location(op.location)
        for margin, message in margins:
            if not facts.holds(margin):
                facts.add(Requirement(margin, f"{op.name}: {message}", where))
        for tensor in tensors:
            facts.tensors.setdefault(tensor, where)
    attach_run_time_sizes(export, sizes._replace(requirements=facts.listed()))


def _run_time_tensors(op: Operation) -> Iterator[k.Tensor]:
    arguments = [argument for region in op.regions for argument in region.block.args]
    tensors = map(k.Tensor.of, [*arguments, *op.results])
    return (tensor for tensor in tensors if isinstance(tensor.nominal_bytes, Polynomial))


def _declared(export: FuncOp) -> RunTimeSizes:
    """Without the attribute, each size is read from the first axis that has just that size."""
    shapes = [tensor.shape for tensor in k.types_of(export.args)]
    if SIZES_ATTRIBUTE not in export.attributes:
        places: dict[Size, tuple[int, int]] = {}
        for leaf, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                places.setdefault(size, (leaf, axis))
        names = (name for name in symbolic.variables(places) if symbolic.variable(name) in places)
        return RunTimeSizes({name: places[symbolic.variable(name)] for name in names})
    try:
        sizes = run_time_sizes(export)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise VerifyException(
            f"`{SIZES_ATTRIBUTE}` must be JSON with sources and requirements"
        ) from None
    for name, (leaf, axis) in sizes.sources.items():
        is_axis = type(leaf) is type(axis) is int and leaf in range(len(shapes))
        is_axis = is_axis and axis in range(len(shapes[leaf]))
        require(is_axis, f"the source of `{name}` is no axis of an argument")
        require(name.isascii() and name.isidentifier(), f"`{name}` is not a name of Kina")
    for margin, *texts in sizes.requirements:
        is_known = sizes.sources.keys() >= set(symbolic.variables([margin]))
        require(is_known, f"the requirement `{margin}` has a size with no source")
        require(all(type(text) is str for text in texts), "a requirement ends with two strings")
    return sizes
