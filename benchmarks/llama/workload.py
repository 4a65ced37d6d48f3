"""The sizes of SmolLM2-135M, and the three jobs that each engine is timed on."""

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
JOBS = "prompt", "decode", "deep"


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * np.float32(0.02)


def speeds(run):
    """Tokens a second for each job, at the median call of `run(tokens, start)`."""

    def speed(count, starts):
        tokens, times = np.arange(count, dtype=np.int32) * 7, []
        for start in starts:
            begin = time.perf_counter()
            run(tokens, start)
            times.append(time.perf_counter() - begin)
        return count / np.median(times)

    # `deep` goes first, while llama.cpp's cache still holds that many tokens.
    return {
        "deep": speed(1, range(DEEP, DEEP + DECODED)),
        "prompt": speed(PROMPT, [0] * 5),
        "decode": speed(1, range(DECODED)),
    }
