"""Export an environment's tasks to `train.parquet`, `validation.parquet` and `manifest.json`."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.export import ALL, ExportRequest
from skyrl_verifiers.data.folder import Manifest, replacing_export, write_manifest
from skyrl_verifiers.data.holdout import CAP, Excluding, HoldOut, Spool
from skyrl_verifiers.data.identity import Identity, count_overlap, identify
from skyrl_verifiers.data.schema import ExportedTask, read_tasks, write_tasks
from skyrl_verifiers.data.splits import (
    EvaluationByDefault,
    EvaluationOnly,
    Split,
    check_trainable,
    evaluation_dataset,
    plan_splits,
)
from skyrl_verifiers.data.staleness import input_digests
from skyrl_verifiers.data.table_files import plain_mistakes
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.process import Inspection, WorkerError, inspecting
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import sha256
from skyrl_verifiers.images import labelled
from skyrl_verifiers.names import TRAIN_FILE, VALIDATION_FILE, table_name, table_of
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.keys import check_no_keys

# What "all" means for an endless taskset.
ENDLESS_TRAIN = 4096
# Stops an endless taskset that does not say so.
MOST_TASKS = 10_000_000
# By the flaw of the error, why a split that loads is none to train on.
UNTRAINABLE = {"split_overlap": "It gave only the evaluation tasks", "no_tasks": "It gave no tasks"}


@dataclass(frozen=True)
class SpooledTasks:
    """A split's tasks as a worker gives them, and what it says about them."""

    spool: Spool
    endless: bool
    part: str | None
    parts: list[str]
    single_turn: bool = False
    """Whether the model is known to see nothing but a task's prompt."""

    def limit(self, wanted: int, if_endless: int) -> int:
        return if_endless if wanted == ALL and self.endless else wanted


def export(
    environment: Environment, request: ExportRequest, folder: Path, reporter: Reporter, validation_only: bool = False
) -> Manifest:
    """Everything is written aside first, so a failure leaves `folder` as it was.

    With `validation_only`, the environment need not have training tasks, and none may be written.
    """
    check_no_keys(request.env_args)
    with (
        plain_mistakes(environment.id),
        replacing_export(folder, reporter) as staging,
        ExitStack() as spools,
        reporter.progress(f"Exporting {_source_name(environment, request)}") as advance,
    ):
        return _Exporter(environment, request, staging, spools, reporter, advance).write(validation_only)


def _source_name(environment: Environment, request: ExportRequest) -> str:
    return table_name(environment.id, request.env_args) or environment.name


@dataclass
class _Exporter:
    environment: Environment
    request: ExportRequest
    folder: Path
    spools: ExitStack
    reporter: Reporter
    advance: Callable[[], None]
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    single_turn: bool | None = None

    def write(self, validation_only: bool) -> Manifest:
        environment = self.environment
        fingerprint, inputs = environment.fingerprint(), input_digests(environment, self.request.env_args)
        try:
            splits = self._write_splits(validation_only)
        except EvaluationOnly as error:
            if validation_only:
                self._write_validation(error.split)
                splits = {"method": "separate", "train": None, "validation": error.split.name, "overlap": 0}
            elif isinstance(error, EvaluationByDefault) and not error.lists_others:
                splits = self._look_for_training(error)
            elif isinstance(error, EvaluationByDefault) or self.request.train_split or self.request.eval_split:
                raise
            else:
                splits = self._split_evaluation(error.split)
        if self.files.keys() == {TRAIN_FILE, VALIDATION_FILE}:
            alike = count_overlap(read_tasks(self.folder / TRAIN_FILE), read_tasks(self.folder / VALIDATION_FILE))
            if text := alike.about_prompts():
                self.reporter.note(text)
        described = {key: getattr(environment, key) for key in ("id", "name", "version", "api", "verifiers")}
        described["fingerprint"] = fingerprint
        manifest = Manifest(described, self.request, splits, self.files, inputs, self.single_turn)
        write_manifest(self.folder, manifest)
        if text := manifest.about_splits():
            self.reporter.warn(text)
        return manifest

    def _write_splits(self, validation_only: bool) -> dict[str, Any]:
        request, overlap = self.request, 0
        if table_of(self.environment.id, request.env_args) and request.env_args.get("validation"):
            # Only now does it have this split, so its argument cannot list it.
            request = replace(request, eval_split=request.eval_split or "validation")
        with inspecting(self.environment, args=request.env_args) as worker:
            train, validation = plan_splits(worker.description.split, request)
            stream = self._stream(worker, train)
            self.single_turn = stream.single_turn
            check_trainable(train, stream.part, stream.parts)
            validation = validation or evaluation_dataset(train, stream.part, stream.parts, request)
            method = "separate" if validation else "hold_out" if request.num_eval else "train_only"
            separate = self._write_validation(validation) if validation else None
            if not (validation and validation_only):
                overlap = self._write_train(stream, train, separate)
        return self._noted(method, train, validation, overlap)

    def _look_for_training(self, error: EvaluationByDefault) -> dict[str, Any]:
        """It may ignore a split's name. So all its evaluation tasks are kept out, however few are written."""
        request, split, tried = self.request, error.split, ""
        with inspecting(self.environment, args=split.args) as worker:
            evaluation = self._stream(worker, split)
            wanted = evaluation.limit(request.num_eval, CAP)
            evaluation.spool.keep(max(wanted, CAP) if evaluation.endless else ALL)
        for place, train in error.candidates(request.env_args, evaluation.parts).items():
            try:
                with inspecting(self.environment, args=train.args) as worker:
                    stream = self._stream(worker, train)
                    overlap = self._write_train(stream, train, evaluation.spool)
            except UserError as failure:
                cause = failure.cause if isinstance(failure, WorkerError) else UNTRAINABLE.get(failure.flaw or "")
                if cause is None:
                    raise
                tried += f"\nTraining tasks were looked for in {place}. {cause.rstrip('.')}."
                continue
            if tried:
                self.reporter.warn(f"Training takes {place}.{tried}")
            self.single_turn = stream.single_turn
            if not request.num_eval:
                return self._noted("train_only", train, None, overlap)
            self._write_kept(evaluation.spool, split, wanted)
            return self._noted("separate", train, split, overlap)
        if request.eval_split:  # The split that was asked for cannot be had.
            raise UserError(f"{error}{tried}", error.flaw)
        return {**self._split_evaluation(split), "tried": tried}

    def _noted(self, method: str, train: Split, validation: Split | None, overlap: int) -> dict[str, Any]:
        if self.request.seed and method != "hold_out":
            self.reporter.note("--seed does nothing here, as no tasks are held out. Give the environment its own seed.")
        if overlap:
            self.reporter.note(f"Left out {count(overlap, 'training task')} for repeating a validation task.")
        return {"method": method, "train": train.name, "validation": validation and validation.name, "overlap": overlap}

    def _split_evaluation(self, split: Split) -> dict[str, Any]:
        with inspecting(self.environment, args=split.args) as worker:
            stream = self._stream(worker, split)
            self.single_turn = stream.single_turn
            overlap = self._write_train(stream, split, None)
        method = "hold_out" if self.request.num_eval else "train_only"
        return {"method": method, "train": split.name, "validation": None, "overlap": overlap, "evaluation_only": True}

    def _write_validation(self, split: Split) -> Spool:
        with inspecting(self.environment, args=split.args) as worker:
            stream = self._stream(worker, split)
            wanted = stream.limit(self.request.num_eval, CAP)
            stream.spool.keep(wanted)
        self._write_kept(stream.spool, split, wanted)
        return stream.spool

    def _write_kept(self, spool: Spool, split: Split, wanted: int) -> None:
        if not self._write(VALIDATION_FILE, islice(spool.kept(), None if wanted == ALL else wanted), split, wanted):
            raise UserError(f"The split '{split.name}' has no tasks. Choose another with --eval-split.")

    def _write_train(self, stream: SpooledTasks, split: Split, separate: Spool | None) -> int:
        """Write the training file, and return how many tasks were left out for repeating a validation task."""
        request, spool = self.request, stream.spool
        wanted = stream.limit(request.num_train, ENDLESS_TRAIN)
        if wanted != request.num_train:
            self.reporter.note(f"The taskset is endless. Taking {wanted} tasks; --num-train changes that.")
        identity, held_out, moved = Identity({}), frozenset[str](), 0
        if separate:
            spool.keep(wanted)
            identity = identify(lambda: chain(spool.kept(), separate.kept()), stream.single_turn)
            held_out = frozenset(map(identity.key, separate.kept()))
        elif request.num_eval:
            chosen = HoldOut(spool, wanted, request.num_eval, request.seed, stream.single_turn)
            identity, held_out = chosen.identity, chosen.held_out
            moved = self._write(VALIDATION_FILE, chosen.validation(), split)
        remaining = Excluding(spool.everything(), identity, held_out, stream.endless)
        rows = self._write(TRAIN_FILE, islice(remaining, None if wanted == ALL else wanted), split, wanted)
        if rows == 0 and remaining.left_out:
            raise UserError(
                f"Every training task is also a validation task, or has the prompt of one. Pass --eval-split "
                f"{split.name or 'train'} to hold tasks out of it instead, or pass --num-eval 0.",
                "split_overlap",
            )
        if rows == 0:
            raise UserError("The environment has no training tasks. Check its arguments.", "no_tasks")
        # A task that was moved to validation passes by once, which is no overlap.
        return max(0, remaining.left_out - moved)

    def _write(self, name: str, tasks: Iterable[ExportedTask], split: Split, wanted: int = ALL) -> int:
        path = self.folder / name
        rows = write_tasks(path, tasks, self.environment.id, _source_name(self.environment, self.request), split.args)
        self.files[name] = {"rows": rows, "sha256": sha256(path)}
        if 0 < rows < wanted:
            noun = "training task" if name == TRAIN_FILE else "validation task"
            self.reporter.note(f"The environment has only {count(rows, noun)}, not the {wanted} asked for.")
        return rows

    def _stream(self, worker: Inspection, split: Split) -> SpooledTasks:
        header, answers = worker.tasks(split.args, list(split.parts))

        def tasks() -> Iterator[ExportedTask]:
            for number, answer in enumerate(answers):
                if number == MOST_TASKS:
                    raise UserError(f"The environment has over {MOST_TASKS:,} tasks. Take fewer with --num-train.")
                self.advance()
                yield ExportedTask(labelled(answer["prompt"]), answer["task_id"], answer["payload"])

        file = tempfile.TemporaryFile("w+", dir=self.folder, encoding="utf-8")  # noqa: SIM115 - closed by the stack
        return SpooledTasks(Spool(tasks(), self.spools.enter_context(file)), **header)
