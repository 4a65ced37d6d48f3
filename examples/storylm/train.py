"""Trains a character-level GPT, or fine-tunes GPT-2. Under mpiexec it is data-parallel."""

import argparse
import shlex
import sys
import traceback
from itertools import islice
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from common import command, corpus, runs
from common.command import Refusal, note, optional
from common.tokens import show
from storylm import checkpoint
from storylm.sample import TEMPERATURE
from storylm.settings import parse_flags, prepare
from storylm.team import Team
from storylm.trainer import Trainer


def train(trainer: Trainer, tokens: corpus.Tokens | None, folder: Path, every: int) -> None:
    run, leads = trainer.run, trainer.team.leads
    steps, losses = run.settings["steps"], run.losses.tolist()
    with command.progress(len(losses), steps, shown=leads) as advance:
        while len(losses) < steps:
            losses.append(trainer.step(trainer.examples(tokens)))
            if not np.isfinite(losses[-1]):
                raise diverged(run, folder, f"the loss is {losses[-1]} at step {len(losses)}")
            advance(losses[-1], run.settings["batch"] * run.settings["context"])
            if len(losses) % every and len(losses) < steps:
                continue
            # A run may recover from a large loss, so before the last step it is only not saved.
            if not trainer.has_diverged(tokens, losses[0]):
                run.losses = np.array(losses, np.float32)
                if leads:
                    checkpoint.save(folder, run)
            elif len(losses) == steps:
                raise diverged(run, folder, f"the weights have diverged by step {steps}")
            elif leads:
                note(f"\nwarning: the weights of step {len(losses)} diverged, and are not saved")


def diverged(run: checkpoint.Run, folder: Path, fault: str) -> Refusal:
    advice = f"lower the --rate from {run.settings['rate']:g}"
    if saved := len(run.losses):
        flags = shlex.join(["--resume", "--out", str(folder)])
        advice += f", and add {flags} to go on from the checkpoint of step {saved}"
    return Refusal(f"{fault}: {advice}")


def plot(losses: np.ndarray, validation: float, path: Path) -> None:
    figure = optional("matplotlib.figure", "examples").Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats for each token)")
    axes.plot(np.arange(len(losses)) + 1, losses, linewidth=0.7, label="training batch")
    axes.plot(len(losses), validation, "o", label=f"validation, {validation:.4f}")
    axes.legend()
    figure.savefig(path)


def lead(flags: argparse.Namespace, team: Team) -> None:
    """The part of the process that reads and writes the files, in the folder that it claimed."""
    run, training, validation = prepare(flags, team.size)
    note(f"Saving to {flags.out}. The first run with these sizes compiles the model.")
    team.broadcast(run)
    trainer = Trainer(run, team, flags.accumulate, flags.placement)
    train(trainer, training, flags.out, flags.save_every)
    loss = trainer.validate(validation, flags.validate)
    plot(run.losses, loss, flags.out / "loss.png")
    note(f"The loss plot is {flags.out / 'loss.png'}")
    tokens = run.model.generate([], TEMPERATURE, 0, run.settings["seed"], flags.placement)
    show(run.model.tokenizer.stream(islice(tokens, 300)))
    print(f"\nvalidation loss {loss:.4f}")


def follow(flags: argparse.Namespace, team: Team) -> None:
    trainer = Trainer(team.broadcast(None), team, flags.accumulate, flags.placement)
    train(trainer, None, flags.out, flags.save_every)
    trainer.validate(None, flags.validate)


def main(team: Team) -> None:
    flags = parse_flags(__doc__)
    team.join(flags.placement)
    if not team.leads:
        return follow(flags, team)
    optional("matplotlib", "examples")  # Now, and not at the end of a long run.
    optional("safetensors", "examples")
    with runs.claimed(flags.out) as flags.out:
        lead(flags, team)


if __name__ == "__main__":
    team = Team()
    try:
        status = command.start(lambda: main(team))
    except Exception:
        traceback.print_exc()
        status = 1
    if status:
        team.abort()
    sys.exit(status)
