"""Whether a run came closer to its teacher, from its metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

HELD_OUT_KL = "eval/all/opd/reverse_kl"
HELD_OUT_KL_ERROR = f"{HELD_OUT_KL}_stderr"
HELD_OUT_UNREAD = "eval/all/opd/unread_share"
REWARDED = "opd/use_task_reward"
STANDARD_ERRORS = 2
"""A smaller change could be noise."""


@dataclass(frozen=True)
class KlChange:
    before: float
    after: float
    step: int
    could_be_noise: bool
    rewarded: bool
    """Whether the task's reward was trained on as well."""


def token_mean(by_task: Sequence[Sequence[float]]) -> tuple[float, float | None]:
    """The mean over all tokens, and its standard error. Only whole tasks are independent, and one gives no error."""
    tokens, tasks = sum(map(len, by_task)), len(by_task)
    mean = math.fsum(map(math.fsum, by_task)) / tokens
    spread = math.hypot(*(math.fsum(values) - mean * len(values) for values in by_task))
    return mean, spread * math.sqrt(tasks / (tasks - 1)) / tokens if tasks > 1 else None


def kl_change(rows: Sequence[Mapping[str, Any]]) -> KlChange | None:
    """None unless the KL was measured before training and after."""
    measured = [row for row in rows if row.get(HELD_OUT_KL) is not None]
    if len(measured) < 2 or measured[0]["step"] != 0:
        return None
    first, last = measured[0], measured[-1]
    error = math.hypot(*(row.get(HELD_OUT_KL_ERROR, math.inf) for row in (first, last)))
    noise = abs(last[HELD_OUT_KL] - first[HELD_OUT_KL]) <= STANDARD_ERRORS * error
    return KlChange(first[HELD_OUT_KL], last[HELD_OUT_KL], last["step"], noise, bool(last.get(REWARDED)))
