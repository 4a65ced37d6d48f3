"""Two ways to run a program, and derivatives by finite differences to check them against."""

import ml_dtypes
import numpy as np
from xdsl.context import Context

import kina
from kina.frontend import Source, emit_module
from kina.interpreter import evaluate
from kina.transforms.ad import ReverseADPass

DTYPES = {
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "U32": np.uint32,
    "Bool": np.bool_,
}


def compiled(text):
    """A function from an export's name and argument leaves to the list of its result leaves."""
    library = kina.compile_source(text)
    return lambda name, *leaves: _flatten(library[name](*leaves))


def interpreted(text, passes=(ReverseADPass,), **options):
    """The same as `compiled`, on the reference evaluator, with no pass but those given."""
    module = emit_module(Source("test.kina", text, None)).module
    for module_pass in passes:
        module_pass().apply(Context(), module)
        module.verify()
    return lambda name, *leaves: evaluate(module, name, leaves, **options)


def _flatten(tree):
    return [leaf for part in tree for leaf in _flatten(part)] if type(tree) is tuple else [tree]


def is_float(array):
    return array.dtype.kind not in "iub"


def widened(array):
    return array.astype(np.float64) if is_float(array) else array


def directional(f, xs, directions, h=1e-4):
    """The derivative of `f(*xs)` as each of `xs` moves along its direction."""
    up, down = ([x + step * d for x, d in zip(xs, directions, strict=True)] for step in (h, -h))
    return (np.asarray(f(*up)) - np.asarray(f(*down))) / (2 * h)


def gradients(f, xs, h=1e-4):
    """The gradient of the scalar `f(*xs)` in each of `xs`."""
    found = [np.zeros(x.shape) for x in xs]
    for which, gradient in enumerate(found):
        for index in np.ndindex(gradient.shape):
            unit = [np.zeros(x.shape) for x in xs]
            unit[which][index] = 1
            gradient[index] = directional(f, xs, unit, h)
    return found


def assert_near(got, want, tolerance):
    """Equal to within `tolerance` of the largest element, as the terms of a sum may cancel."""
    assert got.shape == want.shape
    scale = np.abs(want).max(initial=1)
    np.testing.assert_allclose(widened(got), want, rtol=0, atol=tolerance * scale)
