"""The tasks of a run, and the order in which they are trained on."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from skyrl_verifiers.dataset.schema import SCHEMA, TASK_FIELDS, read_tasks
from skyrl_verifiers.rollout.records import Message, Task

Item = dict[str, Any]


class TaskDataset:
    """Rows as SkyRL's trainer takes them. Its own `PromptDataset` starts eight processes and writes a cache."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    @classmethod
    def read(cls, paths: list[str]) -> "TaskDataset":
        return cls(pa.concat_tables([read_tasks(Path(path)) for path in paths] or [SCHEMA.empty_table()]))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Item:
        (row,) = self._table.slice(index, 1).to_pylist()
        return {"prompt": row.pop("prompt"), "env_class": row.pop("env_class"), "env_extras": row, "uid": str(index)}

    def collate_fn(self, items: list[Item]) -> list[Item]:
        return items

    def where_prompt(self, fits: Callable[[list[Message]], bool]) -> "TaskDataset":
        return TaskDataset(self._table.filter(pa.array(map(fits, self._values("prompt")), pa.bool_())))

    def task_ids(self) -> set[str]:
        return set(pc.struct_field(self._table["verifiers"], "task_id").to_pylist())

    def one_of_each_environment(self) -> list[Task]:
        """A task for each environment and set of arguments."""
        tasks = {(row["environment"], row["env_args"]): row for row in self._values("verifiers")}
        return [Task(**row) for row in tasks.values()]

    def fingerprint(self) -> str:
        """Of the tasks and their order, whichever files they came from."""
        digest = hashlib.sha256()
        for row in self._values("verifiers"):
            digest.update("\0".join([*(row[name] for name in TASK_FIELDS), ""]).encode())
        return digest.hexdigest()

    def _values(self, column: str) -> Iterator[Any]:
        for batch in self._table.select([column]).to_batches(4096):
            yield from batch[column].to_pylist()


class TaskLoader:
    """Shuffled batches, an epoch for each iteration. Its whole state is the number of batches drawn.

    An epoch leaves out the tasks that do not fill a batch; they differ from one epoch to the next.
    """

    def __init__(self, dataset: TaskDataset, batch_size: int, seed: int, endless: bool = False) -> None:
        """If `endless`, one iteration runs on through all the epochs."""
        self._dataset, self._batch_size, self._seed, self._endless = dataset, batch_size, seed, endless
        self.batches_drawn = 0

    def __len__(self) -> int:
        return len(self._dataset) // self._batch_size

    def __iter__(self) -> Iterator[list[Item]]:
        yield from self._rest_of_epoch()
        while self._endless:
            yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Iterator[list[Item]]:
        epoch, first = divmod(self.batches_drawn, len(self))
        # RandomState's stream is frozen across NumPy releases, so a resumed run keeps its order after an upgrade.
        order = numpy.random.RandomState([self._seed % 2**32, epoch]).permutation(len(self._dataset)).tolist()
        for start in range(first * self._batch_size, len(self) * self._batch_size, self._batch_size):
            self.batches_drawn += 1
            # A task drawn again in a later epoch is a new group, even within one step.
            yield [
                self._dataset[index] | {"uid": f"{epoch}.{index}"} for index in order[start : start + self._batch_size]
            ]

    def state_dict(self) -> dict[str, int]:
        return {"batches_drawn": self.batches_drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.batches_drawn = state["batches_drawn"]
