"""What a trainer is given: its run, and a backend for its models."""

import shlex
from dataclasses import dataclass, field
from typing import IO, Protocol

from loguru import logger
from skyrl.train.opd import TeacherLogprobClient
from torch import Tensor

from skyrl_verifiers.algorithms.own import OwnMethods
from skyrl_verifiers.images import Image
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.vision import Vision
from skyrl_verifiers.runs.checkpoints import Progress
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs

StartedTeacher = tuple[TeacherLogprobClient, int | None]
"""A teacher's client, and the most tokens of a row that it can read, if that is known."""


@dataclass(frozen=True)
class RunContext:
    """A run that is about to start or resume."""

    inputs: RunInputs
    folder: RunFolder
    start: Progress
    reporter: Reporter
    worker_log: IO[str]
    own: OwnMethods = field(default_factory=OwnMethods)

    def resume_command(self) -> str:
        return f"{self.reporter.program} train --resume {shlex.quote(str(self.folder.path))}"

    def log_to_file(self) -> None:
        logger.remove()
        logger.add(self.folder.logs / "trainer.log", level="INFO", colorize=False, diagnose=False)


class Models(Protocol):
    """What the trainer asks of its backend."""

    def build_models(self, *worker_classes: type) -> None: ...

    def start_teacher(self) -> StartedTeacher: ...

    def image_tensors(self, vision: Vision, rows: list[list[Image]]) -> dict[str, list[Tensor]]: ...

    def renew_reference(self) -> None: ...

    def restore_reference(self) -> None: ...
