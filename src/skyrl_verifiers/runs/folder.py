"""A run is a folder. This module owns its layout."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import locked, making_folder, read_record, write_record, write_text

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.data = path / "data"
        """Tasks that were exported for this run alone."""
        self.logs = path / "logs"
        self.model = path / "model"
        self.best = path / "best"
        self.unfinished = path / ".model"
        """Weights that are being written or deleted."""
        self.rollouts = path / "rollouts"
        self.report = path / "report.html"
        self.metrics = path / "metrics.jsonl"
        self.warm_start = path / "warm_start"
        self.teacher = path / "teacher"
        self._start = path / "run.json"
        self._summary = path / "summary.json"

    @contextmanager
    def created(self) -> Iterator[None]:
        """Make and hold a new folder. If the run is refused or stopped before it trains, nothing is left."""
        with making_folder(self.path), self.held() as alone:
            if any(self.path.iterdir()):
                earlier = self._start.exists()
                fix = f", or continue it with `skyvf train --resume {self.path}`" if earlier else ""
                if not earlier and (self.logs / "trainer.log").exists():
                    fix = ", or delete it: its run failed before the first step"
                if not earlier and (kept := self._kept()):
                    fix = f". {kept}"
                raise UserError(f"The run folder {self.path} is not empty. Choose another run_dir{fix}.")
            try:
                yield
            except (UserError, KeyboardInterrupt) as error:
                if (self.metrics if isinstance(error, UserError) else self._start).exists():
                    raise
                if kept := self._kept():
                    if isinstance(error, UserError):
                        raise UserError(f"{error}\n{kept}.") from error
                elif alone:  # Without the lock, the files may be those of another run that began at the same time.
                    for entry in self.path.iterdir():
                        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                raise

    def _kept(self) -> str | None:
        """How to use what was costly to make, if the folder holds any such thing."""
        if (self.warm_start / "warm_start.json").exists():
            resume = f" Go on with `skyvf train --resume {self.path}`." if self._start.exists() else ""
            return (
                f"The warm-started model is kept.{resume} To train it in another run_dir, set "
                f"trainer.policy.model.path={self.warm_start} and warm_start.steps=0"
            )
        if any(self.teacher.glob("rollouts/*.parquet")):
            return (
                "The teacher's episodes are kept. To learn from them in another run_dir, set "
                f"warm_start.data={self.teacher} in place of the teacher"
            )
        return None

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Yields whether the file system could lock the folder."""
        with ExitStack() as stack:
            try:
                alone = stack.enter_context(locked(self.path, wait=False))
            except BlockingIOError as error:
                raise UserError(f"Another run is using {self.path}. Stop it, or choose another folder.") from error
            if not alone and self.status() == "running":
                raise UserError(
                    f"The run in {self.path} may still be going, and its file system has no locks to tell. If it has "
                    f"ended, delete {self._summary} and try again."
                )
            yield alone

    def in_use(self) -> bool:
        """Whether a run holds the folder. A process that was killed does not."""
        try:
            with locked(self.path, shared=True, wait=False):
                return False
        except BlockingIOError:
            return True

    def write_start(self, record: dict[str, Any]) -> None:
        """`run.json`: what a resumed run must agree with."""
        write_record(self._start, FORMAT_VERSION, record)

    def read_start(self) -> dict[str, Any]:
        if not self._start.is_file():
            raise UserError(
                f"{self.path} is not a run folder, as it has no run.json. Give the folder that a run printed."
            )
        return read_record(self._start, FORMAT_VERSION)

    def write_summary(self, record: dict[str, Any]) -> None:
        write_record(self._summary, FORMAT_VERSION, record)

    def status(self) -> str | None:
        return read_record(self._summary, FORMAT_VERSION).get("status") if self._summary.exists() else None

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(_line({"step": step, **metrics}))
            file.flush()
            os.fsync(file.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        if not self.metrics.exists():
            return []
        *lines, _ = self.metrics.read_text(encoding="utf-8").split("\n")
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except json.JSONDecodeError as error:
            raise UserError(
                f"{self.metrics} has a line that is not JSON. Restore the file, or delete that line."
            ) from error

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.metrics, "".join(map(_line, rows)))

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, since a resumed run does those steps again."""
        if self.metrics.exists():
            self.write_metrics([row for row in self.read_metrics() if row["step"] <= step])
        for file in self.rollouts.glob("*-*.parquet"):
            number = file.stem.split("-")[1]
            if number.isdigit() and int(number) > step:
                file.unlink()


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    return (
        json.dumps({key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}) + "\n"
    )
