"""What a warm start trains on, and how. Every backend takes the same batches with the same optimiser."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random

from skyrl_verifiers.errors import RunError
from skyrl_verifiers.types import Row

WARM_UP_SHARE, BETAS, WEIGHT_DECAY, MAX_GRAD_NORM = 0.05, (0.9, 0.98), 0.01, 1.0


@dataclass(frozen=True)
class Lesson:
    episodes: list[list[Row]]
    steps: int
    batch_size: int
    lr: float
    seed: int

    @property
    def warm_up_steps(self) -> int:
        return int(WARM_UP_SHARE * self.steps)

    @property
    def longest_row(self) -> int:
        return max(len(row.prompt_ids) + len(row.response_ids) for rows in self.episodes for row in rows)

    def batches(self) -> Iterator[list[Row]]:
        order = self._epochs(Random(self.seed))
        for _ in range(self.steps):
            yield [row for rows in islice(order, self.batch_size) for row in rows]

    def _epochs(self, rng: Random) -> Iterator[list[Row]]:
        while True:
            yield from rng.sample(self.episodes, len(self.episodes))


def require_finite(grad_norm: float, step: int) -> None:
    if not math.isfinite(grad_norm):
        raise RunError(f"The warm start's gradient is not finite at step {step}. Lower warm_start.lr.")
