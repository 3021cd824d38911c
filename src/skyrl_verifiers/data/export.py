"""Export an environment's tasks to `train.parquet`, `validation.parquet` and `manifest.json`."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.export import ALL, ExportRequest
from skyrl_verifiers.data.folder import Manifest, replacing_export, write_manifest
from skyrl_verifiers.data.holdout import CAP, Excluding, HoldOut, Spool
from skyrl_verifiers.data.identity import Identity, Overlap, identify, prompt_hash
from skyrl_verifiers.data.schema import ExportedTask, write_tasks
from skyrl_verifiers.data.splits import EvaluationOnly, Split, check_trainable, evaluation_dataset, plan_splits
from skyrl_verifiers.data.staleness import input_digests
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.process import Inspection, inspecting
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import sha256
from skyrl_verifiers.names import TRAIN_FILE, VALIDATION_FILE
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.worker.keys import check_no_keys

# What "all" means for an endless taskset.
ENDLESS_TRAIN = 4096
# Stops an endless taskset that does not say so.
MOST_TASKS = 10_000_000


@dataclass(frozen=True)
class Stream:
    tasks: Iterator[ExportedTask]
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
        replacing_export(folder, reporter) as staging,
        ExitStack() as spools,
        reporter.progress(f"Exporting {environment.name}") as advance,
    ):
        return _Export(environment, request, staging, spools, reporter, advance).write(validation_only)


class _Export:
    def __init__(
        self,
        environment: Environment,
        request: ExportRequest,
        folder: Path,
        spools: ExitStack,
        reporter: Reporter,
        advance: Callable,
    ) -> None:
        self._environment, self._request, self._folder, self._spools = environment, request, folder, spools
        self._reporter, self._advance = reporter, advance
        self._files: dict[str, dict[str, Any]] = {}
        self._single_turn: bool | None = None
        # How many validation tasks have each prompt and each unseeded id that no training task has had yet.
        self._prompts: Counter[str] = Counter()
        self._unseeded: Counter[str] = Counter()

    def write(self, validation_only: bool) -> Manifest:
        environment = self._environment
        fingerprint, inputs = environment.fingerprint(), input_digests(environment, self._request.env_args)
        try:
            splits = self._write_splits(validation_only)
        except EvaluationOnly as error:
            if not validation_only:
                raise
            self._write_validation(error.split)
            splits = {"method": "separate", "train": None, "validation": error.split.name, "overlap": 0}
        described = {key: getattr(environment, key) for key in ("id", "name", "version", "api", "verifiers")}
        described["fingerprint"] = fingerprint
        manifest = Manifest(described, self._request, splits, self._files, inputs, self._single_turn)
        write_manifest(self._folder, manifest)
        return manifest

    def _write_splits(self, validation_only: bool) -> dict[str, Any]:
        request, overlap = self._request, 0
        with inspecting(self._environment, args=request.env_args) as worker:
            train, validation = plan_splits(worker.description.split, request)
            stream = self._stream(worker, train)
            self._single_turn = stream.single_turn
            check_trainable(train, stream.part, stream.parts)
            validation = validation or evaluation_dataset(train, stream.part, stream.parts, request)
            method = "separate" if validation else "hold_out" if request.num_eval else "train_only"
            separate = self._write_validation(validation) if validation else None
            if not (validation and validation_only):
                overlap = self._write_train(stream, train, separate)
        if request.seed and method != "hold_out":
            self._reporter.note(
                "--seed does nothing here, as no tasks are held out. Give the environment its own seed."
            )
        if overlap:
            self._reporter.note(f"Left out {overlap} training task(s) that repeat a validation task.")
        self._say_what_is_alike()
        return {"method": method, "train": train.name, "validation": validation and validation.name, "overlap": overlap}

    def _say_what_is_alike(self) -> None:
        count = self._files.get(VALIDATION_FILE, {}).get("rows", 0)
        if text := Overlap(count, count - self._prompts.total(), count - self._unseeded.total()).about_prompts():
            self._reporter.note(text)

    def _write_validation(self, split: Split) -> Spool:
        with inspecting(self._environment, args=split.args) as worker:
            stream = self._stream(worker, split)
            wanted = stream.limit(self._request.num_eval, CAP)
            spool = self._spool(stream)
            spool.keep(wanted)
        count = self._write(VALIDATION_FILE, map(self._held_out, spool.kept()), split)
        if count == 0:
            raise UserError(f"The split '{split.name}' has no tasks. Choose another with --eval-split.")
        if count < wanted:
            self._reporter.note(f"There are only {count} validation tasks, not the {wanted} asked for.")
        return spool

    def _held_out(self, task: ExportedTask) -> ExportedTask:
        self._prompts[prompt_hash(task.prompt)] += 1
        self._unseeded[task.unseeded_id] += 1
        return task

    def _trained_on(self, task: ExportedTask) -> ExportedTask:
        del self._prompts[prompt_hash(task.prompt)], self._unseeded[task.unseeded_id]
        return task

    def _write_train(self, stream: Stream, split: Split, separate: Spool | None) -> int:
        """Write the training file, and return how many tasks were left out for repeating a validation task."""
        request = self._request
        num_train = stream.limit(request.num_train, ENDLESS_TRAIN)
        if num_train != request.num_train:
            self._reporter.note(f"The taskset is endless. Taking {num_train} tasks; --num-train changes that.")
        spool, identity, held_out, moved = self._spool(stream), Identity({}), frozenset[str](), 0
        if separate:
            spool.keep(num_train)
            identity = identify(lambda: chain(spool.kept(), separate.kept()), stream.single_turn)
            held_out = frozenset(map(identity.key, separate.kept()))
        elif request.num_eval:
            chosen = HoldOut(spool, num_train, request.num_eval, request.seed, stream.single_turn)
            identity, held_out = chosen.identity, chosen.held_out
            moved = self._write(VALIDATION_FILE, map(self._held_out, chosen.validation()), split)
        remaining = Excluding(spool.everything(), identity, held_out, stream.endless)
        count = self._write(TRAIN_FILE, map(self._trained_on, _first(remaining, num_train)), split)
        if count == 0:
            if remaining.left_out:
                raise UserError(
                    f"Every training task is also a validation task, or has the prompt of one. Pass --eval-split "
                    f"{split.name or 'train'} to hold tasks out of it instead, or pass --num-eval 0.",
                    "split_overlap",
                )
            raise UserError("The environment has no training tasks. Check its arguments.", "no_tasks")
        if count < num_train:
            self._reporter.note(f"There are only {count} training tasks, not the {num_train} asked for.")
        # A task that was moved to validation passes by once, which is no overlap.
        return max(0, remaining.left_out - moved)

    def _spool(self, stream: Stream) -> Spool:
        file = tempfile.TemporaryFile("w+", dir=self._folder, encoding="utf-8")  # noqa: SIM115 - closed by the stack
        return Spool(stream.tasks, self._spools.enter_context(file))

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
