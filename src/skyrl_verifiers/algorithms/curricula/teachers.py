"""Choose each batch's tasks from how the policy did on earlier ones: SFL, PLR and ACCEL, as in Kinetix."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from skyrl_verifiers.algorithms.curricula.buffer import Buffer, Entry, Level
from skyrl_verifiers.algorithms.curricula.scores import Outcome, score
from skyrl_verifiers.config.methods import CurriculumOptions

Scout = Callable[[list[Level]], Awaitable[list[Outcome]]]
"""Plays tasks without training on them. A task whose episodes failed has an empty outcome."""
Rng = np.random.RandomState

# Beyond those that fill the buffer. Without a limit, a step whose episodes all fail would never end.
MOST_SCOUTED_BATCHES = 20
MOST_DRAWS_A_TASK = 4


class Source(Protocol):
    size: int
    """The number of different training tasks."""
    drawn: int

    def fresh(self, count: int) -> list[Level]: ...

    def mutate(self, level: Level, seed: int) -> Level | None: ...


class Teacher:
    """Everything random in a batch follows from the seed and the batch's number, so no generator has to be saved."""

    def __init__(self, options: CurriculumOptions, source: Source, batch_size: int, seed: int) -> None:
        options = options.sized(batch_size, source.size)
        assert options.buffer_size is not None
        self.buffer = Buffer(options)
        self._options, self._source, self._batch_size, self._seed = options, source, batch_size, seed % 2**32
        self._capacity = options.buffer_size
        self._batches = 0
        self._parents: list[Level] = []
        self._step = 0
        self._replayed = 0

    async def choose(self, step: int, scout: Scout) -> list[Level]:
        """The tasks to train on. `observe` must then be told how they went."""
        self._step = step
        levels = await self._choose(Rng([self._seed, self._batches]), scout)
        self._batches += 1
        return levels

    def observe(self, levels: list[Level], outcomes: list[Outcome]) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        entries = self.buffer.entries
        metrics = {"buffer_size": len(entries), "replayed_share": self._replayed / self._batch_size}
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
            "batches": self._batches,
            "drawn": self._source.drawn,
            "clock": self.buffer.clock,
            "entries": [{**vars(entry), "level": dict(vars(entry.level))} for entry in self.buffer.entries],
            "parents": [asdict(level) for level in self._parents],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._batches, self._source.drawn, self.buffer.clock = state["batches"], state["drawn"], state["clock"]
        self.buffer.entries = [Entry(**entry | {"level": Level(**entry["level"])}) for entry in state["entries"]]
        self._parents = [Level(**level) for level in state["parents"]]

    async def _choose(self, rng: Rng, scout: Scout) -> list[Level]:
        raise NotImplementedError

    def _entry(self, level: Level, outcome: Outcome) -> Entry:
        slot = self.buffer.find(level)
        scored = score(outcome, self._options, {} if slot is None else self.buffer.entries[slot].best)
        return Entry(level, scored.value, scored.best, self._step)

    def _filled_up(self, levels: list[Level]) -> list[Level]:
        return levels + self._source.fresh(self._batch_size - len(levels))


class LearnabilityTeacher(Teacher):
    """SFL: now and then, play many fresh tasks and keep the best. Part of each batch is drawn evenly from those."""

    async def _choose(self, rng: Rng, scout: Scout) -> list[Level]:
        if self._batches % self._options.refresh_interval == 0:
            await self._refresh(rng, scout)
        entries = self.buffer.entries
        count = self._options.least_buffer(self._batch_size)
        replayed = [entries[slot].level for slot in rng.permutation(len(entries))[:count]]
        self._replayed = len(replayed)
        levels = self._filled_up(replayed)
        return [levels[place] for place in rng.permutation(len(levels))]  # Each mini-batch gets some of both.

    async def _refresh(self, rng: Rng, scout: Scout) -> None:
        wanted, found = self._options.scout_size, dict[str, Level]()
        assert wanted is not None
        for _ in range(MOST_DRAWS_A_TASK * wanted):  # A task comes twice where two shuffles meet, and in a mix.
            if len(found) == wanted:
                break
            found |= {level.key: level for level in self._source.fresh(1)}
        levels = list(found.values())
        outcomes = await scout(levels)
        scored = [self._entry(levels[at], outcomes[at]) for at in rng.permutation(len(levels)) if outcomes[at]]
        self.buffer.entries = sorted(scored, key=lambda entry: -entry.score)[: self._capacity]


class ReplayTeacher(Teacher):
    """PLR: a whole batch is replayed or is new. In ACCEL, the mutants of a replayed batch come next."""

    async def _choose(self, rng: Rng, scout: Scout) -> list[Level]:
        options = self._options
        enough = min(max(options.minimum_fill_ratio * self._capacity, self._batch_size), self._capacity)
        self._replayed = 0
        for _ in range(math.ceil(enough / self._batch_size) + MOST_SCOUTED_BATCHES):
            if not self._parents and len(self.buffer.entries) >= enough and rng.rand() < options.replay_prob:
                break
            levels = self._filled_up(self._children(rng))
            if options.train_on_new:
                return levels
            self.observe(levels, await scout(levels))
        replayed = self.buffer.draw(self._batch_size, rng)
        self._replayed = len(replayed)
        self._parents = replayed if options.name == "accel" else []
        return self._filled_up(replayed)

    def observe(self, levels: list[Level], outcomes: list[Outcome]) -> None:
        for place, (level, outcome) in enumerate(zip(levels, outcomes, strict=True)):
            if outcome:
                (self.buffer.rescore if place < self._replayed else self.buffer.offer)(self._entry(level, outcome))

    def _children(self, rng: Rng) -> list[Level]:
        parents, self._parents, children = self._parents, [], []
        for parent in parents:
            child = parent
            for _ in range(self._options.num_edits):
                child = self._source.mutate(child, int(rng.randint(2**31))) or child
            if child.key != parent.key:
                children.append(child)
        return children


def teacher_for(options: CurriculumOptions, source: Source, batch_size: int, seed: int) -> Teacher:
    kind = LearnabilityTeacher if options.name == "sfl" else ReplayTeacher
    return kind(options, source, batch_size, seed)
