"""Refuses an export that has both run-time sizes and `@device` code."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from kina.compiler.pipeline import uses_device
from kina.dialects.kina.module import describe_location, run_time_sizes
from kina.errors import DeviceSizesError
from kina.transforms.inline import CallGraph


def require_fixed_sizes_on_device(module: ModuleOp) -> None:
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
    for name, function in functions.items():
        sizes = run_time_sizes(function).sources
        if sizes and any(map(uses_device, CallGraph(module).reached_from(function))):
            raise DeviceSizesError(
                f"{describe_location(function.location)}: error: `{name}` has `@device` code and "
                f"the run-time size `{next(iter(sizes))}`, but a GPU's kernels and launches are "
                "made for fixed sizes\nhelp: export an instance for each size, with `--export`, "
                "or call it through `kina.jit`, which builds those as they are needed"
            )
