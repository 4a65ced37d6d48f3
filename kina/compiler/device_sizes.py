"""Refuses an export that has both run-time sizes and `@device` code."""

from collections.abc import Iterator, Mapping

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.dialects.func import FuncOp

from kina.compiler.pipeline import uses_device
from kina.dialects.kina.module import describe_location, run_time_sizes
from kina.errors import DeviceSizesError


def require_fixed_sizes_on_device(module: ModuleOp) -> None:
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
    for name, function in functions.items():
        sizes = run_time_sizes(function).sources
        if sizes and any(map(uses_device, _reachable(name, functions))):
            raise DeviceSizesError(
                f"{describe_location(function.location)}: error: `{name}` has `@device` code and "
                f"the run-time size `{next(iter(sizes))}`, but a GPU's kernels and launches are "
                "made for fixed sizes\nhelp: export an instance for each size, with `--export`, "
                "or call it through `kina.jit`, which builds those as they are needed"
            )


def _reachable(name: str, functions: Mapping[str, FuncOp]) -> Iterator[FuncOp]:
    names = [name]
    for each in names:  # it grows as callees are met
        yield functions[each]
        used = (value for op in functions[each].walk() for value in op.properties.values())
        callees = {value.string_value() for value in used if isinstance(value, SymbolRefAttr)}
        names += callees.difference(names)
