"""`warm_start.json`: what a run's warm start did. It is written last, so it also says that the model is whole."""

from typing import Any

from skyrl_verifiers.files import read_record, write_record
from skyrl_verifiers.runs.folder import RunFolder

RECORD_FILE, FORMAT_VERSION = "warm_start.json", 1


def write_warm_start(run: RunFolder, record: dict[str, Any], task_ids: set[str]) -> None:
    write_record(run.warm_start / RECORD_FILE, FORMAT_VERSION, record | {"task_ids": sorted(task_ids)})


def imitated_tasks(run: RunFolder) -> set[str]:
    path = run.warm_start / RECORD_FILE
    return set(read_record(path, FORMAT_VERSION).get("task_ids", ())) if path.is_file() else set()
