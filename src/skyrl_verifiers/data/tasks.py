"""The tasks of a run, as rows for SkyRL's trainer."""

import hashlib
import itertools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_verifiers.config.mix import Member
from skyrl_verifiers.data.original import OriginalRows, is_original
from skyrl_verifiers.data.schema import SCHEMA, TASK_FIELDS, ExportedTask, as_tasks, exported_tasks, read_table
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.images import LABEL
from skyrl_verifiers.types import Message, Task
from skyrl_verifiers.worker.tasks import PLAIN_ROW

BATCH_ROWS = 4096
# An environment and its arguments.
Export = tuple[str, str]


class ItemExtras(TypedDict):
    data_source: str
    verifiers: dict[str, str]
    """The fields of a `Task`."""


class Item(TypedDict):
    """One task, in the form in which SkyRL's trainer takes it."""

    prompt: list[Message]
    env_class: str
    env_extras: ItemExtras
    uid: str


def task_of(item: Item) -> Task:
    return Task(**item["env_extras"]["verifiers"])


@dataclass(frozen=True)
class Share:
    """One environment of a mix."""

    name: str
    size: int
    weight: float


@dataclass(frozen=True, eq=False)
class TaskDataset:
    """SkyRL's own `PromptDataset` starts eight processes and writes a cache."""

    table: pa.Table
    shares: tuple[Share, ...] = ()
    """If this is a mix: its environments, whose rows follow one another in this order."""
    original_ids: frozenset[str] = frozenset()
    """The tasks that came from files of SkyRL's own integration."""

    @classmethod
    def read(cls, paths: list[str], env_id: str | None = None, args: dict[str, Any] | None = None) -> "TaskDataset":
        """`env_id` and `args` are for files of SkyRL's own integration, which record neither."""
        tables, converted, original = [SCHEMA.empty_table()], set(), OriginalRows(Store(), env_id, args)
        for path in map(Path, paths):
            table = read_table(path)
            if is_original(_task_fields(table)):
                table = pa.Table.from_pylist(list(map(original.convert, table.to_pylist())), SCHEMA)
                converted |= cls(table).task_ids()
            tables.append(as_tasks(table, path))
        return cls(pa.concat_tables(tables), original_ids=frozenset(converted))

    @classmethod
    def mix(cls, parts: list[tuple[Member, "TaskDataset"]]) -> "TaskDataset":
        """Each part's rows take its member's name, so that their metrics are kept apart."""
        column = SCHEMA.names.index("data_source")
        tables = [
            part.table.set_column(column, "data_source", pa.repeat(f"verifiers/{member.name}", len(part)))
            for member, part in parts
        ]
        shares = tuple(Share(member.name, len(part), member.weight) for member, part in parts)
        return cls(pa.concat_tables(tables), shares, frozenset().union(*(part.original_ids for _, part in parts)))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Item:
        (row,) = self.table.slice(index, 1).to_pylist()
        return {"prompt": row.pop("prompt"), "env_class": row.pop("env_class"), "env_extras": row, "uid": str(index)}

    def collate_fn(self, items: list[Item]) -> list[Item]:
        return items

    def where_prompt(self, fits: Callable[[list[Message]], bool]) -> "TaskDataset":
        return self.where(list(map(fits, self._values("prompt"))))

    def without(self, task_ids: Container[str]) -> "TaskDataset":
        return self.where([task_id not in task_ids for task_id in self.ordered_ids()])

    def task_ids(self) -> set[str]:
        return set(self.ordered_ids())

    def ordered_ids(self) -> list[str]:
        return pc.struct_field(self.table["verifiers"], "task_id").to_pylist()

    def tasks(self) -> Iterator[Task]:
        return (Task(**row) for row in self._values("verifiers"))

    def prompts(self) -> Iterator[list[Message]]:
        return self._values("prompt")

    def are_plain(self) -> list[bool]:
        """For each task, whether it is for the completions API. The payload's first field says so."""
        return pc.starts_with(pc.struct_field(self.table["verifiers"], "payload"), f'{{"{PLAIN_ROW}"').to_pylist()

    def has_images(self) -> bool:
        """Whether a prompt has one."""
        texts = pc.struct_field(pc.list_flatten(self.table["prompt"]), "content")
        return bool(pc.any(pc.match_substring_regex(texts, LABEL.pattern)).as_py())

    def exported(self) -> Iterator[ExportedTask]:
        return exported_tasks(self.table.to_batches(BATCH_ROWS))

    def by_export(self) -> Iterator[tuple[Export, "TaskDataset"]]:
        """The tasks of each environment and set of arguments, under those two."""
        environments, args = (pc.struct_field(self.table["verifiers"], name) for name in ("environment", "env_args"))
        for task in self.one_of_each_environment():
            own = pc.and_(pc.equal(environments, task.environment), pc.equal(args, task.env_args))
            yield (task.environment, task.env_args), TaskDataset(self.table.filter(own))

    def one_of_each_environment(self) -> list[Task]:
        """A task for each environment and set of arguments."""
        keys = {name: pc.struct_field(self.table["verifiers"], name) for name in ("environment", "env_args")}
        numbered = pa.table({**keys, "row": pa.array(range(len(self)), pa.int64())})
        firsts = numbered.group_by(list(keys), use_threads=False).aggregate([("row", "min")])["row_min"].to_pylist()
        return [Task(**self.table["verifiers"][row].as_py()) for row in firsts]

    def num_sources(self) -> int:
        return pc.count_distinct(self.table["data_source"]).as_py()

    def fingerprint(self) -> str:
        """Of the tasks and their order, whichever files they came from."""
        digest = hashlib.sha256()
        for row in self._values("verifiers"):
            digest.update("\0".join([*(row[name] for name in TASK_FIELDS), ""]).encode())
        return digest.hexdigest()

    def where(self, kept: list[bool]) -> "TaskDataset":
        flags = iter(kept)
        shares = tuple(replace(share, size=sum(itertools.islice(flags, share.size))) for share in self.shares)
        return replace(self, table=self.table.filter(pa.array(kept, pa.bool_())), shares=shares)

    def _values(self, column: str) -> Iterator[Any]:
        for batch in self.table.select([column]).to_batches(BATCH_ROWS):
            yield from batch[column].to_pylist()


def _task_fields(table: pa.Table) -> list[str]:
    struct = "verifiers" in table.column_names and pa.types.is_struct(table["verifiers"].type)
    return [field.name for field in table["verifiers"].type] if struct else []
