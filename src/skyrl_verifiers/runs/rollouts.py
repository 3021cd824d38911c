"""`rollouts/`: every episode of a run, in a Parquet file for each step and phase."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_verifiers.data.schema import VERSION_KEY
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import replacing
from skyrl_verifiers.runs.images import images_beside, stored_messages
from skyrl_verifiers.secrets import Redactor
from skyrl_verifiers.types import Branch, Episode

FORMAT_VERSION = 1
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "phase": pa.string(),
        "data_source": pa.string(),
        "task_id": pa.string(),
        "group": pa.string(),
        "sample": pa.int64(),
        "seat": pa.string(),  # The agent's name.
        "reward": pa.float64(),
        "stop_reason": pa.string(),
        "num_turns": pa.int64(),
        "num_tokens": pa.int64(),
        "seconds": pa.float64(),
        "metrics": pa.string(),
        "messages": pa.string(),
        "error": pa.string(),
        "traceback": pa.string(),
        "retried": pa.string(),
        "reward_errors": pa.string(),
        "branches": pa.string(),
    },
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)
NAME = re.compile(r"step-(\d+)-(\w+)\.parquet")
# Small groups let a reader take a few long episodes without unpacking the rest.
ROW_GROUP_BYTES = 4 << 20


@dataclass(frozen=True, order=True)
class RolloutFile:
    step: int
    phase: str
    path: Path

    def rows(
        self, columns: list[str], wanted: Callable[[int], bool] | None = None
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Rows with their places, a few in memory at a time. A column that the file lacks is left out."""
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            if int((file.schema_arrow.metadata or {}).get(VERSION_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a later release of skyrl-verifiers. Upgrade to read it.")
            present, end = [name for name in columns if name in file.schema_arrow.names], 0
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                start, end = end, end + group.num_rows
                if wanted and not any(map(wanted, range(start, end))):
                    continue
                for batch in file.iter_batches(64 if wanted else 4096, [number], present, use_threads=False):
                    if wanted is None:
                        yield from enumerate(batch.to_pylist(), start)
                    else:
                        for place in filter(wanted, range(start, start + len(batch))):
                            yield place, batch.slice(place - start, 1).to_pylist()[0]
                    start += len(batch)


def list_rollouts(folder: Path) -> list[RolloutFile]:
    """In the order of their steps. A file that is still being written has another name."""
    names = (NAME.fullmatch(path.name) for path in folder.glob("*.parquet"))
    return sorted(RolloutFile(int(name[1]), name[2], folder / name[0]) for name in names if name)


def write_rollouts(folder: Path, step: int, phase: str, episodes: list[Episode]) -> None:
    folder.mkdir(exist_ok=True)
    redactor, images = Redactor(), images_beside(folder)
    rows = [{"step": step, "phase": phase, **row} for episode in episodes for row in _rows(episode, redactor, images)]
    table = pa.Table.from_pylist(rows, SCHEMA)
    group_rows = max(1, len(rows) * ROW_GROUP_BYTES // max(table.nbytes, 1))
    with replacing(_path(folder, step, phase)) as temporary:
        pq.write_table(table, temporary, row_group_size=group_rows, compression="zstd")


def read_rollouts(folder: Path, step: int, phase: str) -> list[dict[str, Any]]:
    path = _path(folder, step, phase)
    return pq.ParquetFile(path).read().to_pylist() if path.exists() else []


def task_of(row: dict[str, Any]) -> tuple[str, str, str]:
    """What two episodes must share to be compared: the environment, the task and the agent."""
    return row["data_source"], row["task_id"], row["seat"] or ""


def branches_of(row: dict[str, Any]) -> list[Branch]:
    messages = json.loads(row["messages"])
    if stored := json.loads(row.get("branches") or "[]"):
        return [Branch(**one | {"messages": one["messages"] or messages}) for one in stored]
    # A file without that column has neither tools nor earlier branches. Any example replies come before the policy's.
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return [Branch(messages, None, replies[-row["num_turns"] :])]


def _path(folder: Path, step: int, phase: str) -> Path:
    return folder / f"step-{step:06d}-{phase}.parquet"


def _rows(episode: Episode, redactor: Redactor, images: Path) -> Iterator[dict[str, Any]]:
    """One row, or one for each agent if there are several. A failed episode has no reward."""

    def as_json(value: object) -> str:
        return json.dumps(redactor.tree(value))

    def as_text(text: str) -> str:
        return redactor(text).encode(errors="backslashreplace").decode()

    shared = {
        "data_source": episode.data_source,
        "task_id": episode.task.task_id,
        "group": episode.group,
        "sample": episode.sample,
        "seconds": episode.seconds,
        "retried": as_json([{"error": one.cause, "traceback": one.traceback} for one in episode.retried]),
    }
    if failure := episode.failure:
        yield shared | {
            "stop_reason": "error",
            "messages": as_json(stored_messages(failure.messages, images)),
            "error": as_text(failure.cause),
            "traceback": failure.traceback and as_text(failure.traceback),
        }
    for trajectory in episode.trajectories:
        yield shared | {
            "seat": trajectory.agent,
            "reward": trajectory.reward,
            "stop_reason": trajectory.stop_reason,
            "num_turns": trajectory.num_turns,
            "num_tokens": trajectory.num_tokens,
            "metrics": json.dumps(trajectory.metrics),
            "messages": as_json(stored_messages(trajectory.messages, images)),
            "reward_errors": as_json(trajectory.reward_errors),
            # The last one's messages have a column of their own.
            "branches": as_json(
                [
                    vars(one)
                    | {"messages": None if one is trajectory.branches[-1] else stored_messages(one.messages, images)}
                    for one in trajectory.branches
                ]
            ),
        }
