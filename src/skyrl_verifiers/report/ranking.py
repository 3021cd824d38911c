"""Which of several arms is best. Both the seeds and the held-out tasks are samples, and a lead must outlast both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from skyrl_verifiers.estimates import CONFIDENCE, FEWEST_CHANGED_TASKS, student_quantile

# If a seed learns or fails as a coin falls, two seeds an arm split cleanly between equal arms one time in eight.
FEWEST_SEEDS = 3

Scores = Sequence[Sequence[float]]
"""Of one arm: a row for each seed, and a column for each task. All arms have the same columns."""


@dataclass(frozen=True)
class Lead:
    """Of one arm's mean over another's."""

    mean: float
    margin: float | None
    """Half the width of the interval. None if there is only one task."""
    changed: int
    """The tasks on which the two differ."""
    covers_seeds: bool
    """If not, the interval is about the models that were trained, and says nothing of their settings."""

    @property
    def clear(self) -> bool:
        return self.margin is not None and self.mean > self.margin and self.changed >= FEWEST_CHANGED_TASKS


@dataclass(frozen=True)
class Ranking:
    first: int
    leads: dict[int, Lead]
    """Of the first over each other arm, the closest first."""

    @property
    def decided(self) -> bool:
        return bool(self.leads) and all(lead.clear and lead.covers_seeds for lead in self.leads.values())


def rank(arms: Sequence[Scores], comparisons: int) -> Ranking:
    """Any arm might have come first, so `comparisons` counts every pair. Their intervals all hold at once."""
    confidence = 1 - (1 - CONFIDENCE) / max(comparisons, 1)
    first, *others = sorted(range(len(arms)), key=lambda arm: -fmean(map(fmean, arms[arm])))
    return Ranking(first, {other: _lead(arms[first], arms[other], confidence) for other in others})


def _lead(ahead: Scores, behind: Scores, confidence: float) -> Lead:
    """The margins for tasks and for seeds add in squares. The noise of the replies is in both, which errs wide."""
    by_task = (map(fmean, zip(*arm, strict=True)) for arm in (ahead, behind))
    gaps = [one - other for one, other in zip(*by_task, strict=True)]
    covers_seeds, margin = min(len(ahead), len(behind)) >= FEWEST_SEEDS, None
    if len(gaps) > 1:
        for_tasks = student_quantile(len(gaps) - 1, confidence) * math.sqrt(_variance_of_mean(gaps))
        margin = math.hypot(for_tasks, _for_seeds(ahead, behind, confidence) if covers_seeds else 0)
    return Lead(fmean(gaps), margin, sum(gap != 0 for gap in gaps), covers_seeds)


def _for_seeds(ahead: Scores, behind: Scores, confidence: float) -> float:
    """Welch's margin. Its degrees of freedom are capped: they are too many if a few unsteady seeds happen to agree."""
    parts = [(_variance_of_mean([fmean(seed) for seed in arm]), len(arm)) for arm in (ahead, behind)]
    total = sum(variance for variance, _ in parts)
    if not total:
        return 0
    freedom = 1 / sum((variance / total) ** 2 / (seeds - 1) for variance, seeds in parts)
    fewest = min(len(ahead), len(behind))
    cap = fewest if len(ahead) == len(behind) else fewest - 1
    return student_quantile(min(max(int(freedom), fewest - 1), cap), confidence) * math.sqrt(total)


def _variance_of_mean(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)
