"""How a run went, worked out from its folder alone."""

import json
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import read_rollouts, task_of

HELD_OUT = "eval/all/avg_score"
NUM_EXAMPLES = 3


@dataclass(frozen=True)
class Evaluation:
    step: int
    reward: float
    episodes: int
    failed: int


@dataclass(frozen=True)
class Attempt:
    replies: list[str]
    reward: float


@dataclass(frozen=True)
class Example:
    prompt: str
    before: Attempt
    after: Attempt


@dataclass(frozen=True)
class Summary:
    status: str
    """running, finished, interrupted or failed."""
    steps: int
    before: Evaluation | None
    after: Evaluation | None
    episodes: int
    failed: int
    model: str | None
    examples: list[Example]


def summarise(run: RunFolder, status: str) -> Summary:
    rows = run.read_metrics()
    evaluations = [
        Evaluation(row["step"], row[HELD_OUT], row["eval/all/rollout/num_episodes"], row["eval/all/rollout/num_failed"])
        for row in rows
        if HELD_OUT in row
    ]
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
    )


def _examples(run: RunFolder, first: int, last: int) -> list[Example]:
    """The first few held-out tasks, not the best few."""

    def by_task(step: int) -> dict[tuple[str, str, str], dict[str, Any]]:
        rows = read_rollouts(run.rollouts, step, "eval")
        return {task_of(row): row for row in rows if row["sample"] == 0 and row["reward"] is not None}

    def attempt(row: dict[str, Any]) -> Attempt:
        replies = [message["content"] for message in json.loads(row["messages"]) if message["role"] == "assistant"]
        return Attempt(replies, row["reward"])

    def prompt(row: dict[str, Any]) -> str:
        return next((message["content"] for message in json.loads(row["messages"]) if message["role"] == "user"), "")

    before, after = by_task(first), by_task(last)
    tasks = [task for task in before if task in after][:NUM_EXAMPLES]
    return [Example(prompt(before[task]), attempt(before[task]), attempt(after[task])) for task in tasks]
