"""Sampling for learnability (SFL), as in Kinetix."""

from skyrl_verifiers.algorithms.curricula.base import Curriculum, Rng, Scout
from skyrl_verifiers.algorithms.curricula.buffer import Level

MOST_DRAWS_A_TASK = 4


class LearnabilityCurriculum(Curriculum):
    """Now and then, play many fresh tasks and keep the best. Part of each batch is drawn evenly from those."""

    async def choose(self, rng: Rng, scout: Scout) -> list[Level]:
        if self.batches % self.options.refresh_interval == 0:
            await self._refresh(rng, scout)
        entries = self.buffer.entries
        count = self.options.least_buffer(self.batch_size)
        replayed = [entries[slot].level for slot in rng.permutation(len(entries))[:count]]
        self.replayed = len(replayed)
        levels = self.filled_up(replayed)
        return [levels[place] for place in rng.permutation(len(levels))]  # Each mini-batch gets some of both.

    async def _refresh(self, rng: Rng, scout: Scout) -> None:
        wanted, found = self.options.scout_size, dict[str, Level]()
        assert wanted is not None
        for _ in range(MOST_DRAWS_A_TASK * wanted):  # A task comes twice where two shuffles meet, and in a mix.
            if len(found) == wanted:
                break
            found |= {level.key: level for level in self.source.fresh(1)}
        levels = list(found.values())
        outcomes = await scout(levels)
        scored = [self.entry(levels[at], outcomes[at]) for at in rng.permutation(len(levels)) if outcomes[at]]
        self.buffer.entries = sorted(scored, key=lambda entry: -entry.score)[: self.capacity]
