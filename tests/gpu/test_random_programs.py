"""The comparisons of `tests/fuzz`, with every tensor on the device."""

import itertools
from collections import Counter
from functools import cache

import pytest
from fuzz import differential

import kina
from gpu import recording, settings
from gpu.assembler import assemble
from gpu.emulator import checked_call, emulating
from gpu.test_kernels import both_generators

_IN_A_BUILD = 50


@cache
def batch(number):
    """Each has seeds of its own, so it is the same however many others there are."""
    count = min(_IN_A_BUILD, settings.PROGRAMS - number * _IN_A_BUILD)
    found = (differential.generate(seed, 3 * count) for seed in itertools.count(100 * number))
    return list(itertools.islice(itertools.chain.from_iterable(found), count))


@both_generators
@pytest.mark.parametrize("number", range(-(-settings.PROGRAMS // _IN_A_BUILD)))
def test_random_programs(monkeypatch, tmp_path, tiles, number):
    binaries, build = [], differential.build

    def keep_binary(batch, **target):
        module, binary = build(batch, **target)
        binaries.append(binary)
        return module, binary

    def call(function, _threads, arguments, out=None):
        if out is not None:
            out = tuple(out) if isinstance(function.result, tuple) else out[0]
        try:
            return recording.leaves(checked_call(function, binaries[-1], arguments, out))
        except kina.RunError as error:
            assert "out of range" in str(error), error
            return None

    monkeypatch.setattr(differential, "build", keep_binary)
    monkeypatch.setattr(differential, "call", call)
    counts = Counter()
    with emulating(tiles) as builds:
        failures = differential.check(
            batch(number),
            counts,
            placement="device",
            cpu=settings.CPU,
            gpu_arch=settings.GPU_ARCH if tiles else "sm_80",
        )
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["programs run in place"] and counts["results exact"] > counts["programs"] / 2
    for ptx in builds.ptx:
        assemble(ptx, "sm_80", tmp_path, level=0)
