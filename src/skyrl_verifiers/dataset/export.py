"""Export an environment's tasks to `train.parquet`, `validation.parquet` and `manifest.json`."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from skyrl_verifiers.dataset.holdout import CAP, Excluding, HoldOut
from skyrl_verifiers.dataset.manifest import MANIFEST_FILE, Manifest, input_hashes, write_manifest
from skyrl_verifiers.dataset.request import ALL, ExportRequest
from skyrl_verifiers.dataset.schema import TRAIN_FILE, VALIDATION_FILE, ExportedTask, write_tasks
from skyrl_verifiers.dataset.splits import EvaluationOnly, Split, check_trainable, evaluation_dataset, plan_splits
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, locked, making_folder, sha256
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.store.environment import Environment, SplitArgument
from skyrl_verifiers.store.ids import data_name
from skyrl_verifiers.store.process import Inspection, inspecting

# What "all" means for an endless taskset.
ENDLESS_TRAIN = 4096
# Stops an endless taskset that does not say so.
MOST_TASKS = 10_000_000
STAGING = ".export"


@dataclass(frozen=True)
class Stream:
    tasks: Iterator[ExportedTask]
    endless: bool
    part: str | None
    parts: list[str]

    def limit(self, wanted: int, if_endless: int) -> int:
        return if_endless if wanted == ALL and self.endless else wanted


def default_data_dir(env_id: str, name: str) -> Path:
    return absolute("~/data") / data_name(env_id, name)


def export(
    environment: Environment, request: ExportRequest, folder: Path, reporter: Reporter, validation_only: bool = False
) -> Manifest:
    """Everything is written aside first, so a failure leaves `folder` as it was.

    With `validation_only`, the environment need not have training tasks, and none may be written.
    """
    with making_folder(folder), locked(folder):
        staging = folder / STAGING
        shutil.rmtree(staging, ignore_errors=True)  # Left by an export that was killed.
        staging.mkdir()
        try:
            with reporter.progress(f"Exporting {environment.name}") as advance:
                manifest = _Export(environment, request, staging, reporter, advance).write(validation_only)
            # The manifest moves last. Training checks the files against it, so it would notice a torn export.
            for name in (VALIDATION_FILE, TRAIN_FILE, MANIFEST_FILE):
                if (staging / name).exists():
                    (staging / name).replace(folder / name)
                else:
                    (folder / name).unlink(missing_ok=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return manifest


class _Export:
    def __init__(
        self, environment: Environment, request: ExportRequest, folder: Path, reporter: Reporter, advance: Callable
    ) -> None:
        self._environment, self._request, self._folder = environment, request, folder
        self._reporter, self._advance = reporter, advance
        self._files: dict[str, dict[str, Any]] = {}
        self._held_out: set[str] = set()
        self._held_out_unseeded: set[str] = set()
        self._lookalikes = 0

    def write(self, validation_only: bool) -> Manifest:
        environment = self._environment
        fingerprint, inputs = environment.fingerprint(), input_hashes(self._request.env_args)
        try:
            splits = self._write_splits(validation_only)
        except EvaluationOnly as error:
            if not validation_only:
                raise
            self._write_validation(error.split)
            splits = {"method": "separate", "train": None, "validation": error.split.name, "overlap": 0}
        described = {key: getattr(environment, key) for key in ("id", "name", "version", "api", "verifiers")}
        manifest = Manifest(described | {"fingerprint": fingerprint}, self._request, splits, self._files, inputs)
        write_manifest(self._folder, manifest)
        return manifest

    def _write_splits(self, validation_only: bool) -> dict[str, Any]:
        request, overlap = self._request, 0
        with inspecting(self._environment) as worker:
            argument = worker.description["split"]
            train, validation = plan_splits(argument and SplitArgument(**argument), request)
            stream = self._stream(worker, train)
            check_trainable(train, stream.part, stream.parts)
            validation = validation or evaluation_dataset(train, stream.part, stream.parts, request)
            method = "separate" if validation else "hold_out" if request.num_eval else "train_only"
            if validation:
                self._write_validation(validation)
            if not (validation and validation_only):
                overlap = self._write_train(stream, train, hold_out=method == "hold_out")
        if request.seed and method != "hold_out":
            self._reporter.note(
                "--seed does nothing here, as no tasks are held out. Give the environment its own seed."
            )
        if overlap:
            self._reporter.note(f"Left out {overlap} training task(s) with the same content as a validation task.")
        if self._lookalikes:
            self._reporter.warn(
                f"{self._lookalikes} training task(s) differ from a validation task only by a random seed. Different "
                "seeds can give the same puzzle, so the held-out reward may count puzzles that were trained on."
            )
        return {"method": method, "train": train.name, "validation": validation and validation.name, "overlap": overlap}

    def _write_validation(self, split: Split) -> None:
        with inspecting(self._environment) as worker:
            stream = self._stream(worker, split)
            wanted = stream.limit(self._request.num_eval, CAP)
            tasks = _first(stream.tasks, wanted)
            count = self._write(VALIDATION_FILE, map(self._hold_out, tasks), split)
        if count == 0:
            raise UserError(f"The split '{split.name}' has no tasks. Choose another with --eval-split.")
        if count < wanted:
            self._reporter.note(f"There are only {count} validation tasks, not the {wanted} asked for.")

    def _hold_out(self, task: ExportedTask) -> ExportedTask:
        self._held_out.add(task.task_id)
        self._held_out_unseeded.add(task.unseeded_id)
        return task

    def _count_lookalike(self, task: ExportedTask) -> ExportedTask:
        self._lookalikes += task.unseeded_id in self._held_out_unseeded
        return task

    def _write_train(self, stream: Stream, split: Split, hold_out: bool) -> int:
        """Write the training file, and return how many tasks were left out for repeating a validation task."""
        request = self._request
        with ExitStack() as stack:
            num_train = stream.limit(request.num_train, ENDLESS_TRAIN)
            if num_train != request.num_train:
                self._reporter.note(f"The taskset is endless. Taking {num_train} tasks; --num-train changes that.")
            tasks = stream.tasks
            if hold_out:
                spool = stack.enter_context(tempfile.TemporaryFile("w+", dir=self._folder, encoding="utf-8"))
                chosen = HoldOut(tasks, spool, num_train, request.num_eval, request.seed)
                self._write(VALIDATION_FILE, map(self._hold_out, chosen.validation()), split)
                tasks = chosen.candidates()
            remaining = Excluding(tasks, self._held_out, stream.endless)
            count = self._write(TRAIN_FILE, map(self._count_lookalike, _first(remaining, num_train)), split)
        if count == 0:
            if remaining.left_out:
                raise UserError(
                    f"Every training task is also a validation task. Pass --eval-split {split.name or 'train'} to "
                    "hold tasks out of it instead, or pass --num-eval 0.",
                    "split_overlap",
                )
            raise UserError("The environment has no training tasks. Check its arguments.", "no_tasks")
        if count < num_train:
            self._reporter.note(f"There are only {count} training tasks, not the {num_train} asked for.")
        # Each held-out task passes by once, which is no overlap.
        return max(0, remaining.left_out - (len(self._held_out) if hold_out else 0))

    def _write(self, name: str, tasks: Iterable[ExportedTask], split: Split) -> int:
        path = self._folder / name
        count = write_tasks(path, tasks, self._environment.id, self._environment.name, split.args)
        self._files[name] = {"rows": count, "sha256": sha256(path)}
        return count

    def _stream(self, worker: Inspection, split: Split) -> Stream:
        def tasks(answers: Iterator[dict[str, Any]]) -> Iterator[ExportedTask]:
            for count, answer in enumerate(answers):
                if count == MOST_TASKS:
                    raise UserError(f"The environment has over {MOST_TASKS:,} tasks. Take fewer with --num-train.")
                self._advance()
                yield ExportedTask(**answer)

        header, answers = worker.tasks(split.args, list(split.parts))
        return Stream(tasks(answers), **header)


def _first(tasks: Iterable[ExportedTask], count: int) -> Iterator[ExportedTask]:
    return islice(tasks, None if count == ALL else count)
