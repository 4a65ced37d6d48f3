"""The error of the math functions, against NumPy in a wider type, or mpmath where it has none."""

import mpmath
import numpy as np
from scipy import special

import kina
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.runtime.native import NativeLibrary

PROMISED_ULPS = 4
FORMATS = {"F32": (np.float32, np.int32, np.float64), "F64": (np.float64, np.int64, np.longdouble)}
"""The floats, the integers of their width, and the floats of the reference."""


def precise_erf(x):
    if x.dtype == np.float64:
        return special.erf(x)
    # Only between these is it neither 2x / sqrt(pi) nor 1, to the last bit.
    y = np.where(abs(x) < 1, x / np.sqrt(np.arctan(np.longdouble(1))), np.sign(x))
    inside = (abs(x) > 1e-10) & (abs(x) < 7)
    y[inside] = _by_mpmath(mpmath.erf, x[inside])
    return y


def _by_mpmath(function, x):
    distinct, back = np.unique(x, return_inverse=True)
    with mpmath.workdps(25):
        return np.array([str(function(float(each))) for each in distinct], x.dtype)[back]


def precise_erfc(x):
    if x.dtype == np.float64:
        return special.erfc(x)
    y, inside = 1 - precise_erf(np.where((x > 0.5) & (x < 28), 0, x)), (x > 0.5) & (x < 28)
    y[inside] = _by_mpmath(mpmath.erfc, x[inside])
    return y


def precise_lgamma(x):
    y = np.where((x <= 0) & (x == np.floor(x)), np.inf, special.gammaln(x.astype(np.float64)))
    if x.dtype == np.float64:
        return y
    # Outside these, the first terms of its series are right to the last bit.
    tiny, huge, y = abs(x) < 1e-20, (x > 1e20) & (x < np.inf), y.astype(x.dtype)
    y[tiny], y[huge] = -np.log(abs(x[tiny])), x[huge] * (np.log(x[huge]) - 1)
    inside = np.isfinite(y) & ~tiny & ~huge
    y[inside] = _by_mpmath(lambda each: mpmath.loggamma(each).real, x[inside])
    return y


REFERENCES = {
    "sqrt(x)": np.sqrt,
    "rsqrt(x)": lambda x: 1 / np.sqrt(x),
    "exp(x)": np.exp,
    "expm1(x)": np.expm1,
    "log(x)": np.log,
    "log1p(x)": np.log1p,
    "log2(x)": np.log2,
    "sin(x)": np.sin,
    "cos(x)": np.cos,
    "tan(x)": np.tan,
    "asin(x)": np.arcsin,
    "acos(x)": np.arccos,
    "atan(x)": np.arctan,
    "sinh(x)": np.sinh,
    "cosh(x)": np.cosh,
    "tanh(x)": np.tanh,
    "erf(x)": precise_erf,
    "erfc(x)": precise_erfc,
    "lgamma(x)": precise_lgamma,
    "sigmoid(x)": special.expit,
    "floor(x)": np.floor,
    "ceil(x)": np.ceil,
    "atan2(x, y)": np.arctan2,
    "pow(x, y)": np.power,
    "pow(x, 3)": lambda x: x * x * x,
    "x % y": np.fmod,
}
EXACT = ("floor(x)", "ceil(x)", "x % y")
_CHUNK = 1 << 14


def build(cpu):
    source = f"type Chunk<T> = tensor<T, [{_CHUNK}]> in\n" + "".join(
        f"let f{n}_{T} = fn(x: Chunk<{T}>, y: Chunk<{T}>) {{ {call} }} in\n"
        for n, call in enumerate(REFERENCES)
        for T in FORMATS
    )
    with compiling(Request(source, {}, cpu=cpu)) as compilation:
        binary = compilation.build("shared", "sweep").binary
    return kina.Library(NativeLibrary(binary, cpu, None), cpu)


def evaluate(library, name, T, x, y):
    assert len(x) <= _CHUNK
    function = library[f"f{list(REFERENCES).index(name)}_{T}"]
    return function(np.resize(x, _CHUNK), np.resize(y, _CHUNK))[: len(x)]


def _edges(limits):
    """Where results overflow, become subnormal, vanish or saturate, and where methods change."""
    return [
        *np.log([float(limits.max), float(limits.tiny), float(limits.smallest_subnormal)]),
        *(1, 2, 4, 6, 9.5, 19.5, 0.5**0.5, 2**0.5 - 1, np.log(2) / 2, np.log(2) / 4, 2**23, 2**40),
        *(0.5, 2.5, 10, 27.2, np.log(float(limits.max)) + np.log(2)),
        *(np.pi / 2 * np.array([0.5, 1, 2, 3, 4, 29, 161, 100_003])),
        # The float that is nearest to a multiple of pi / 2.
        16367173 * 2.0**72 if limits.bits == 32 else 6381956970095103 * 2.0**797,
    ]


def _first_arguments(T, each, rng):
    """The neighbours of edges, `each` values of every exponent, and more of ordinary size."""
    real, integer, _ = FORMATS[T]
    limits = np.finfo(real)
    near = abs(real(_edges(limits))).view(integer)[:, None] + np.arange(-100, 100, dtype=integer)
    exponents = np.arange(2**limits.nexp - 1, dtype=integer)[:, None] << limits.nmant
    spread = exponents | rng.integers(0, 1 << limits.nmant, (len(exponents), each), integer)
    subnormal = spread[0] >> rng.integers(0, limits.nmant, each, integer)
    ordinary = real(2 ** rng.uniform(-6, 10, 64 * each)).view(integer)
    xs = np.concatenate([near.ravel(), spread.ravel(), subnormal, ordinary]).view(real)
    return np.concatenate([xs, -xs])


def _second_arguments(name, x, rng):
    limits = np.finfo(x.dtype)
    if name.startswith("pow"):
        # Exponents that spread the powers over the whole range, whole ones for a negative base.
        powers = rng.uniform(limits.minexp - limits.nmant - 6, limits.maxexp + 6, len(x))
        y = (powers / np.log2(np.abs(x))).astype(x.dtype)
        return np.where(x < 0, np.round(y), y)
    nearby = (x * rng.standard_normal(len(x)) * 2 ** rng.uniform(-8, 4, len(x))).astype(x.dtype)
    return np.where(rng.random(len(x)) < 0.5, nearby, rng.permutation(x))


def _chunks(name, T, each):
    real, rng = FORMATS[T][0], np.random.default_rng(0)
    limits = np.finfo(real)
    extremes = [limits.max, limits.tiny, limits.smallest_subnormal, 2 / limits.eps - 1]
    notable = real([0, 1, 2, 3, 0.5, np.inf, np.nan, *extremes])
    yield tuple(grid.ravel() for grid in np.meshgrid(*[np.concatenate([notable, -notable])] * 2))
    x = _first_arguments(T, each, rng)
    y = _second_arguments(name, x, rng)
    for start in range(0, len(x), _CHUNK):
        yield x[start : start + _CHUNK], y[start : start + _CHUNK]


def ulps(got, want, limits, of=None):
    """The error in units in the last place of `want`, or of `of`. A wrong NaN's is infinite."""
    # An overflow counts as the first number beyond the greatest.
    beyond = np.ldexp(want.dtype.type(1), limits.maxexp)
    near, ideal = (np.clip(x, -beyond, beyond) for x in (got.astype(want.dtype), want))
    size = np.clip(abs(ideal if of is None else of), float(limits.tiny), float(limits.max))
    exponents = np.frexp(size)[1]
    errors = np.ldexp(abs(near - ideal), limits.nmant + 1 - exponents)
    errors[np.isnan(near) | np.isnan(want)] = np.inf
    errors[np.isnan(near) & np.isnan(want)] = 0
    return errors


def _unit(name, x, want):
    """What an error is counted in. Left of 0, `lgamma` is a difference, which only F32 outgrows."""
    if name != "lgamma(x)" or x.dtype != np.float64:
        return want
    return np.where(x < 0, np.fmax(abs(want), 2 + 2 * abs(special.gammaln(1 - x))), want)


def _strict_ulps(got, want, unit):
    """Infinite too where an infinity, or an exact zero with its sign, is not as it should be."""
    errors = ulps(got, want, np.finfo(got.dtype), unit)
    errors[np.isinf(want) & (got != want)] = np.inf
    errors[(want == 0) & ((got != 0) | (np.signbit(got) != np.signbit(want)))] = np.inf
    return errors


def worst_errors(libraries, name, T, each):
    """For each library, the greatest error in ulps, and the arguments that gave it."""
    arity = 1 + ("y" in name)
    worst = [(-1.0, "")] * len(libraries)
    with np.errstate(all="ignore"):
        for chunk in _chunks(name, T, each):
            want = REFERENCES[name](*(values.astype(FORMATS[T][2]) for values in chunk[:arity]))
            for n, library in enumerate(libraries):
                got = evaluate(library, name, T, *chunk)
                errors = _strict_ulps(got, want, _unit(name, chunk[0], want))
                at = errors.argmax()
                found = float(errors[at]), ", ".join(str(values[at]) for values in chunk[:arity])
                worst[n] = max(worst[n], found)
    return worst
