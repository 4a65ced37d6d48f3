"""Moves batches through the compiled functions, which update a run's arrays in place."""

import math
from pathlib import Path
from typing import Any

import numpy as np

import kina
from common import command, corpus
from common.arrays import all_finite, place, zeros
from storylm.checkpoint import Run
from storylm.model import build
from storylm.team import Team

_ACCUMULATE = Path(__file__).with_name("accumulate.kina")
_PROBED_TOKENS = 1024  # enough that a few hard ones do not look like divergence


class Trainer:
    """A step's examples are shared among the processes, and each takes its share in `parts`.

    Only the leader has the corpus. The others are given None for it, and are sent their rows.
    """

    def __init__(self, run: Run, team: Team, parts: int = 1, placement: str = "host") -> None:
        self.run, self.team, self.placement = run, team, placement
        settings, shares = run.settings, team.size * parts
        self.shape = (team.size, parts, settings["batch"] // shares, settings["context"] + 1)
        steps = ["train_step"] if shares == 1 else ["gradient", "update"]
        self.library = build(
            ["draw", "score", *steps],
            placement,
            **run.model.sizes,
            window=settings["context"],
            batch=settings["batch"] // shares,
            ranks=shares,
            bits=16 if settings["precision"] == "bf16" else 32,
        )
        run.model.params = place(run.model.params, placement)
        blank = self.library[steps[-1]].parameters["state"]
        run.state = place(run.state, placement) if run.state else zeros(blank)
        self._key = place(command.key_of(settings["seed"]), placement)
        self._loss = place(np.zeros((), np.float32), placement)
        self._total = zeros(self.library.gradient.result) if shares > 1 else None
        if parts > 1:
            self._part = zeros(self.library.gradient.result)
            self._add = kina.jit(_ACCUMULATE, placement=placement).add
        self._schedule = {
            "peak": settings["rate"],
            "warmup": settings["warmup"],
            "steps": settings["steps"],
        }

    def examples(self, tokens: corpus.Tokens | None) -> np.ndarray:
        """This process's rows for the next step, each with one token more than the context."""
        starts = np.zeros(0)
        if tokens is not None and self.run.state:
            places = len(tokens) - self.run.settings["context"]
            starts = kina.to_host(self.library.draw(self._key, self.run.state["step"], places))
        return self._share(tokens, starts)

    def step(self, examples: np.ndarray) -> float:
        m, params, state = self.library, self.run.model.params, self.run.state
        first, *rest = map(self._tokens_and_targets, examples)
        if self._total is None:
            m.train_step(params, state, *first, self._schedule, out=(params, state, self._loss))
            return float(kina.to_host(self._loss))
        total = m.gradient(params, *first, out=self._total)
        for part in rest:
            self._add(total, m.gradient(params, *part, out=self._part), out=total)
        if self.team.size > 1:
            # By way of the host, since few builds of MPI can read a GPU's memory.
            self.team.add_up(total := kina.to_host(total))
        loss, grads = total
        m.update(params, state, place(grads, self.placement), self._schedule, out=(params, state))
        return float(kina.to_host(loss))

    def has_diverged(self, tokens: corpus.Tokens | None, first_loss: float) -> bool:
        """A step's loss is that of the weights before it, so the new ones are tried here."""
        batch = self.run.settings["batch"] * self.run.settings["context"]
        loss = self.validate(tokens, max(batch, _PROBED_TOKENS), shown=False)
        guessing = max(first_loss, math.log(self.run.model.sizes["vocab"]), 1)
        is_finite = all_finite(kina.to_host((self.run.model.params, self.run.state)))
        return not (is_finite and loss < 1.1 * guessing)

    def validate(
        self, tokens: corpus.Tokens | None, most: int | None = None, shown: bool = True
    ) -> float:
        """The mean loss over every token but the first, or over about `most`, evenly spread."""
        targets = self.team.broadcast(None if tokens is None else len(tokens) - 1)
        stride = self.run.settings["context"] * math.ceil(targets / (most or targets))
        starts, batch = range(0, targets, stride), self.run.settings["batch"]
        total, count, shown = 0, 0, shown and self.team.leads
        with command.progress(0, math.ceil(len(starts) / batch), shown, 5) as advance:
            for group in corpus.batches(starts, batch):
                loss, scored = self._score(self._share(tokens, group))
                total, count = total + loss, count + scored
                advance(total / count, scored)
        return total / count

    def _share(self, tokens: corpus.Tokens | None, starts: np.ndarray) -> np.ndarray:
        rows = None if tokens is None else tokens.rows(starts, self.shape[-1]).reshape(self.shape)
        return self.team.broadcast(rows)[self.team.rank]

    def _tokens_and_targets(self, rows: np.ndarray) -> tuple[Any, Any]:
        return place((rows[:, :-1].clip(0), rows[:, 1:]), self.placement)

    def _score(self, examples: np.ndarray) -> tuple[float, int]:
        """The sum of the losses, and the count of the targets, over all processes."""
        total = zeros(self.library.score.result)
        for part in map(self._tokens_and_targets, examples):
            self.library.score(self.run.model.params, *part, total, out=total)
        sums = np.array([kina.to_host(total), (examples[..., 1:] != corpus.PADDING).sum()])
        self.team.add_up(sums)
        return float(sums[0]), int(sums[1])
