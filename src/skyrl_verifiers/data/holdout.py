"""Split one stream of tasks so that no task is on both sides, in bounded memory."""

import hashlib
import heapq
import json
import sqlite3
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import IO

from skyrl_verifiers.config.export import ALL
from skyrl_verifiers.data.identity import Identity, identify
from skyrl_verifiers.data.schema import ExportedTask
from skyrl_verifiers.errors import UserError, count

# By default one task in five is held out, up to a cap.
SHARE, CAP = 5, 256
# An endless taskset with few distinct tasks is given up after this many useless ones in a row.
PATIENCE = 20_000


class Spool:
    """A stream of tasks whose beginning is kept in a file, to be read more than once."""

    def __init__(self, tasks: Iterator[ExportedTask], file: IO[str]) -> None:
        self._rest, self._file = tasks, file
        self.count = 0

    def keep(self, number: int) -> bool:
        """Read that many more, or `ALL`. Returns whether the stream may have others."""
        self._file.seek(0, 2)
        before = self.count
        for task in islice(self._rest, None if number == ALL else number):
            self._file.write(json.dumps(vars(task)) + "\n")
            self.count += 1
        return self.count - before == number

    def kept(self) -> Iterator[ExportedTask]:
        self._file.seek(0)
        for line in self._file:
            yield ExportedTask(**json.loads(line))

    def everything(self) -> Iterator[ExportedTask]:
        yield from self.kept()
        yield from self._rest


class HoldOut:
    """Reads just enough of `spool` to choose the validation set."""

    def __init__(self, spool: Spool, num_train: int, num_eval: int, seed: int, single_turn: bool = False) -> None:
        self._spool = spool
        wanted = num_eval
        if num_eval == ALL:
            wanted = CAP if num_train == ALL else max(1, min(CAP, num_train // (SHARE - 1)))
        more = spool.keep(ALL if num_train == ALL else num_train + wanted)
        while True:
            self.identity = identify(spool.kept, single_turn)
            ranked = _ranked(spool.kept(), self.identity, wanted * SHARE, seed)
            # Sorted data may begin with many copies of one task, which look like an opening until others come.
            settled = len(ranked) > wanted and "task_id" not in self.identity.openings.values()
            if settled or not more or spool.count >= num_train + wanted + PATIENCE:
                break
            more = spool.keep(spool.count)
        if num_eval == ALL:
            wanted = max(1, min(wanted, len(ranked) // SHARE))
        if len(ranked) <= wanted:
            fix = "Lower --num-eval" if wanted > 1 else "Pass --num-eval 0 to train without validation"
            raise UserError(
                f"The environment has {count(len(ranked), 'distinct task')}, too few to hold out {wanted} and train "
                f"on the rest. Tasks with the same prompt count as one. {fix}.",
                "no_tasks",
            )
        self.held_out = frozenset(ranked[:wanted])

    def validation(self) -> Iterator[ExportedTask]:
        """The first task of each key. Its repeats would make the held-out reward look more certain than it is."""
        waiting = set(self.held_out)
        for task in self._spool.kept():
            if (key := self.identity.key(task)) in waiting:
                waiting.remove(key)
                yield task


def _ranked(tasks: Iterable[ExportedTask], identity: Identity, number: int, seed: int) -> list[str]:
    """The first `number` keys in a seeded random order, which follows from the id of each key's first task."""
    with closing(sqlite3.connect("")) as db:
        db.execute("CREATE TABLE tasks (key, task_id)")
        db.executemany("INSERT INTO tasks VALUES (?, ?)", ((identity.key(task), task.task_id) for task in tasks))
        firsts = db.execute("SELECT key, task_id, MIN(rowid) FROM tasks GROUP BY key")
        ranks = ((hashlib.sha256(f"{seed} {task_id}".encode()).digest(), key) for key, task_id, _ in firsts)
        return [key for _, key in heapq.nlargest(number, ranks)]


class Excluding:
    """The tasks whose keys are not among `excluded`, with a count of those left out."""

    def __init__(
        self, tasks: Iterable[ExportedTask], identity: Identity, excluded: Container[str], endless: bool
    ) -> None:
        self._tasks, self._identity, self._excluded, self._endless = tasks, identity, excluded, endless
        self.left_out = 0

    def __iter__(self) -> Iterator[ExportedTask]:
        in_a_row = 0
        for task in self._tasks:
            if self._identity.key(task) not in self._excluded:
                in_a_row = 0
                yield task
                continue
            self.left_out += 1
            in_a_row += 1
            if self._endless and in_a_row >= PATIENCE:
                return
