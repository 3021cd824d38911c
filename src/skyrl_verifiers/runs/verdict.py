"""Whether a finished run learned, and whether it sampled from the weights that it trained."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import read_rollouts
from skyrl_verifiers.runs.summary import Summary

GAP = "policy/minibatch_rollout_logprobs_abs_diff"
STANDARD_ERRORS = 3
# Meant to lie well above bfloat16's rounding, and well below the gap to weights that are many steps old.
LARGEST_MEAN_GAP = 0.1


@dataclass(frozen=True)
class Verdict:
    gain: float
    """In held-out reward, task by task."""
    standard_error: float
    mean_gap: float
    """Between the sampler's and the trainer's logprob of a token, in the step where that was widest."""
    largest_gap: float

    @property
    def learned(self) -> bool:
        return self.gain > STANDARD_ERRORS * self.standard_error

    @property
    def agrees(self) -> bool:
        return self.mean_gap <= LARGEST_MEAN_GAP


def judge(run: RunFolder, summary: Summary) -> Verdict:
    before, after = (_rewards(run, part.step) if part else {} for part in (summary.before, summary.after))
    gains = [after[task] - before[task] for task in before.keys() & after.keys()]
    if len(gains) < 2:
        raise UserError("The test needs held-out tasks, evaluated before and after. Leave the evaluation keys alone.")
    rows = run.read_metrics()

    def widest(key: str) -> float:
        """A value that was not finite is stored as null, and must not pass."""
        return max((math.inf if row[key] is None else row[key] for row in rows if key in row), default=math.inf)

    return Verdict(fmean(gains), stdev(gains) / math.sqrt(len(gains)), widest(f"{GAP}_mean"), widest(f"{GAP}_max"))


def _rewards(run: RunFolder, step: int) -> dict[tuple[str, str], float]:
    rewards = defaultdict(list)
    for row in read_rollouts(run.rollouts, step, "eval"):
        if row["reward"] is not None:
            rewards[row["data_source"], row["task_id"]].append(row["reward"])
    return {task: fmean(values) for task, values in rewards.items()}
