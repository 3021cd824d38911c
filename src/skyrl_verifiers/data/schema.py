"""The Parquet files of tasks. Free-form values are JSON text, so one plain schema fits every environment."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_verifiers.errors import UserError

FORMAT_VERSION = 1
VERSION_KEY = b"skyrl_verifiers.format_version"

TASK_FIELDS = ("environment", "env_args", "task_id", "payload")
SCHEMA = pa.schema(
    {
        "data_source": pa.string(),
        "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "env_class": pa.string(),
        "verifiers": pa.struct(dict.fromkeys(TASK_FIELDS, pa.string())),
    },
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)

FIX = "Make it with `skyvf prepare ENV_ID`."
ROW_GROUP_ROWS, ROW_GROUP_CHARACTERS = 4096, 16 << 20


@dataclass(frozen=True)
class ExportedTask:
    prompt: list[dict[str, str]]
    task_id: str
    payload: str


def task_row(task: ExportedTask, env_id: str, name: str, env_args: str) -> dict[str, Any]:
    fields = {"environment": env_id, "env_args": env_args, "task_id": task.task_id, "payload": task.payload}
    return {"data_source": f"verifiers/{name}", "prompt": task.prompt, "env_class": name, "verifiers": fields}


def args_text(args: dict[str, Any]) -> str:
    return json.dumps(args, sort_keys=True)


def write_tasks(path: Path, tasks: Iterable[ExportedTask], env_id: str, name: str, args: dict[str, Any]) -> int:
    """Write a row group at a time, and return the number of rows."""
    env_args = args_text(args)
    rows: list[dict[str, Any]] = []
    count = characters = 0
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        for task in tasks:
            rows.append(task_row(task, env_id, name, env_args))
            count += 1
            characters += len(task.payload)
            if len(rows) == ROW_GROUP_ROWS or characters > ROW_GROUP_CHARACTERS:
                writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                rows, characters = [], 0
        if rows:
            writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
    return count


def exported_tasks(batches: Iterable[pa.RecordBatch]) -> Iterator[ExportedTask]:
    for batch in batches:
        columns = batch["prompt"], batch["verifiers"].field("task_id"), batch["verifiers"].field("payload")
        yield from map(ExportedTask, *(column.to_pylist() for column in columns))


def read_tasks(path: Path) -> Iterator[ExportedTask]:
    """What `write_tasks` wrote, a row group at a time."""
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield from exported_tasks(file.read_row_group(group).to_batches())


def read_table(path: Path) -> pa.Table:
    if not path.is_file():
        problem = "is a folder, not a Parquet file" if path.is_dir() else "does not exist"
        raise UserError(f"The data file {path} {problem}. Check the path, or make it with `skyvf prepare ENV_ID`.")
    try:
        table = pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). {FIX}") from error
    if int((table.schema.metadata or {}).get(VERSION_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a later release of skyrl-verifiers. Upgrade to read it.")
    return table


def as_tasks(table: pa.Table, path: Path) -> pa.Table:
    """The table in our schema, also if another tool has rewritten its file with more columns or wider types."""
    try:
        table = table.select(SCHEMA.names).cast(SCHEMA)
        whole = all(column.null_count == 0 for column in table.flatten().columns)
    except (KeyError, pa.ArrowException):
        whole = False
    if not whole:
        raise UserError(
            f"{path} does not hold Verifiers tasks: each row needs {', '.join(SCHEMA.names)}, and the last needs "
            f"{', '.join(TASK_FIELDS)}. {FIX}"
        )
    return table
