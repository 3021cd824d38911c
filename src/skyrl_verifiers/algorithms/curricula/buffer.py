"""The scored tasks of a curriculum, with the rules of prioritised level replay for drawing and replacing them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skyrl_verifiers.config.methods import CurriculumOptions


@dataclass(frozen=True)
class Level:
    """A training task, or a mutant of one."""

    key: str
    """The same for the same task, however it was come by."""
    row: int
    """In the training tasks. A mutant has its ancestor's."""
    mutant: dict[str, Any] | None = None


@dataclass(frozen=True)
class Entry:
    level: Level
    score: float
    best: dict[str, float]
    step: int
    """When it was last scored."""
    stamp: int = 0
    """The buffer's clock when it was last drawn or offered."""


@dataclass
class Buffer:
    options: CurriculumOptions
    entries: list[Entry] = field(default_factory=list)
    clock: int = 0

    def find(self, level: Level) -> int | None:
        return next((slot for slot, entry in enumerate(self.entries) if entry.level.key == level.key), None)

    def probabilities(self) -> np.ndarray:
        """By the rank of the score, mixed with the time since each was last seen."""
        scores = np.array([entry.score for entry in self.entries])
        by_rank = np.arange(1, len(scores) + 1) ** (-1 / self.options.temperature)
        # A few samples give few distinct scores. Tied tasks share their ranks' weight, so that no slot is favoured.
        _, tier, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
        by_score = (np.add.reduceat(by_rank, sizes.cumsum() - sizes) / sizes)[tier]
        waits = np.array([self.clock - entry.stamp for entry in self.entries], float)
        by_wait = waits if waits.any() else np.ones(len(waits))
        staleness = self.options.staleness
        return (1 - staleness) * by_score / by_score.sum() + staleness * by_wait / by_wait.sum()

    def draw(self, count: int, rng: np.random.RandomState) -> list[Level]:
        """Up to `count` different tasks."""
        left, drawn = np.ones(len(self.entries), bool), []
        for _ in range(min(count, len(self.entries))):
            chances = self.probabilities() * left
            chances = chances if chances.any() else left.astype(float)
            slot = rng.choice(len(left), p=chances / chances.sum())
            left[slot] = False
            self.clock += 1
            self.entries[slot] = replace(self.entries[slot], stamp=self.clock)
            drawn.append(self.entries[slot].level)
        return drawn

    def rescore(self, entry: Entry) -> None:
        """After a replay, which was stamped when it was drawn."""
        if (slot := self.find(entry.level)) is not None:
            self.entries[slot] = replace(entry, stamp=self.entries[slot].stamp)

    def offer(self, entry: Entry) -> None:
        """When the buffer is full, a new task must outscore the one that is least likely to be drawn."""
        assert self.options.buffer_size is not None
        slot = self.find(entry.level)
        if slot is None and len(self.entries) >= self.options.buffer_size:
            slot = int(self.probabilities().argmin())
            if entry.score <= self.entries[slot].score:
                self.clock += 1
                return
        self.clock += 1
        if slot is None:
            self.entries.append(replace(entry, stamp=self.clock))
        else:
            self.entries[slot] = replace(entry, stamp=self.clock)
