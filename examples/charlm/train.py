"""Trains a small character language model, then prints a sample and its validation loss."""

import argparse
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import kina
from common import command, corpus
from common.text import Text, add_encoding_flag, python_help
from common.tokens import Characters

CONTEXT, BATCH = 8, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    add_encoding_flag(parser)
    parser.add_argument("--steps", type=command.count, default=10_000, help="default: 10000")
    parser.add_argument("--seed", type=command.seed, default=0, help="default: 0")
    flags = parser.parse_args()

    text = Text(flags.text, flags.encoding) if flags.text else Text(python_help())
    characters = Characters(text)
    # A row is a context and the character after it.
    training, validation = corpus.split(text, characters, least=(CONTEXT + 1, CONTEXT + 1))

    sizes = {"vocab": characters.size, "context": CONTEXT, "batch": BATCH}
    m = kina.compile(Path(__file__).with_name("model.kina"), defines=sizes)
    key = command.key_of(flags.seed)
    params, loss = m.init(key), np.zeros((), np.float32)
    with command.progress(0, flags.steps) as advance:
        for step in range(flags.steps):
            rows = training.rows(m.draw(key, step, len(training) - CONTEXT), CONTEXT + 1)
            m.train_step(params, rows[:, :-1], rows[:, -1], step, flags.steps, out=(params, loss))
            advance(float(loss), BATCH)

    tokens = list(validation.rows(0, CONTEXT))
    for n in range(300):
        tokens.append(int(m.pick(params, np.array(tokens[-CONTEXT:], np.int32), key, n)))
    print("".join(characters.stream(tokens)))

    total, starts = np.zeros(()), range(len(validation) - CONTEXT)
    for group in corpus.batches(starts, BATCH):
        rows = validation.rows(group, CONTEXT + 1)
        m.score(params, rows[:, :-1].clip(0), rows[:, -1], total, out=total)
    print(f"\nvalidation loss {total / len(starts):.4f}")


if __name__ == "__main__":
    sys.exit(command.start(main))
