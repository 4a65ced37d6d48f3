"""Trains a PyTorch model that has one Kina layer, and times that layer against the eager one."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kina.torch

Gate = Callable[..., Tensor]


def eager_gate(a: Tensor, b: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(functional.gelu(a, approximate="tanh") * b, gain.shape, gain, 1e-6)


class Model(nn.Module):
    def __init__(self, gate: Gate, width: int) -> None:
        super().__init__()
        self.gate, self.gain = gate, nn.Parameter(torch.ones(width))
        self.a, self.b, self.out = nn.Linear(8, width), nn.Linear(8, width), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.gate(self.a(x), self.b(x), self.gain))


def train(model: Model, rows: int) -> None:
    x = torch.randn(rows, 8)
    target = x[:, :1] * x[:, 1:2]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), list[float]()
    for _ in range(30):
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"30 steps take the loss {losses[0]:.3f} to {losses[-1]:.3f}")


def compare(kina_gate: Gate, rows: int, width: int, repeats: int) -> None:
    a, b, cotangent = torch.randn(3, rows, width)
    inputs = [x.requires_grad_() for x in (a, b, torch.randn(width))]

    def forward(gate: Gate) -> Tensor:
        with torch.no_grad():
            return gate(*inputs)

    def both(gate: Gate) -> tuple[Tensor, ...]:
        return torch.autograd.grad(gate(*inputs), inputs, cotangent)

    for title, run in ("forward", forward), ("forward and backward", both):
        torch.testing.assert_close(run(kina_gate), run(eager_gate), rtol=1e-3, atol=1e-3)
        timers = (timeit.Timer(partial(run, gate)) for gate in (eager_gate, kina_gate))
        eager, ours = (1000 * statistics.median(timer.repeat(repeats, 1)) for timer in timers)
        print(f"{title}: eager {eager:.2f} ms, Kina {ours:.2f} ms, eager / Kina {eager / ours:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=50)
    options = parser.parse_args()
    torch.manual_seed(0)

    sizes = {"rows": options.rows, "width": options.width}
    gate = kina.torch.function(Path(__file__).with_name("gate.kina"), "gate", defines=sizes)
    train(Model(gate, options.width), options.rows)
    compare(gate, options.rows, options.width, options.repeats)


if __name__ == "__main__":
    main()
