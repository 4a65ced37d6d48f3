"""Times small loops, scatters and convolutions beside the way that they are written in PyTorch.

    scripts/run python benchmarks/patterns.py [NAME...]

Each engine has one thread and keeps its least processor time. The values must agree.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

os.environ.update(KINA_NUM_THREADS="1", OMP_NUM_THREADS="1")

import peers_at_best  # noqa: F401

# isort: split
import numpy as np
import torch

import kina


class Case(NamedTuple):
    arguments: Callable[[], dict[str, torch.Tensor]]
    body: str
    peer: Callable[..., torch.Tensor]


def indices(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, shape, dtype=torch.int32)


def smoothed(x: torch.Tensor) -> torch.Tensor:
    level, levels = 0.0, list[float]()
    for value in x.tolist():
        levels.append(level := 0.9 * level + 0.1 * value)
    return torch.tensor(levels)


def filled(ring: torch.Tensor, at: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    ring = ring.clone()
    for position, row in zip(at.tolist(), rows, strict=True):
        ring[position] = ring[position] / 2 + row
    return ring


def ascended(table: torch.Tensor, batches: torch.Tensor) -> torch.Tensor:
    table = table.clone()
    for rows in batches:
        table.index_add_(0, rows, table[rows].cos(), alpha=0.1)
    return table


def path_gradient(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().requires_grad_()
    state, total = torch.zeros(x.shape[1]), torch.zeros(())
    for row in x.unbind():
        state = torch.tanh(state + row)
        total = total + state.sum()
    return torch.autograd.grad(total, x)[0]


def joined_states(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x.cumsum(0), x], 1)


def convolution(groups: int) -> Case:
    def peer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        y = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1, groups=groups)
        return y.permute(0, 2, 3, 1)

    return Case(
        lambda: {"x": torch.randn(8, 56, 56, 128), "w": torch.randn(3, 3, 128 // groups, 128)},
        f"nn.conv2d(x, w, padding = 1, groups = {groups})",
        peer,
    )


CASES = {
    "moving_average": Case(
        lambda: {"x": torch.randn(1_000_000)},
        "let (_, y) = scan(fn(c, v) { let c = 0.9 * c + 0.1 * v in (c, c) }, 0 * x[0], x) in y",
        smoothed,
    ),
    "ring_buffer": Case(
        lambda: {
            "r": torch.randn(20000, 64),
            "at": indices(20000, 5000),
            "x": torch.randn(5000, 64),
        },
        "fold(fn(r, (i, v)) { r.update_slice(0, i, (r[i] / 2 + v)[none]) }, r, (at, x))",
        filled,
    ),
    "sparse_ascent": Case(
        lambda: {"t": torch.randn(50000, 64), "i": indices(50000, 200, 32)},
        "fold(fn(t, j) { t + 0.1 * ad.grad(fn(t) { sum(sin(t[j])) })(t) }, t, i)",
        ascended,
    ),
    "table_gradient": Case(
        lambda: {"x": torch.randn(2000, 32)},
        """let step = fn(h, (i, v)) { h.update_slice(0, i + 1, tanh(h[i] + v)[none]) } in
        let path = fn(x) { fold(step, zeros(F32, [2001, 32]), (iota(I32, [2000], 0), x)) } in
        ad.grad(fn(x) { sum(path(x)) })(x)""",
        path_gradient,
    ),
    "joined_scan": Case(
        lambda: {"x": torch.randn(4000, 256)},
        "let (_, y) = scan(fn(c, v) { (c + v, c + v) }, 0 * x[0], x) in concat((y, x), 1)",
        joined_states,
    ),
    "segment_sum": Case(
        lambda: {"i": indices(1000, 500_000), "x": torch.randn(500_000, 8)},
        "zeros(F32, [1000, 8]).scatter_add(i, x)",
        lambda i, x: torch.zeros(1000, 8).index_add_(0, i, x),
    ),
    "column_scan": Case(
        lambda: {"x": torch.randn(2000, 500)},
        """let (_, y) = scan(fn(c, v) { (c + v, c + v) }, 0 * x[:, 0], x.transpose()) in
        y.transpose()""",
        lambda x: x.cumsum(1),
    ),
    "histogram": Case(
        lambda: {"i": indices(1000, 4_000_000)},
        "zeros(I32, [1000]).scatter_add(i, ones_like(i))",
        torch.bincount,
    ),
    "max_pool": Case(
        lambda: {"x": torch.randn(8, 56, 56, 128)},
        "nn.max_pool(x, 3, 2, 1)",
        lambda x: torch.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1),
    ),
    **{f"groups_of_{size}": convolution(groups=128 // size) for size in (16, 8, 4, 1)},
}


def least_seconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def compare(name: str, case: Case) -> None:
    torch.manual_seed(0)
    given = case.arguments()
    dtypes = {torch.float32: "F32", torch.int32: "I32"}
    types = (f"{n}: tensor<{dtypes[x.dtype]}, {list(x.shape)}>" for n, x in given.items())
    source = f"import ad in import nn in let f = fn({', '.join(types)}) {{ {case.body} }} in"
    f = kina.compile_source(source).f
    arguments = list(given.values())
    got, want = f(*arguments), case.peer(*arguments).numpy()
    if not np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want):
        sys.exit(f"{name}: the values differ")
    ours, theirs = (least_seconds(lambda g=g: g(*arguments)) for g in (f, case.peer))
    print(f"{name:16}{ours * 1e3:9.2f} ms  PyTorch {theirs * 1e3:9.2f} ms  {theirs / ours:6.2f}x")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or CASES:
        compare(chosen, CASES[chosen])
