"""What an evaluation scored, task by task. A failed episode is counted, and has no reward."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from skyrl_verifiers.runs.rollouts import RolloutFile, task_of

HELD_OUT = "eval/all/avg_score"
TaskKey = tuple[str, str, str]
"""The environment, the task and the agent."""


@dataclass(frozen=True)
class HeldOutReward:
    step: int
    reward: float
    episodes: int
    failed: int


@dataclass(frozen=True, slots=True)
class TaskScores:
    place: int
    """The row of its first scored episode."""
    rewards: list[float] = field(default_factory=list)
    successes: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.rewards)


@dataclass(frozen=True)
class HeldOut:
    file: RolloutFile
    tasks: dict[TaskKey, TaskScores]
    failed: dict[str, int]
    """For each environment of the evaluation."""
    asked: dict[str, set[str]]
    """Each environment's tasks, scored or not."""

    def rewards(self, source: str, agent: str) -> dict[str, list[float]]:
        return {key[1]: one.rewards for key, one in self.tasks.items() if key[::2] == (source, agent)}

    def mostly_failed(self, source: str) -> bool:
        by_agent: Counter[str] = Counter()
        for key, one in self.tasks.items():
            by_agent[key[2]] += len(one.rewards) * (key[0] == source)
        return self.failed.get(source, 0) > max(by_agent.values(), default=0)

    def successes(self, source: str, agent: str) -> dict[str, list[float]]:
        return {key[1]: one.successes for key, one in self.tasks.items() if key[::2] == (source, agent)}


def evaluations_in(metrics: Iterable[Mapping[str, Any]]) -> list[HeldOutReward]:
    return [
        HeldOutReward(
            row["step"], row[HELD_OUT], row["eval/all/rollout/num_episodes"], row["eval/all/rollout/num_failed"]
        )
        for row in metrics
        if row.get(HELD_OUT) is not None
    ]


def read_held_out(file: RolloutFile) -> HeldOut:
    tasks: dict[TaskKey, TaskScores] = {}
    failed: dict[str, int] = {}
    asked: dict[str, set[str]] = {}
    for place, row in file.rows(["data_source", "task_id", "seat", "reward", "metrics"]):
        scored = row["reward"] is not None and math.isfinite(row["reward"])
        failed[row["data_source"]] = failed.get(row["data_source"], 0) + (not scored)
        asked.setdefault(row["data_source"], set()).add(row["task_id"])
        if scored:
            played = tasks.setdefault(task_of(row), TaskScores(place))
            played.rewards.append(row["reward"])
            if (success := json.loads(row["metrics"] or "{}").get("success")) is not None:
                played.successes.append(float(success >= 1))
    return HeldOut(file, tasks, failed, asked)
