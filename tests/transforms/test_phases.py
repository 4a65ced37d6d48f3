"""The taps that reach each position of a transposed convolution."""

import re
from itertools import product

import numpy as np
from kit import close, command, normal

import kina
from kina.transforms.decompose.phases import phases


def test_groups_name_each_tap_and_window_that_lands_on_a_phase():
    for first, length, size, stride, dilation in product(range(5), *[range(1, 7)] * 4):
        found = [
            {(tap + phase, window) for tap, window in zip(taps[::-1], windows, strict=True)}
            for width, taps, windows in phases(first, length, size, stride, dilation)
            for phase in range(width)
        ]
        assert found == [
            {
                (tap, (position - tap * dilation) // stride)
                for tap in range(size)
                if (position - tap * dilation) % stride == 0
            }
            for position in range(first, first + min(stride, length))
        ]


def test_the_gradient_of_a_long_window_compiles_in_bounded_memory():
    source = "".join(
        f"""let f{n} = fn(x: tensor<F32, [40000000000]>) {{
          handle (fn(x) {{ mean(x.windows(0, {window}), 1) }})(x) with reverseMode
        }} in """
        for n, window in enumerate(
            ["39999999999", "20000000000, 20000000000", "10000000000, 9999999998, 3"]
        )
    )
    report = command("sh", "-c", "ulimit -v 4000000; kinac - --report", input=source).stdout
    assert report.count("an arena of") == 3


def test_the_gradient_of_a_moving_sum_stores_no_windows():
    source = """let f = fn(x: tensor<F64, [6000]>, seed: tensor<F64, [3001]>) {
      handle (fn(x) { mean(x.windows(0, 3000), 1) })(x) with reverseMode(seed)
    } in"""
    report = command("kinac", "-e", source, "--report").stdout
    assert float(re.search(r"an arena of ([\d.]+) MB", report)[1]) < 8  # the windows are 72
    _, gradient = kina.compile_source(source).f(np.zeros(6000), seed := normal(3001))
    close(gradient, np.convolve(seed, np.ones(3000)) / 3000)
