"""Prints `kina/codegen/math/coefficients.py`. Pipe it through `ruff format -`."""

import mpmath as mp
import numpy as np

mp.mp.prec = 400
NODES = 200
ROUND = {"F32": lambda x: float(str(np.float32(float(x)))), "F64": float}
ERFC_VANISHES = {"F32": 10.125, "F64": 27.25}


def fit(function, low, high, terms, format, weight=lambda x: 1):
    """A polynomial near `function`, highest power first, whose error times `weight` is small.

    Least squares at Chebyshev's nodes is close to the best. Each coefficient is rounded in turn,
    lowest first, and the others are fitted again to make up for that.
    """
    middle, radius = mp.mpf(low + high) / 2, mp.mpf(high - low) / 2
    xs = [middle + radius * mp.cospi((n + mp.mpf(0.5)) / NODES) for n in range(NODES)]
    basis = mp.matrix([[weight(x) * x**n for n in range(terms)] for x in xs])
    gram = basis.T * basis
    moments = basis.T * mp.matrix([weight(x) * function(x) for x in xs])
    found = []
    for n in range(terms):
        found.append(ROUND[format](mp.lu_solve(gram[n:, n:], moments[n:, 0])[0]))
        moments -= gram[:, n] * found[-1]
    return tuple(reversed(found))


def parts(number, count, bits=53):
    """Floats of `bits` bits each that add up to `number`."""
    found = []
    for _ in range(count):
        with mp.workprec(bits):
            part = +number
        found.append(float(part))
        number -= part
    return tuple(found)


def ln2(high_bits, format):
    (high,) = parts(mp.log(2), 1, high_bits)
    return high, ROUND[format](mp.log(2) - high)


def two_over_pi(shift):
    with mp.workprec(1400):
        return parts(2 / mp.pi * 2**shift, 22)


def exp(terms, format):
    return fit(lambda r: (mp.expm1(r) - r) / r**2, -0.3467, 0.3467, terms, format, abs)


def erf_near(terms, format):
    return fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, terms, format)


def erf_far(limit, terms, format):
    def erfc(x):
        return mp.erfc(x + 1)

    return fit(lambda x: mp.log(erfc(x)), 0, limit - 1, terms, format, erfc)


def erfc(terms, format):
    def slope(centred):
        s = centred + 0.5
        x = 2 * s / (1 - s)
        return (mp.log(mp.erfc(x) / (1 - s)) + x * x) / s

    limit = ERFC_VANISHES[format]
    return fit(slope, -0.5, limit / (2 + limit) - 0.5, terms, format, lambda u: u + 0.5)


def lgamma(terms):
    return fit(lambda u: mp.loggamma(u + 1.5) / (u * u - 0.25), -1, 1, terms, "F64")


def of_square(function, limit, terms, power):
    """For each format, a polynomial in x^2 whose error counts in proportion to x^(2 power)."""
    return {
        format: fit(lambda z: function(mp.sqrt(z)), 0, limit**2, n, format, lambda z: z**power)
        for format, n in zip(ROUND, terms, strict=True)
    }


def tables():
    """The name, description and value of each."""
    yield (
        "LN2",
        "ln(2) in two parts. The first has so few bits that its product with an exponent is exact.",
        {"F32": ln2(12, "F32"), "F64": ln2(40, "F64")},
    )
    yield "TWO_THIRDS", "2 / 3 in two parts.", parts(mp.mpf(2) / 3, 2)
    yield "HALF_PI", "pi / 2 in three parts.", parts(mp.pi / 2, 3)
    yield "TWO_OVER_PI_SHIFT", "A power of two that keeps the last of `TWO_OVER_PI` normal.", 256
    yield "TWO_OVER_PI", "2 / pi times 2 to that power, in parts.", two_over_pi(256)
    yield (
        "EXP",
        "(expm1(r) - r) / r^2, for r within ln(2) / 2.",
        {"F32": exp(5, "F32"), "F64": exp(11, "F64")},
    )
    yield (
        "ERF_NEAR",
        "erf(x) / x - 1 as a polynomial in x^2, for x up to 1.",
        {"F32": erf_near(7, "F32"), "F64": erf_near(12, "F64")},
    )
    yield (
        "ERF_FAR",
        "log(erfc(x)) as a polynomial in x - 1, from 1 to where erf(x) rounds to 1.",
        {"F32": erf_far(4, 7, "F32"), "F64": erf_far(6, 18, "F64")},
    )
    yield "ERFC_VANISHES", "From here, erfc(x) rounds to 0.", ERFC_VANISHES
    yield (
        "ERFC",
        "(log(erfc(x) / (1 - s)) + x^2) / s as a polynomial in s - 0.5, where s = x / (2 + x).",
        {"F32": erfc(9, "F32"), "F64": erfc(25, "F64")},
    )
    yield (
        "LGAMMA",
        "lgamma(x) / ((x - 1) (x - 2)) as a polynomial in x - 1.5, within 1, in F64.",
        lgamma(38),
    )
    yield (
        "LOG",
        "(log1p(m) - m) / m^2 in F32, for 1 + m between sqrt(1/2) and sqrt(2).",
        fit(lambda m: (mp.log1p(m) - m) / m**2, -0.293, 0.4143, 9, "F32", abs),
    )
    yield (
        "ATANH",
        "(2 atanh(s) - 2s - 2s^3 / 3) / s^5 as a polynomial in s^2, for s up to 3 - sqrt(8).",
        of_square(lambda s: (2 * mp.atanh(s) - 2 * s - 2 * s**3 / 3) / s**5, 0.1716, (3, 7), 2),
    )
    yield (
        "SIN",
        "(sin(r) - r) / r^3 as a polynomial in r^2, for r up to pi / 4.",
        of_square(lambda r: (mp.sin(r) - r) / r**3, 0.786, (3, 6), 1),
    )
    yield (
        "COS",
        "(cos(r) - 1 + r^2 / 2) / r^4 as a polynomial in r^2, for r up to pi / 4.",
        of_square(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4, 0.786, (3, 6), 2),
    )
    yield (
        "ASIN",
        "(asin(s) - s) / s^3 as a polynomial in s^2, for s up to 1 / 2.",
        of_square(lambda s: (mp.asin(s) - s) / s**3, 0.5, (5, 12), 1),
    )
    yield (
        "ATAN",
        "(atan(t) - t) / t^3 as a polynomial in t^2, for t up to 1.",
        of_square(lambda t: (mp.atan(t) - t) / t**3, 1, (9, 20), 1),
    )


def main():
    print('"""The constants of the math functions. A polynomial has its highest power first."""\n')
    print("# Generated by scripts/fit_polynomials.py. Edit that, and run it again.\n")
    print("from kina.codegen.math.notation import F32, F64\n")
    for name, description, value in tables():
        print(f"{name} = {value}".replace("'", ""), f'"""{description}"""\n', sep="\n")


if __name__ == "__main__":
    main()
