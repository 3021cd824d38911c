"""What an environment may offer besides its tasks: baseline players, among them an oracle, and mutation."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.process import Inspection, inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.images import flattened, labelled
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.types import Message, Task

ORACLE = "oracle"
"""The baseline that plays well."""


@dataclass(frozen=True)
class BaselineEpisode:
    messages: list[Message]
    reward: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Mutant:
    task: Task
    prompt: list[Message]


@dataclass(frozen=True)
class Extras:
    """The same task and seed always give the same answer."""

    baselines: list[str]
    can_mutate: bool
    _worker: Inspection

    def play(self, baseline: str, task: Task, seed: int = 0) -> BaselineEpisode:
        request = {"baseline": baseline, "payload": task.payload, "seed": f"{seed} {task.task_id}"}
        played = self._worker.ask(request)
        return BaselineEpisode(list(map(flattened, played["messages"])), played["reward"], played["metrics"])

    def mutate(self, task: Task, seed: int) -> Mutant | None:
        """A neighbour of the task that is not for validation. None if the environment found none."""
        found = self._worker.ask({"payload": task.payload, "seed": f"{seed} {task.task_id}"})
        if not found:
            return None
        return Mutant(replace(task, task_id=found["task_id"], payload=found["payload"]), labelled(found["prompt"]))


@contextmanager
def extras_of(task: Task, reporter: Reporter) -> Iterator[Extras]:
    """A worker for the tasks that have this one's environment and arguments. It ends with the block."""
    args = json.loads(task.env_args or "{}")
    with inspecting(find_installed(Store(), task.environment, reporter, args), args=args) as worker:
        offered = worker.ask({"args": args, "extras": True})
        yield Extras(offered["baselines"], offered["can_mutate"], worker)
