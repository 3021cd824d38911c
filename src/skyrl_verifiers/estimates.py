"""Estimates with 95% intervals. A task's episodes are alike, so the task is the unit, and each task counts once."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean, variance

CONFIDENCE = 0.95
# If only five tasks changed, chance moves them all the same way one time in sixteen.
FEWEST_CHANGED_TASKS = 6


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None
    """None, as is `high`, if there is only one task, or if the values give no scale for it."""
    high: float | None
    tasks: int


@dataclass(frozen=True)
class Gain:
    """Before and after, on the tasks that have both."""

    before: Estimate
    after: Estimate
    change: Estimate
    better: int
    worse: int

    @property
    def could_be_noise(self) -> bool:
        low, high = self.change.low, self.change.high
        return low is None or high is None or low <= 0 <= high or self.better + self.worse < FEWEST_CHANGED_TASKS


def mean_of(by_task: Collection[Sequence[float]]) -> Estimate:
    """Of any number, such as a reward. Each task needs at least one value."""
    least, most = min(map(min, by_task)), max(map(max, by_task))
    if least == most and least in (0, 1):  # Most likely the other one is rare, and not impossible.
        return share_of(by_task)
    return _estimate([fmean(values) for values in by_task], least, most)


def share_of(by_task: Collection[Sequence[float]]) -> Estimate:
    """Of values from 0 to 1, such as success. If none or all succeed, the interval still has a width."""
    return _estimate([fmean(values) for values in by_task], 0.0, 1.0)


def pass_at_k(by_task: Collection[Sequence[bool]], k: int) -> Estimate | None:
    """The chance that some of `k` tries solves a task, without bias (Chen et al., 2021). None if no task has `k`."""
    chances = [
        [1 - math.comb(len(tries) - sum(tries), k) / math.comb(len(tries), k)] for tries in by_task if len(tries) >= k
    ]
    return share_of(chances) if chances else None


def paired_gain[Key: Hashable](
    before: Mapping[Key, Sequence[float]], after: Mapping[Key, Sequence[float]], *, shares: bool = False
) -> Gain | None:
    """None if no task has values on both sides."""
    tasks = [task for task in before if before[task] and after.get(task)]
    if not tasks:
        return None
    changes = [fmean(after[task]) - fmean(before[task]) for task in tasks]
    mean, count = fmean(changes), len(changes)
    change = Estimate(mean, None, None, count)
    if count > 1:
        margin = student_quantile(count - 1) * math.sqrt(variance(changes) / count)
        change = Estimate(mean, mean - margin, mean + margin, count)
    estimate = share_of if shares else mean_of
    first, last = (estimate([side[task] for task in tasks]) for side in (before, after))
    return Gain(first, last, change, sum(one > 0 for one in changes), sum(one < 0 for one in changes))


def _estimate(means: list[float], least: float, most: float) -> Estimate:
    """Wilson's interval, with the sample size that the spread between tasks implies (Kish's design effect).

    In mid-range it is Student's. Near an end, as when a reward is rare, Student's would miss far too often.
    """
    count, mean, span = len(means), fmean(means), most - least
    if count < 2 or not span:
        return Estimate(mean, None, None, count)
    share, spread = min(max((mean - least) / span, 0.0), 1.0), variance(means) / span**2
    size = count * share * (1 - share) / spread if spread and 0 < share < 1 else count
    weight = student_quantile(count - 1) ** 2 / size
    middle = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    low, high = (least + span * min(max(end, 0.0), 1.0) for end in (middle - margin, middle + margin))
    return Estimate(mean, min(low, mean), max(high, mean), count)


@cache
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Two-sided, by Newton's method, since SciPy would add 110 MB to the install for this one number.

    With t = sqrt(freedom) * tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    """
    wanted = confidence * _cosine_integral(freedom - 1, math.pi / 2)
    angle = math.atan(NormalDist().inv_cdf((1 + confidence) / 2) / math.sqrt(freedom))
    for _ in range(24):
        angle += (wanted - _cosine_integral(freedom - 1, angle)) / math.cos(angle) ** (freedom - 1)
    return math.sqrt(freedom) * math.tan(angle)


def _cosine_integral(power: int, end: float) -> float:
    """Of cos(x) ** power, from 0 to `end`."""
    sine, cosine = math.sin(end), math.cos(end)
    total = sine if power % 2 else end
    for step in range(2 + power % 2, power + 1, 2):
        total = (cosine ** (step - 1) * sine + (step - 1) * total) / step
    return total
