"""Prioritised level replay (PLR) and ACCEL, as in Kinetix."""

import math

from skyrl_verifiers.algorithms.curricula.base import Curriculum, Rng, Scout
from skyrl_verifiers.algorithms.curricula.buffer import Level
from skyrl_verifiers.algorithms.groups import ByAgent

# Beyond those that fill the buffer. Without a limit, a step whose episodes all fail would never end.
MOST_SCOUTED_BATCHES = 20


class ReplayCurriculum(Curriculum):
    """A whole batch is replayed or is new. In ACCEL, the mutants of a replayed batch come next."""

    async def choose(self, rng: Rng, scout: Scout) -> list[Level]:
        options = self.options
        enough = min(max(options.minimum_fill_ratio * self.capacity, self.batch_size), self.capacity)
        self.replayed = 0
        for _ in range(math.ceil(enough / self.batch_size) + MOST_SCOUTED_BATCHES):
            if not self.parents and len(self.buffer.entries) >= enough and rng.rand() < options.replay_prob:
                break
            levels = self.filled_up(self._children(rng))
            if options.train_on_new:
                return levels
            self.observe(levels, await scout(levels))
        replayed = self.buffer.draw(self.batch_size, rng)
        self.replayed = len(replayed)
        self.parents = replayed if options.name == "accel" else []
        return self.filled_up(replayed)

    def observe(self, levels: list[Level], outcomes: list[ByAgent]) -> None:
        for place, (level, outcome) in enumerate(zip(levels, outcomes, strict=True)):
            if outcome:
                (self.buffer.rescore if place < self.replayed else self.buffer.offer)(self.entry(level, outcome))

    def _children(self, rng: Rng) -> list[Level]:
        parents, self.parents, children = self.parents, [], []
        for parent in parents:
            child = parent
            for _ in range(self.options.num_edits):
                child = self.source.mutate(child, int(rng.randint(2**31))) or child
            if child.key != parent.key:
                children.append(child)
        return children
