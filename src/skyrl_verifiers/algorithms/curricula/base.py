"""A curriculum chooses each batch's tasks from how the policy did on earlier ones."""

import pkgutil
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from skyrl_verifiers.algorithms.curricula.buffer import Buffer, Entry, Level
from skyrl_verifiers.algorithms.curricula.scores import score
from skyrl_verifiers.algorithms.groups import ByAgent
from skyrl_verifiers.config.methods import CurriculumOptions
from skyrl_verifiers.config.registry import CURRICULA

Scout = Callable[[list[Level]], Awaitable[list[ByAgent]]]
"""Plays tasks without training on them. A task whose episodes failed has an empty outcome."""
Rng = np.random.RandomState


class Source(Protocol):
    size: int
    """The number of different training tasks."""
    drawn: int

    def fresh(self, count: int) -> list[Level]: ...

    def mutate(self, level: Level, seed: int) -> Level | None: ...


class Curriculum:
    """A subclass implements `choose`, and `observe` if it learns from training. What it keeps in `buffer` is saved.

    Everything random in a batch follows from the seed and the batch's number, so no generator has to be saved.
    """

    def __init__(self, options: CurriculumOptions, source: Source, batch_size: int, seed: int) -> None:
        options = options.sized(batch_size, source.size)
        assert options.buffer_size is not None
        self.buffer = Buffer(options)
        self.options, self.source, self.batch_size, self._seed = options, source, batch_size, seed % 2**32
        self.capacity = options.buffer_size
        self.batches = 0
        self.parents: list[Level] = []
        """The tasks whose mutants come next."""
        self._step = 0
        self.replayed = 0

    async def next_batch(self, step: int, scout: Scout) -> list[Level]:
        """The tasks to train on. `observe` must then be told how they went."""
        self._step = step
        levels = await self.choose(Rng([self._seed, self.batches]), scout)
        self.batches += 1
        return levels

    def observe(self, levels: list[Level], outcomes: list[ByAgent]) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        entries = self.buffer.entries
        metrics = {"buffer_size": len(entries), "replayed_share": self.replayed / self.batch_size}
        if not entries:
            return metrics
        scores, ages = [entry.score for entry in entries], [self._step - entry.step for entry in entries]
        return metrics | {
            "score_mean": fmean(scores),
            "score_min": min(scores),
            "score_max": max(scores),
            "age_mean": fmean(ages),
            "age_max": max(ages),
            "num_mutants": sum(entry.level.mutant is not None for entry in entries),
        }

    def state(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "drawn": self.source.drawn,
            "clock": self.buffer.clock,
            "entries": [{**vars(entry), "level": dict(vars(entry.level))} for entry in self.buffer.entries],
            "parents": [asdict(level) for level in self.parents],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.batches, self.source.drawn, self.buffer.clock = state["batches"], state["drawn"], state["clock"]
        self.buffer.entries = [Entry(**entry | {"level": Level(**entry["level"])}) for entry in state["entries"]]
        self.parents = [Level(**level) for level in state["parents"]]

    async def choose(self, rng: Rng, scout: Scout) -> list[Level]:
        raise NotImplementedError

    def entry(self, level: Level, outcome: ByAgent) -> Entry:
        slot = self.buffer.find(level)
        scored = score(outcome, self.options, {} if slot is None else self.buffer.entries[slot].best)
        return Entry(level, scored.value, scored.best, self._step)

    def filled_up(self, levels: list[Level]) -> list[Level]:
        return levels + self.source.fresh(self.batch_size - len(levels))


def curriculum_for(options: CurriculumOptions, source: Source, batch_size: int, seed: int) -> Curriculum:
    return pkgutil.resolve_name(CURRICULA[options.name])(options, source, batch_size, seed)
