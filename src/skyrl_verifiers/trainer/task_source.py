"""The run's training tasks, and their mutants, as a curriculum draws on them."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property

from skyrl_verifiers.algorithms.curricula.buffer import Level
from skyrl_verifiers.data.identity import Identity
from skyrl_verifiers.data.order import Draw, task_draws
from skyrl_verifiers.data.overlap import identity_of
from skyrl_verifiers.data.schema import ExportedTask
from skyrl_verifiers.data.tasks import Item, TaskDataset, task_of
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.extras import Extras, extras_of


def require_mutation(tasks: TaskDataset, reporter: Reporter) -> None:
    for task in tasks.one_of_each_environment():
        with extras_of(task, reporter) as extras:
            if not extras.can_mutate:
                raise UserError(
                    f"curriculum=accel needs an environment that can mutate a task, and {task.environment} (env.id "
                    "or env.mix) cannot. Use curriculum=plr, or give its taskset a mutate method."
                )


class TaskSource:
    def __init__(self, tasks: TaskDataset, validation: TaskDataset | None, seed: int, reporter: Reporter) -> None:
        self._tasks, self._validation, self._seed, self._reporter = tasks, validation, seed, reporter
        self.size = len(set(zip(tasks.table["data_source"].to_pylist(), tasks.ordered_ids(), strict=True)))
        self.drawn = 0
        """It may be set until the first draw."""
        self._draws: Iterator[Draw] | None = None
        self._workers: dict[tuple[str, str], Extras] = {}
        self._stack = ExitStack()

    def fresh(self, count: int) -> list[Level]:
        """The next of the shuffled tasks, in a mix's proportions."""
        if self._draws is None:
            self._draws = itertools.islice(task_draws(self._tasks, len(self._tasks), self._seed), self.drawn, None)
        self.drawn += count
        return [Level(self._key(row), row) for _, row in itertools.islice(self._draws, count)]

    def mutate(self, level: Level, seed: int) -> Level | None:
        task = task_of(self.item(level))
        worker = task.environment, task.env_args
        if worker not in self._workers:
            self._workers[worker] = self._stack.enter_context(extras_of(task, self._reporter))
        found = self._workers[worker].mutate(task, seed)
        # The environment keeps clear of its own validation split, but this run's may be another.
        if found is None or self._is_held_out(ExportedTask(found.prompt, found.task.task_id, found.task.payload)):
            return None
        mutant = {"task_id": found.task.task_id, "payload": found.task.payload, "prompt": found.prompt}
        return Level(self._key(level.row, found.task.task_id), level.row, mutant)

    def _is_held_out(self, mutant: ExportedTask) -> bool:
        identity, keys = self._held_out
        return identity.key(mutant) in keys

    @cached_property
    def _held_out(self) -> tuple[Identity, set[str]]:
        validation = list(self._validation.exported()) if self._validation else []
        openings: dict[str, str] = {}
        for _, tasks in self._tasks.by_export():
            openings |= identity_of(tasks, validation).openings
        identity = Identity(openings)
        return identity, set(map(identity.key, validation))

    def item(self, level: Level) -> Item:
        item = self._tasks[level.row]
        if level.mutant:
            item["prompt"] = level.mutant["prompt"]
            item["env_extras"]["verifiers"] |= {name: level.mutant[name] for name in ("task_id", "payload")}
        return item

    def close(self) -> None:
        self._workers.clear()
        self._stack.close()

    def _key(self, row: int, task_id: str | None = None) -> str:
        extras = self._tasks[row]["env_extras"]
        return f"{extras['data_source']} {task_id or extras['verifiers']['task_id']}"
