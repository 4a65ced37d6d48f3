"""The sizes of SmolLM2-135M, and the jobs that each engine is timed on."""

import time

import numpy as np

VOCAB, WIDTH, HIDDEN, LAYERS, CONTEXT = 49152, 576, 1536, 30, 2048
HEADS, GROUPS, HEAD = 9, 3, 64
PROMPT, DECODED, DEEP = 128, 64, 1900
MATRICES = {
    "q": (WIDTH, WIDTH),
    "k": (GROUPS * HEAD, WIDTH),
    "v": (GROUPS * HEAD, WIDTH),
    "o": (WIDTH, WIDTH),
    "gate": (HIDDEN, WIDTH),
    "up": (HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}
JOBS = "prompt", "decode", "deep", "batch"
LENGTHS = np.arange(8, dtype=np.int32) * 32
"""Of the conversations of `batch`, when it starts."""


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * np.float32(0.02)


def speed(run, count, starts):
    """Tokens a second, at the median call of `run(tokens, start)`."""
    tokens, times = np.arange(count, dtype=np.int32) * 7, []
    for start in starts:
        begin = time.perf_counter()
        run(tokens, start)
        times.append(time.perf_counter() - begin)
    return count / np.median(times)


def speeds(run):
    """For the jobs of one conversation."""
    # `deep` goes first, while llama.cpp's cache still holds that many tokens.
    return {
        "deep": speed(run, 1, range(DEEP, DEEP + DECODED)),
        "prompt": speed(run, PROMPT, [0] * 5),
        "decode": speed(run, 1, range(DECODED)),
    }


def batch_speed(run_each):
    """`run_each(tokens, starts)` adds one token to each conversation."""
    return {"batch": speed(run_each, len(LENGTHS), (LENGTHS + step for step in range(DECODED)))}
