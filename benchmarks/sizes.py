"""What run-time sizes cost: one build of an encoder for all sizes, beside a build for each size.

Fails if the one build has less than 0.9 of another's speed.
"""

import argparse
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

import kina

WIDTH, HIDDEN, HEADS, LAYERS = 384, 1536, 12, 6
SIZES = (1, 1), (1, 9), (1, 129), (1, 512), (32, 7), (8, 100)
LEAST_RATIO, LEAST_ROUNDS = 0.9, 4
SHAPES = {
    "square": (LAYERS, 4, WIDTH, WIDTH),
    "norm": (LAYERS, 4, WIDTH),
    "up": (LAYERS, WIDTH, HIDDEN),
    "down": (LAYERS, HIDDEN, WIDTH),
}
ENCODER = f"""import nn in
let _encode = fn<b, t, d>(p, x: tensor<F32, [b, t, d]>) {{
  let layer = fn(x, w) {{
    let swap = fn(heads) {{ heads.transpose([0, 2, 1, 3]) }} in
    let split = fn(n) {{ swap(x.matmul(w.square[n]).reshape([b, t, {HEADS}, d / {HEADS}])) }} in
    let joined = swap(nn.attention(split(0), split(1), split(2))).reshape([b, t, d]) in
    let x = nn.layer_norm(x + joined.matmul(w.square[3]), w.norm[0], w.norm[1]) in
    nn.layer_norm(x + nn.gelu(x.matmul(w.up)).matmul(w.down), w.norm[2], w.norm[3])
  }} in
  mean(fold(layer, x, p), 1)
}} in
"""
BODIES = {
    "encode": "_encode(p, x)",
    "gradient": "handle (fn(p) { _encode(p, x) })(p) with reverseMode",
}


def build(body: str, size: tuple[int, int] | None) -> tuple[Callable[..., object], float]:
    """The function for this size or for all, and the processor time of its build."""
    fields = ", ".join(f"{name}: tensor<F32, {list(shape)}>" for name, shape in SHAPES.items())
    generics, (b, t) = ("", size) if size else ("<?b, ?t>", "bt")
    head = f"fn{generics}(p: {{{fields}}}, x: tensor<F32, [{b}, {t}, {WIDTH}]>)"
    start = sum(os.times()[:4])
    module = kina.compile_source(f"{ENCODER}let f = {head} {{ {body} }} in")
    return module.f, sum(os.times()[:4]) - start


def times_in_turn(calls: Sequence[Callable[[], object]], seconds: float) -> NDArray[np.float64]:
    """A row for each round. The calls take turns, so a slow spell of the machine falls on all."""
    rounds, end = list[list[float]](), time.perf_counter() + seconds
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append([timeit.timeit(call, number=1) for call in calls])
    return np.array(rounds)


def cost_of_new_sizes(function: Callable[..., object], weights: object, seconds: float) -> float:
    """How much longer a call takes after one at other sizes than after one at its own."""
    short, other = (np.ones((1, t, WIDTH), np.float32) for t in (1, 2))
    calls: list[Callable[[], object]] = [
        partial(function, weights, x) for x in (other, short, short)
    ]
    _, new, repeated = times_in_turn(calls, seconds).T
    return float(np.median(new - repeated))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=BODIES, default=BODIES)
    parser.add_argument("--seconds", type=float, default=3, help="for each size")
    options = parser.parse_args()
    rng, ratios = np.random.default_rng(0), list[float]()
    weights = {name: rng.standard_normal(shape, np.float32) / 20 for name, shape in SHAPES.items()}
    for name in options.programs:
        build(BODIES[name], (2, 3))  # The support code is compiled once, and then cached.
        once, seconds = build(BODIES[name], None)
        print(f"{name}: one build takes {seconds:.1f} s")
        if name == "encode":  # the noise of a longer call would hide it
            extra = cost_of_new_sizes(once, weights, 2 * options.seconds)
            print(f"New sizes add {extra * 1e6:.0f} µs to a call")
        print("| Sizes | One build, ms | Its own build, ms | Speed | Its own build takes |")
        print("|---|---|---|---|---|")
        for b, t in SIZES:
            own, seconds = build(BODIES[name], (b, t))
            x = rng.standard_normal((b, t, WIDTH), np.float32)
            calls = [partial(f, weights, x) for f in (once, own)]
            shared, alone = 1e3 * times_in_turn(calls, options.seconds).min(0)
            ratios.append(alone / shared)
            cells = f"{shared:.2f} | {alone:.2f} | {ratios[-1]:.2f} | {seconds:.1f} s"
            print(f"| {b} x {t} | {cells} |", flush=True)
    if min(ratios) < LEAST_RATIO:
        sys.exit(f"the one build has only {min(ratios):.2f} of another's speed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # or a second run would time no build
        os.environ["KINA_CACHE_DIR"] = cache
        main()
