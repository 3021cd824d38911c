"""Split one stream of tasks into training and validation tasks that share no content, in bounded memory."""

import hashlib
import heapq
import json
from collections.abc import Container, Iterable, Iterator
from typing import IO

from skyrl_verifiers.dataset.request import ALL
from skyrl_verifiers.dataset.schema import ExportedTask
from skyrl_verifiers.errors import UserError

# By default one task in five is held out, up to a cap.
SHARE, CAP = 5, 256
# An endless taskset with few distinct tasks is given up after this many useless ones in a row.
PATIENCE = 20_000


class HoldOut:
    """Reads just enough of `tasks` to choose the validation set, and keeps what it has read in `spool`."""

    def __init__(self, tasks: Iterator[ExportedTask], spool: IO[str], num_train: int, num_eval: int, seed: int) -> None:
        self._rest, self._spool = tasks, spool
        wanted = num_eval
        if num_eval == ALL:
            wanted = CAP if num_train == ALL else max(1, min(CAP, num_train // (SHARE - 1)))
        ranked = self._read(None if num_train == ALL else num_train + wanted, wanted, seed)
        if num_eval == ALL:
            wanted = max(1, min(wanted, len(ranked) // SHARE))
        if len(ranked) <= wanted:
            fix = "Lower --num-eval" if wanted > 1 else "Pass --num-eval 0 to train without validation"
            raise UserError(
                f"The environment has {len(ranked)} distinct task(s), too few to hold out {wanted} and train on the "
                f"rest. {fix}.",
                "no_tasks",
            )
        self.held_out = frozenset(ranked[:wanted])

    def validation(self) -> Iterator[ExportedTask]:
        waiting = set(self.held_out)
        for task in self._replay():
            if task.task_id in waiting:
                waiting.remove(task.task_id)
                yield task

    def candidates(self) -> Iterator[ExportedTask]:
        """Every task, from the first. `Excluding` takes the validation tasks out."""
        yield from self._replay()
        yield from self._rest

    def _read(self, enough: int | None, wanted: int, seed: int) -> list[str]:
        """Distinct task ids in a seeded random order: the first `wanted * SHARE` of them, if there are more."""
        heap: list[tuple[int, str]] = []
        kept: set[str] = set()
        for count, task in enumerate(self._rest, 1):
            self._spool.write(json.dumps(vars(task)) + "\n")
            if task.task_id not in kept:
                rank = int.from_bytes(hashlib.sha256(f"{seed} {task.task_id}".encode()).digest()[:8])
                heapq.heappush(heap, (rank, task.task_id))
                kept.add(task.task_id)
                if len(heap) > wanted * SHARE:
                    kept.remove(heapq.heappop(heap)[1])
            if enough is not None and count >= enough and (len(kept) > wanted or count >= enough + PATIENCE):
                break
        return [task_id for _, task_id in sorted(heap, reverse=True)]

    def _replay(self) -> Iterator[ExportedTask]:
        self._spool.seek(0)
        for line in self._spool:
            yield ExportedTask(**json.loads(line))


class Excluding:
    """The tasks whose content is not among `excluded`, with a count of those left out."""

    def __init__(self, tasks: Iterable[ExportedTask], excluded: Container[str], endless: bool) -> None:
        self._tasks, self._excluded, self._endless = tasks, excluded, endless
        self.left_out = 0

    def __iter__(self) -> Iterator[ExportedTask]:
        in_a_row = 0
        for task in self._tasks:
            if task.task_id not in self._excluded:
                in_a_row = 0
                yield task
                continue
            self.left_out += 1
            in_a_row += 1
            if self._endless and in_a_row >= PATIENCE:
                return
