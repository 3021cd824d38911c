"""How a run went, worked out from its folder alone."""

import json
import math
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.runs.best import BestStep, best_step
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import HeldOutReward, evaluations_in
from skyrl_verifiers.runs.rollouts import read_rollouts, task_of

GAP = "policy/minibatch_rollout_logprobs_abs_diff"
NUM_EXAMPLES = 3


@dataclass(frozen=True)
class Answer:
    replies: list[str]
    reward: float


@dataclass(frozen=True)
class BeforeAndAfter:
    prompt: str
    before: Answer
    after: Answer


@dataclass(frozen=True)
class Summary:
    status: str
    """running, finished, interrupted or failed."""
    steps: int
    before: HeldOutReward | None
    after: HeldOutReward | None
    episodes: int
    failed: int
    model: str | None
    examples: list[BeforeAndAfter]
    best: BestStep | None = None


def summarise(run: RunFolder, status: str) -> Summary:
    rows = run.read_metrics()
    evaluations = evaluations_in(rows)
    before = next((evaluation for evaluation in evaluations if evaluation.step == 0), None)
    after = next((evaluation for evaluation in reversed(evaluations) if evaluation.step > 0), None)
    return Summary(
        status=status,
        steps=rows[-1]["step"] if rows else 0,
        before=before,
        after=after,
        episodes=sum(row.get("rollout/num_episodes", 0) for row in rows),
        failed=sum(row.get("rollout/num_failed", 0) for row in rows),
        model=str(run.model) if status == "finished" else None,
        examples=_examples(run, before.step, after.step) if before and after else [],
        best=best_step(run, evaluations),
    )


def logprob_gaps(run: RunFolder) -> tuple[float, float]:
    """Between the sampler's and the trainer's logprob of a token: the widest mean of a step, and the widest gap."""
    rows = run.read_metrics()

    def widest(key: str) -> float:
        """A value that was not finite is stored as null, and must not pass."""
        return max((math.inf if row[key] is None else row[key] for row in rows if key in row), default=math.inf)

    return widest(f"{GAP}_mean"), widest(f"{GAP}_max")


def _examples(run: RunFolder, first: int, last: int) -> list[BeforeAndAfter]:
    """The first few held-out tasks, not the best few."""

    def by_task(step: int) -> dict[tuple[str, str, str], dict[str, Any]]:
        rows = read_rollouts(run.rollouts, step, "eval")
        return {task_of(row): row for row in rows if row["sample"] == 0 and row["reward"] is not None}

    def attempt(row: dict[str, Any]) -> Answer:
        replies = [message["content"] for message in json.loads(row["messages"]) if message["role"] == "assistant"]
        return Answer(replies, row["reward"])

    def prompt(row: dict[str, Any]) -> str:
        return next((message["content"] for message in json.loads(row["messages"]) if message["role"] == "user"), "")

    before, after = by_task(first), by_task(last)
    tasks = [task for task in before if task in after][:NUM_EXAMPLES]
    return [BeforeAndAfter(prompt(before[task]), attempt(before[task]), attempt(after[task])) for task in tasks]
