"""`fft` against NumPy, at lengths that reach each radix and Bluestein's method."""

import numpy as np
import pytest
from kit import close, normal, same, signature
from ops.oracles import interpreted

import kina


def parts(z):
    return z.imag, z.real


def evaluated(body, **args):
    source = f"import fft in let f = fn({signature(args)}) {{ {body} }} in"
    return tuple(interpreted(source)("f", *args.values()))


@pytest.mark.parametrize("n", [1, 2, 33, 40])
def test_each_transform(n):
    x, y = normal(2, 1, n), normal(2, 1, n)
    body = f"""let z = {{re: x, im: y}} in
        (fft.ifft(z), fft.rfft(x), fft.irfft(z, {n}), fft.irfft(z, {2 * n}))"""
    z = x + 1j * y
    signals = np.fft.irfft(z, n), np.fft.irfft(z, 2 * n)
    close(evaluated(body, x=x, y=y), (*parts(np.fft.ifft(z)), *parts(np.fft.rfft(x)), *signals))


@pytest.mark.parametrize("n", [49, 67])
def test_lengths_of_larger_primes(n):
    x, y = normal(2, n), normal(2, n)
    close(evaluated("fft.fft({re: x, im: y})", x=x, y=y), parts(np.fft.fft(x + 1j * y)))


def test_the_gradient_of_a_spectrum_s_energy():
    x = normal(24)
    body = """
        let energy = fn(x) { let {re, im} = fft.fft({re: x, im: x}) in sum(re * re + im * im) } in
        handle energy(x) with reverseMode"""
    close(evaluated(body, x=x), (np.array(48 * x @ x), 96 * x))


def test_run_time_rows_in_f32():
    source = "import fft in let f = fn<?n>(x: tensor<F32, [n, 2, 48]>) { fft.rfft(x) } in"
    f = kina.compile_source(source).f
    for rows in 1, 19:
        x = normal(rows, 2, 48, dtype=np.float32)
        same(f(x), dict(zip(("im", "re"), parts(np.fft.rfft(x)), strict=True)), 0, 1e-5)
