"""What run-time sizes cost: one build of an encoder for all sizes, beside a build for each size.

Fails if the one build has less than 0.9 of another's speed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import kina

WIDTH, HIDDEN, HEADS, LAYERS = 384, 1536, 12, 6
SIZES = (1, 1), (1, 9), (1, 129), (1, 512), (32, 7), (8, 100)
LEAST_RATIO = 0.9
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


def best_times(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns, so that a slow spell of the machine falls on all."""
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for number, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def cost_of_new_sizes(function: Callable[..., object], weights: object) -> float:
    """How much longer a call takes after one at other sizes than after one at its own."""
    short, other = (np.ones((1, t, WIDTH), np.float32) for t in (1, 2))
    calls = [partial(function, weights, x) for x in (other, short, short)]
    _, new, repeated = best_times(calls, 300)
    return new - repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=BODIES, default=BODIES)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    rng, ratios = np.random.default_rng(0), list[float]()
    weights = {name: rng.standard_normal(shape, np.float32) / 20 for name, shape in SHAPES.items()}
    for name in options.programs:
        build(BODIES[name], (2, 3))  # The support code is compiled once, and then cached.
        once, seconds = build(BODIES[name], None)
        print(f"{name}: one build takes {seconds:.1f} s")
        if name == "encode":  # the noise of a longer call would hide it
            print(f"New sizes add {cost_of_new_sizes(once, weights) * 1e6:.0f} µs to a call")
        print("| Sizes | One build, ms | Its own build, ms | Speed | Its own build takes |")
        print("|---|---|---|---|---|")
        for b, t in SIZES:
            own, seconds = build(BODIES[name], (b, t))
            x = rng.standard_normal((b, t, WIDTH), np.float32)
            calls = [partial(function, weights, x) for function in (once, own)]
            shared, alone = (1e3 * each for each in best_times(calls, options.rounds))
            ratios.append(alone / shared)
            cells = f"{shared:.2f} | {alone:.2f} | {ratios[-1]:.2f} | {seconds:.1f} s"
            print(f"| {b} x {t} | {cells} |", flush=True)
    if min(ratios) < LEAST_RATIO:
        sys.exit(f"the one build has only {min(ratios):.2f} of another's speed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # or a second run would time no build
        os.environ["KINA_CACHE_DIR"] = cache
        main()
