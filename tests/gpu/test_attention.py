"""The attention kernels, on the cases and to the tolerances of the CPU's."""

from functools import cache

import numpy as np
import pytest
from backend import test_attention_kernels as host
from ml_dtypes import bfloat16
from sampling import all_or_sample

from gpu import recording
from gpu.assembler import spilled_bytes
from gpu.emulator import Program

SLOW = {"several blocks and rounds", "summed gradients", "many groups"}
"""They are for the CPU's threads, and long for the emulator."""
SAMPLE = ["bf16", "first token", "bf16 cache", "a row that is only very low"]
NAMES = all_or_sample((name for name in host.CASES if name not in SLOW), SAMPLE)
EXPORTS = {name: f"p{n}" for n, name in enumerate(host.CASES)}
LONGER = host.Case(host.CAUSAL, (2, 2, 150, 64), (2, 1, 170, 64), dtype=bfloat16)


def on_device(source):
    return source.replace(", @host>", ">")


program = cache(lambda: Program(on_device(host.SOURCE), exports=[EXPORTS[n] for n in NAMES]))


def run(name, arguments):
    host.check(name, recording.leaves(program().call(EXPORTS[name], *arguments.values())))


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(name):
    run(name, host.CASES[name].arguments())


def test_blocks_past_the_position_are_not_read():
    arguments = host.CASES["bf16 cache"].arguments()
    arguments["k"][:, 896:] = arguments["v"][:, 896:] = np.nan
    run("bf16 cache", arguments)


def test_the_mean_of_huge_values_does_not_overflow():
    for name in "first token", "bf16 cache":
        arguments = host.CASES[name].arguments()
        arguments["q"][:], arguments["v"][:], arguments["at"][...] = 0, 2.0**126, 600
        result = program().call(EXPORTS[name], *arguments.values())
        np.testing.assert_allclose(result.astype(np.float64), 2.0**126, 1e-5)


def test_several_tiles_of_grouped_heads_on_tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setitem(host.CASES, "longer", LONGER)
    built = Program(on_device(host.PRELUDE + LONGER.source("f")), gpu_arch="sm_90a")
    host.check("longer", built.call("f", *LONGER.arguments().values()))
    on_tensor_cores = [code for code in built.tiles.values() if "wgmma" in code.ptx]
    assert len(on_tensor_cores) == 3
    assert not any(spilled_bytes(code, tmp_path) for code in on_tensor_cores)
