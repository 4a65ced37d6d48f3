"""Each problem in JAX, with its arguments. Its Kina is in the file of the same name.

Those from `gmm` to `saddle` are written from the definitions of GradBench, a benchmark of AD tools.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp

jax.config.update("jax_enable_x64", True)


class Problem(NamedTuple):
    file: str
    function: str
    make: Callable
    """From a random generator to the function in JAX, and the arguments."""


PROBLEMS = {}


def problem(name, function="run", **options):
    def register(make):
        PROBLEMS[name] = Problem(f"{make.__name__}.kina", function, partial(make, **options))
        return make

    return register


@problem("gmm_d2", d=2, k=100)
@problem("gmm_d10", d=10, k=25)
@problem("gmm", d=64, k=100)
def gmm(rng, d, k, n=1000):
    columns, rows = np.triu_indices(d, 1)

    def objective(alpha, mu, q, packed, x):
        factor = jax.vmap(jnp.diag)(jnp.exp(q)).at[:, rows, columns].set(packed)
        z = jnp.einsum("kij,knj->kni", factor, x[None] - mu[:, None])
        terms = (alpha + q.sum(1))[:, None] - 0.5 * (z * z).sum(2)
        return (
            logsumexp(terms, 0).sum()
            - n * logsumexp(alpha)
            - 0.5 * (jnp.exp(2 * q).sum() + (packed * packed).sum())
        )

    shapes = [(k,), (k, d), (k, d), (k, len(rows)), (n, d)]
    return jax.value_and_grad(objective, (0, 1, 2, 3)), [rng.normal(size=s) for s in shapes]


@problem("kmeans")
def kmeans(rng, n=10000, k=100, d=16):
    def run(points, centres):
        def cost(c):
            return ((points[:, None] - c[None]) ** 2).sum(2).min(1).sum()

        g, h = jax.jvp(jax.grad(cost), (centres,), (jnp.ones_like(centres),))
        return g / h

    points = rng.random((n, d))
    return run, [points, points[-k:].copy()]


@problem("llsq")
def llsq(rng, n=16392, m=128):
    def loss(x, n):
        t = jnp.arange(n) * 2 / (n - 1) - 1
        (r, _), _ = lax.scan(
            lambda s, c: ((s[0] - c * s[1], s[1] * t), None), (jnp.sign(t), jnp.ones(n)), x
        )
        return r @ r / 2

    return jax.value_and_grad(loss), [rng.random(m), n]


@problem("lse")
def lse(rng, n=1280000):
    return jax.value_and_grad(logsumexp), [rng.random(n)]


@problem("det")
def det(rng, n=9):
    def minors(a):
        n = len(a)
        if n == 1:
            return a[0, 0]

        def term(total, j):
            kept = jnp.arange(n - 1) + (jnp.arange(n - 1) >= j)
            return total + (1 - 2 * (j % 2)) * a[0, j] * minors(a[1:, kept]), None

        return lax.scan(term, 0.0, jnp.arange(n))[0]

    return jax.value_and_grad(minors), [rng.random((n, n))]


# At the large size the answer underflows to zero, so the small one checks the values.
@problem("ode_n100", n=100)
@problem("ode", n=10000)
def ode(rng, n, steps=100):
    def last(x, steps):
        h = 2 / steps

        def slope(y):
            return x * jnp.pad(y[:-1], (1, 0), constant_values=1)

        def step(y, _):
            a = slope(y)
            b = slope(y + h / 2 * a)
            c = slope(y + h / 2 * b)
            return y + h / 6 * (a + 2 * b + 2 * c + slope(y + h * c)), None

        return lax.scan(step, jnp.zeros_like(x), length=steps)[0][-1]

    return jax.value_and_grad(last), [rng.random(n), steps]


MODES = {"f": jax.jacfwd, "r": jax.grad}


def descend(grad, f, x):
    def attempt(x, y, g, rate, streak):
        moved = x - rate * g

        def compare():
            new = f(moved)
            return lax.cond(
                new < y,
                lambda: (moved, new, grad(f)(moved), rate, streak + 1, True),
                lambda: (x, y, g, rate / 2, 0, True),
            )

        return lax.cond(
            jnp.linalg.norm(x - moved) <= 1e-5, lambda: (x, y, g, rate, streak, False), compare
        )

    def step(state):
        x, y, g, rate, streak, _ = state
        case = jnp.where(jnp.linalg.norm(g) <= 1e-5, 0, jnp.where(streak == 10, 1, 2))
        return lax.switch(
            case,
            [
                lambda: (*state[:5], False),
                lambda: (x, y, g, rate * 2, 0, True),
                lambda: attempt(*state[:5]),
            ],
        )

    return lax.while_loop(lambda s: s[5], step, (x, f(x), grad(f)(x), 1e-5, 0, True))[0]


# Neither engine has reverse mode through a while loop, so the outer mode is always forward.
@problem("particle", inner="r")
def particle(rng, inner):
    def run(w, outer, inner):
        def miss(w):
            charges = jnp.array([[10, 10 - w[0]], [10, 0]])
            push = MODES[inner](lambda x: (1 / jnp.linalg.norm(x - charges, axis=1)).sum())

            def step(s):
                return (s[0] + 0.1 * s[1], s[1] - 0.1 * push(s[0]))

            x, v = lax.while_loop(
                lambda s: s[0][1] + 0.1 * s[1][1] > 0,
                step,
                (jnp.array([0.0, 8]), jnp.array([0.75, 0])),
            )
            return (x[0] - x[1] / v[1] * v[0]) ** 2

        return descend(MODES[outer], miss, w)

    return run, [np.zeros(1), "f", inner]


@problem("saddle", inner="r")
def saddle(rng, inner):
    def run(start, outer, inner):
        def f(x, y):
            return (x * x).sum() - (y * y).sum()

        def best(mode, x):
            return descend(MODES[mode], lambda y: -f(x, y), start)

        x = descend(MODES[outer], lambda x: f(x, best(inner, x)), start)
        return jnp.concatenate([x, best(outer, x)])

    return run, [np.ones(2), "f", inner]


@problem("gp_value", "value", derive=False)
@problem("gp")
def gp(rng, n=512, derive=True):
    def likelihood(p, x, y):
        squared = ((x[:, None] - x[None]) ** 2).sum(2)
        low = jnp.linalg.cholesky(
            jnp.exp(p[0] - squared * jnp.exp(p[1])) + jnp.exp(p[2]) * jnp.eye(n)
        )
        z = solve_triangular(low, y, lower=True)
        return z @ z / 2 + jnp.log(jnp.diag(low)).sum()

    arguments = [np.array([0.1, -0.5, -2.0]), rng.normal(size=(n, 3)), rng.normal(size=n)]
    return jax.value_and_grad(likelihood) if derive else likelihood, arguments


@problem("lstsq")
def lstsq(rng, m=2000, n=200):
    def run(a, b):
        r = jnp.linalg.qr(jnp.column_stack([a, b]), mode="r")
        return solve_triangular(r[:n, :n], r[:n, n])

    return run, [rng.normal(size=(m, n)), rng.normal(size=m)]


@problem("heat")
def heat(rng, n=128):
    def value(u, k):
        def step(u, _):
            p = jnp.pad(u, 1)
            return u + k * (
                p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u
            ) + 0.001 * u * (1 - u), None

        return (lax.scan(step, u, length=1000)[0] ** 2).sum()

    return jax.value_and_grad(value, (0, 1)), [rng.random((n, n)), 0.1 + 0.1 * rng.random((n, n))]


@problem("fft")
def fft(rng, batch=64, n=4096):
    def run(re, im):
        z = jnp.fft.fft(lax.complex(re, im))
        return z.real, z.imag

    return run, [rng.normal(size=(batch, n)), rng.normal(size=(batch, n))]


@problem("curvefit")
def curvefit(rng, n=10000):
    return jax.jacfwd(lambda p, t: p[0] * jnp.exp(-t * p[1]) + p[2]), [rng.random(3), rng.random(n)]


@problem("mat3")
def mat3(rng, n=100000):
    return jnp.matmul, [rng.normal(size=(n, 3, 3)), rng.normal(size=(n, 3, 3))]
