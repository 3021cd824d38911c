"""What a backend is given, and the parts that both backends build alike."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from loguru import logger
from skyrl.train.utils.trajectory_logging import TrajectoryLogger

from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.generator import VerifiersGenerator
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.runs.checkpoints import Progress
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.resumable import ResumableTrainer


@dataclass(frozen=True)
class Job:
    plan: RunInputs
    run: RunFolder
    start: Progress
    reporter: Reporter
    loggers: Loggers
    worker_log: IO[str]

    def generator(
        self,
        engine: Any,
        model_name: str,
        placement: WorkerPlacement,
        kind: type[VerifiersGenerator] = VerifiersGenerator,
    ) -> VerifiersGenerator:
        cfg = self.plan.cfg
        arguments = cfg.generator, engine, self.plan.tokenizer, model_name, cfg.rollout
        return kind(*arguments, reporter=self.reporter, worker_log=self.worker_log, placement=placement)

    def trainer(
        self, kind: type[ResumableTrainer], engine: Any, generator: VerifiersGenerator, colocate_pg: Any = None
    ) -> ResumableTrainer:
        """A trainer that has no models yet."""
        plan = self.plan
        trainer = kind(
            copy.deepcopy(plan.cfg),  # It notes in the config where to resume from, which config.yaml must not say.
            self.loggers,
            plan.tokenizer,
            plan.data.train,
            engine,
            generator,
            colocate_pg=colocate_pg,
            eval_dataset=plan.data.validation or None,
            record=partial(write_rollouts, self.run.rollouts),
            reporter=self.reporter,
            start=self.start,
            history=[row for row in self.run.read_metrics() if 0 < row["step"] <= self.start.step],
        )
        self.log_to_file()  # SkyRL has just set up a log with colours and a background queue.
        trainer.trajectory_logger = TrajectoryLogger()
        return trainer

    def log_to_file(self) -> None:
        logger.remove()
        logger.add(self.run.logs / "trainer.log", level="INFO", colorize=False, diagnose=False)
