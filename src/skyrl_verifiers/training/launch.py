"""Start or resume a run, and leave its folder in order however it ends."""

import asyncio
import shlex
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO

from loguru import logger
from skyrl.train.utils.trajectory_logging import TrajectoryLogger

from skyrl_verifiers.config.resolve import as_yaml
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import Interrupted, RunError, UserError
from skyrl_verifiers.files import write_text
from skyrl_verifiers.local.backend import LocalBackend
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.generator import RunGenerator
from skyrl_verifiers.runs.checkpoints import Checkpoints, Progress
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.runs.summary import HELD_OUT, Summary, summarise
from skyrl_verifiers.training.loggers import Loggers
from skyrl_verifiers.training.plan import Plan, plan_new_run, plan_resumed_run
from skyrl_verifiers.training.resumable import ResumableTrainer


def start_run(settings: Settings, run: RunFolder, reporter: Reporter) -> Summary:
    with run.created(), _logging_to(run, reporter) as worker_log:
        plan = plan_new_run(settings, run, reporter)
        Checkpoints(Path(plan.cfg.trainer.ckpt_path)).check_owner(plan.run_id)
        return _Launch(plan, run, Progress(), reporter, worker_log).finish()


def resume_run(settings: Settings, run: RunFolder, reporter: Reporter) -> Summary:
    with run.held(), _logging_to(run, reporter) as worker_log:
        plan = plan_resumed_run(settings, run.read_start(), reporter)
        checkpoints = Checkpoints(Path(plan.cfg.trainer.ckpt_path))
        checkpoints.check_owner(plan.run_id)
        start = checkpoints.latest() or Progress()
        if run.status() == "finished" and start.step < summarise(run, "finished").steps:
            raise UserError(
                f"{run.path} has finished, and has no checkpoint of its last step. Start a new run from {run.model}."
            )
        reporter.note(
            f"Resuming after step {start.step}." if start.step else "There is no checkpoint, so starting over."
        )
        return _Launch(plan, run, start, reporter, worker_log).finish()


@contextmanager
def _logging_to(run: RunFolder, reporter: Reporter) -> Iterator[IO[str]]:
    """Send what libraries print to the trainer's log, and yield the environments' log."""
    run.logs.mkdir(exist_ok=True)
    with (
        (run.logs / "trainer.log").open("a", encoding="utf-8") as trainer_log,
        (run.logs / "environment.log").open("a", encoding="utf-8") as worker_log,
        reporter.diverting_output(trainer_log),
    ):
        try:
            yield worker_log
        finally:
            logger.remove()


class _Launch:
    def __init__(self, plan: Plan, run: RunFolder, start: Progress, reporter: Reporter, worker_log: IO[str]) -> None:
        self._plan, self._run, self._start, self._reporter = plan, run, start, reporter
        cfg = plan.cfg
        with reporter.progress("Loading the model"):
            self._backend = LocalBackend(cfg, plan.tokenizer)
        engine = self._backend.engine
        self._generator = RunGenerator(cfg.generator, engine, plan.tokenizer, engine.model_name, cfg.rollout)
        self._generator.attach(reporter, worker_log)
        self._trainer: ResumableTrainer | None = None

    def finish(self) -> Summary:
        with closing(Loggers(self._plan.cfg, self._run, self._plan.run_id)) as loggers:
            try:
                asyncio.run(self._train(loggers))
            except KeyboardInterrupt:
                if self._trainer is None:
                    raise
                raise Interrupted(self._stop(self._trainer, "interrupted")) from None
            except RunError as error:
                raise RunError(
                    f"{error}\nAny tracebacks are in {self._run.logs / 'environment.log'}.\n"
                    + self._stop(self._trainer, "failed")
                ) from error
            except Exception as error:
                if self._trainer is None:
                    raise
                if isinstance(error, UserError) and self._trainer.logged.step:
                    raise UserError(f"{error}\n{self._stop(self._trainer, 'failed')}") from error
                self._summarise("failed")
                raise
        return self._summarise("finished")

    async def _train(self, loggers: Loggers) -> None:
        data = self._plan.data
        try:
            with self._reporter.progress("Starting the environment"):
                await self._generator.start(
                    [*data.train.one_of_each_environment(), *data.validation.one_of_each_environment()]
                )
            self._trainer = trainer = self._begin(loggers)
            total = trainer.total_training_steps
            if self._start.step >= total:
                await self._complete_last_step(trainer)
            else:
                with self._reporter.progress("Training", total, self._start.step) as advance:
                    loggers.listeners.append(lambda step, metrics: self._reporter.step(step, total, metrics))
                    loggers.listeners.append(lambda step, metrics: advance() if step else None)
                    await trainer.train()
                if trainer.logged.step == self._start.step == 0:
                    raise RunError(
                        "The epochs ran out before dynamic sampling had filled one batch. Raise trainer.epochs."
                    )
                trainer.save_last_step()
        finally:
            await self._generator.aclose()
        with self._reporter.progress("Saving the model"):
            self._save_model(trainer)

    def _begin(self, loggers: Loggers) -> ResumableTrainer:
        """Build the trainer. Only once that has worked does the folder change."""
        plan, run, cfg = self._plan, self._run, self._plan.cfg
        config_text = as_yaml(cfg)
        trainer = ResumableTrainer(
            cfg,
            loggers,
            plan.tokenizer,
            plan.data.train,
            self._backend.engine,
            self._generator,
            eval_dataset=plan.data.validation or None,
            record=partial(write_rollouts, run.rollouts),
            start=self._start,
        )
        # SkyRL has just set up a log with colours and a background queue.
        logger.remove()
        logger.add(run.logs / "trainer.log", level="INFO", colorize=False, diagnose=False)
        trainer.trajectory_logger = TrajectoryLogger()
        with self._reporter.progress("Preparing to train"):
            self._backend.attach(trainer)
        loggers.listeners.append(trainer.step_logged)
        if cfg.trainer.ckpt_interval > 0:
            checkpoints = Checkpoints(Path(cfg.trainer.ckpt_path))
            checkpoints.claim(plan.run_id)
            checkpoints.delete_unfinished()
        run.rewind(self._start.step or -1)
        write_text(run.config, config_text)
        run.write_start(plan.record())
        self._summarise("running")
        self._reporter.note(
            f"Training {cfg.trainer.policy.model.path} on {self._backend.device}: {trainer.total_training_steps} "
            f"steps of {cfg.trainer.train_batch_size} tasks x {cfg.generator.n_samples_per_prompt} samples, from "
            f"{len(plan.data.train)} tasks with {len(plan.data.validation)} held out.\nRun folder: {run.path}"
        )
        return trainer

    async def _complete_last_step(self, trainer: ResumableTrainer) -> None:
        """No step is left, and SkyRL's loop would take one anyway. The last evaluation may still be missing."""
        trainer.global_step, _ = trainer.load_checkpoints()
        *earlier, last = self._run.read_metrics() or [{"step": trainer.global_step}]
        if self._plan.cfg.trainer.eval_interval > 0 and HELD_OUT not in last:
            self._run.write_metrics([*earlier, last | await trainer.eval()])
        self._reporter.note("The run has taken all its steps. To train on, raise trainer.max_training_steps.")

    def _save_model(self, trainer: ResumableTrainer) -> None:
        unfinished = self._run.path / ".model"
        shutil.rmtree(unfinished, ignore_errors=True)
        trainer.dispatch.save_hf_model("policy", str(unfinished), self._plan.tokenizer)
        shutil.rmtree(self._run.model, ignore_errors=True)
        unfinished.rename(self._run.model)

    def _stop(self, trainer: ResumableTrainer | None, status: str) -> str:
        """Save what can be saved, and say how to go on."""
        assert trainer is not None
        try:
            with self._reporter.progress("Stopping"):
                trainer.save_last_step()
        except KeyboardInterrupt:
            pass  # The user will not wait. The checkpoint before still stands.
        self._summarise(status)
        where = f"after step {trainer.committed.step}" if trainer.committed.step else "from the start"
        return f"To resume {where}:\n  {self._reporter.program} train --resume {shlex.quote(str(self._run.path))}"

    def _summarise(self, status: str) -> Summary:
        summary = summarise(self._run, status)
        self._run.write_summary(asdict(summary))
        return summary
