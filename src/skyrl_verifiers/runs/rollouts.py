"""`rollouts/`: every episode of a run, in a Parquet file for each step and phase."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_verifiers.dataset.schema import VERSION_KEY
from skyrl_verifiers.files import replacing
from skyrl_verifiers.rollout.records import Episode

FORMAT_VERSION = 1
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "phase": pa.string(),
        "data_source": pa.string(),
        "task_id": pa.string(),
        "group": pa.string(),
        "sample": pa.int64(),
        "seat": pa.string(),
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
    },
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)


def write_rollouts(folder: Path, step: int, phase: str, episodes: list[Episode]) -> None:
    folder.mkdir(exist_ok=True)
    rows = [{"step": step, "phase": phase, **row} for episode in episodes for row in _rows(episode)]
    with replacing(_path(folder, step, phase)) as temporary:
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), temporary, compression="zstd")


def read_rollouts(folder: Path, step: int, phase: str) -> list[dict[str, Any]]:
    path = _path(folder, step, phase)
    return pq.ParquetFile(path).read().to_pylist() if path.exists() else []


def _path(folder: Path, step: int, phase: str) -> Path:
    return folder / f"step-{step:06d}-{phase}.parquet"


def _rows(episode: Episode) -> Iterator[dict[str, Any]]:
    """One row, or one for each seat if there are several. A failed episode has no reward."""
    shared = {
        "data_source": episode.data_source,
        "task_id": episode.task.task_id,
        "group": episode.group,
        "sample": episode.sample,
        "seconds": episode.seconds,
        "retried": json.dumps([{"error": one.cause, "traceback": one.traceback} for one in episode.retried]),
    }
    if failure := episode.failure:
        yield shared | {
            "stop_reason": "error",
            "messages": json.dumps(failure.messages),
            "error": _valid_utf8(failure.cause),
            "traceback": failure.traceback and _valid_utf8(failure.traceback),
        }
    for trajectory in episode.trajectories:
        yield shared | {
            "seat": trajectory.seat,
            "reward": trajectory.reward,
            "stop_reason": trajectory.stop_reason,
            "num_turns": trajectory.num_turns,
            "num_tokens": trajectory.num_tokens,
            "metrics": json.dumps(trajectory.metrics),
            "messages": json.dumps(trajectory.messages),
        }


def _valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
