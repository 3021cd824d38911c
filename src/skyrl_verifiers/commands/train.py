"""Start or resume a run, and leave its folder in order however it ends."""

import asyncio
import errno
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO

from loguru import logger

from skyrl_verifiers.backends.base import Backend, backend_for
from skyrl_verifiers.buckets import BucketPath, is_url
from skyrl_verifiers.commands.inputs.models import format_of, save_chat_files
from skyrl_verifiers.commands.inputs.resume import resumed_run_inputs
from skyrl_verifiers.commands.new_run import new_run_inputs
from skyrl_verifiers.config.resolve import as_yaml, resolve
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.errors import Interrupted, RunError, StorageError, UserError, count, describe
from skyrl_verifiers.files import write_text
from skyrl_verifiers.log_filter import redacting
from skyrl_verifiers.report.live import LiveReport
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.saving import prepare_for_saving
from skyrl_verifiers.rollout.sandbox_check import check_sandboxes
from skyrl_verifiers.runs.best import keep_only, leaders
from skyrl_verifiers.runs.checkpoints import Progress, checkpoints_at
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import HELD_OUT, evaluations_in
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.runs.mirror import Mirror
from skyrl_verifiers.runs.summary import Summary, summarise
from skyrl_verifiers.trainer.best_keeper import BestKeeper
from skyrl_verifiers.trainer.context import RunContext
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.own_code import load_own, warn_if_changed

CHECKPOINTS_KEPT = "trainer.max_ckpts_to_keep"


def start_run(settings: Settings, run: RunFolder, reporter: Reporter) -> Summary:
    with run.created(), _logging_to(run, reporter) as worker_log:
        own = load_own(cfg := resolve(settings))
        if is_url(cfg.trainer.ckpt_path):
            BucketPath(cfg.trainer.ckpt_path).require_writable()

        def context(inputs: RunInputs) -> RunContext:
            checkpoints_at(inputs.cfg.trainer.ckpt_path).check_owner(inputs.run_id)
            return RunContext(inputs, run, Progress(), reporter, worker_log, own)

        inputs = new_run_inputs(settings, run, reporter, lambda cold: backend_for(context(cold)))
        return _train(context(inputs))


def resume_run(settings: Settings, run: RunFolder, reporter: Reporter) -> Summary:
    with run.held(), _logging_to(run, reporter) as worker_log:
        own = load_own(cfg := resolve(settings))
        checkpoints = checkpoints_at(cfg.trainer.ckpt_path)
        if isinstance(checkpoints.path, BucketPath):
            checkpoints.path.require_writable()
        # A run that stopped after its warm start has not used them yet.
        warn_if_changed(own, run.read_start().get("functions", own.fingerprints), reporter)
        inputs = resumed_run_inputs(settings, run.read_start(), reporter)
        checkpoints.check_owner(inputs.run_id)
        start = checkpoints.latest() or Progress()
        if run.status() == "finished" and start.step < summarise(run, "finished").steps:
            raise UserError(
                f"{run.path} has finished, and has no checkpoint of its last step. Start a new run from {run.model}."
            )
        reporter.note(
            f"Resuming after step {start.step}." if start.step else "There is no checkpoint, so starting over."
        )
        return _train(RunContext(inputs, run, start, reporter, worker_log, own))


@contextmanager
def _logging_to(run: RunFolder, reporter: Reporter) -> Iterator[IO[str]]:
    """Send what libraries print to the trainer's log, and yield the environments' log."""
    run.logs.mkdir(exist_ok=True)
    with (
        (run.logs / "trainer.log").open("a", encoding="utf-8") as trainer_log,
        (run.logs / "environment.log").open("a", encoding="utf-8") as worker_log,
        redacting(trainer_log) as filtered,
        reporter.diverting_output(filtered),
    ):
        try:
            yield worker_log
        finally:
            logger.remove()


def _train(run: RunContext) -> Summary:
    if run.inputs.cfg.backend != "gpu":  # There the workers may be on other nodes, and the preflight starts them.
        check_sandboxes(run.inputs.data.one_of_each_environment(), run.inputs.cfg, run.reporter)
    with closing(Loggers(run.inputs.cfg, run.folder, run.inputs.run_id)) as loggers:
        backend = backend_for(run)
        with backend.started(loggers) as place:
            return _Training(backend, loggers, place).finish()


class _Training:
    """A run from its backend's start to its end, whichever end that is."""

    def __init__(self, backend: Backend, loggers: Loggers, place: str) -> None:
        self._backend, self._trainer, self._loggers, self._place = backend, backend.trainer, loggers, place
        self._inputs, self._start = backend.run.inputs, backend.run.start
        self._run, self._reporter = backend.run.folder, backend.run.reporter
        self._report = LiveReport(self._run, self._reporter)
        trainer = self._inputs.cfg.trainer
        mirrored = is_url(trainer.ckpt_path) and trainer.ckpt_interval > 0
        self._mirror = Mirror(BucketPath(trainer.ckpt_path)) if mirrored else None
        self._begun = False

    def finish(self) -> Summary:
        try:
            asyncio.run(self._train())
        except BaseException as error:
            if not self._begun:
                raise
            if isinstance(error, KeyboardInterrupt):
                raise Interrupted(self._stop("interrupted")) from None
            if isinstance(error, StorageError):
                raise RunError(f"{error}\n{self._stop('failed')}") from error
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(f"The disk is full ({error}). Free some space.\n{self._stop('failed')}") from error
            if isinstance(error, RunError):
                log = self._run.logs / "environment.log"
                raise RunError(f"{error}\nAny tracebacks are in {log}.\n{self._stop('failed')}") from error
            if isinstance(error, UserError) and self._trainer.checkpointer.logged.step:
                raise UserError(f"{error}\n{self._stop('failed')}") from error
            self._end("failed")
            raise
        self._loggers.finished = True
        summary = self._end("finished")
        try:
            self._copy_to_bucket()
        except (StorageError, KeyboardInterrupt) as error:
            self._summarise("interrupted")  # So that a sweep, too, comes back to it.
            again = self._backend.run.resume_command()
            text = f"{error}\nThe model is in {self._run.model}, but not yet in the bucket. To copy it:\n  {again}"
            raise (RunError if isinstance(error, StorageError) else Interrupted)(text.strip()) from error
        return summary

    async def _train(self) -> None:
        trainer, data, start = self._trainer, self._inputs.data, self._start
        try:
            with self._reporter.progress("Starting the environment"):
                await trainer.generator.start(data.one_of_each_environment())
            self._begin()
            total, listeners = trainer.total_training_steps, self._loggers.listeners
            if start.step >= total:
                await self._complete_last_step()
            else:
                with self._reporter.progress("Training", total, start.step) as advance:
                    listeners.append(lambda step, metrics: self._reporter.step(step, total, metrics))
                    listeners.append(lambda step, metrics: advance() if step else None)
                    listeners.append(self._report.step_logged)
                    await trainer.train()
                if trainer.checkpointer.logged.step == start.step == 0:
                    raise RunError(
                        "The epochs ran out before dynamic sampling had filled one batch. Raise trainer.epochs."
                    )
                trainer.save_last_step()
        finally:
            await trainer.aclose()
        await self._backend.release_engines()
        with self._reporter.progress("Saving the model"):
            self._save_model()
            self._drop_spare_weights()

    def _begin(self) -> None:
        """Everything has started. Only now does the folder change."""
        trainer, run, inputs, cfg = self._trainer, self._run, self._inputs, self._inputs.cfg
        self._loggers.listeners.append(trainer.checkpointer.step_logged)
        if cfg.trainer.ckpt_interval > 0:
            trainer.checkpointer.folders.claim(inputs.run_id)
            trainer.checkpointer.folders.delete_unfinished()
        run.rewind(self._start.step or -1)
        self._best = BestKeeper(run, self._start.step, self._backend.save_trained)
        self._loggers.listeners.append(self._best.step_logged)
        trainer.checkpointer.before_update = self._keep_best
        trainer.checkpointer.before_commit = self._copy_to_bucket
        prepare_for_saving(format_of(inputs.tokenizer, cfg), cfg.rollout.append_only)  # SkyRL saves the tokenizer too.
        write_text(run.config, inputs.settings.heading() + as_yaml(cfg))
        run.write_start(inputs.record() | {"functions": self._backend.run.own.fingerprints})
        self._summarise("running")
        self._reporter.note(
            f"Training {cfg.trainer.policy.model.path} on {self._place}: "
            f"{count(trainer.total_training_steps, 'step')} of {count(cfg.trainer.train_batch_size, 'task')} x "
            f"{count(cfg.generator.n_samples_per_prompt, 'sample')}, from {count(len(inputs.data.train), 'task')} "
            f"with {len(inputs.data.validation)} held out.\nRun folder: {run.path}"
        )
        self._begun = True
        if run.report.exists():  # It shows steps that were just forgotten, and says that the run has ended.
            self._report.write("running")

    async def _complete_last_step(self) -> None:
        """No step is left, and SkyRL's loop would take one anyway. The last evaluation may still be missing."""
        trainer = self._trainer
        trainer.load_checkpoints()
        *earlier, last = self._run.read_metrics() or [{"step": trainer.global_step}]
        if trainer.cfg.trainer.eval_interval > 0 and HELD_OUT not in last:
            trainer.init_weight_sync_state()
            await trainer.dispatch.save_weights_for_sampler()
            self._run.write_metrics([*earlier, last | await trainer.eval()])
        self._reporter.note("The run has taken all its steps. To train on, raise trainer.max_training_steps.")

    def _keep_best(self) -> None:
        if self._inputs.cfg.trainer.ckpt_interval > 0:
            self._best.keep(self._trainer.checkpointer.trained.step, self._trainer.checkpointer.committed.step)

    def _copy_to_bucket(self) -> None:
        if self._mirror:
            self._mirror.upload(self._run)

    def _save_model(self) -> None:
        run = self._run
        shutil.rmtree(run.unfinished, ignore_errors=True)
        self._backend.export_policy(run.unfinished)
        save_chat_files(self._inputs.tokenizer, self._inputs.cfg, run, run.unfinished)
        shutil.rmtree(run.model, ignore_errors=True)
        run.unfinished.rename(run.model)

    def _drop_spare_weights(self) -> None:
        """A finished run needs its model, its best weights and the rest of its last checkpoint."""
        run, checkpointer = self._run, self._trainer.checkpointer
        last = checkpointer.trained.step
        keep_only(run, {leader.step for leader in leaders(run, evaluations_in(run.read_metrics()))[-1:]} - {last})
        if checkpointer.committed.step == last > 0:  # A warm start alone has no checkpoint.
            if CHECKPOINTS_KEPT not in self._inputs.settings.chosen:
                checkpointer.folders.keep_last(1)
            if isinstance(folder := checkpointer.folders.folder(last), Path):
                self._backend.share_weights(folder, run.model)

    def _stop(self, status: str) -> str:
        """Save what can be saved, and say how to go on. Whatever happens, the checkpoint before still stands."""
        trainer = self._trainer
        try:
            with self._reporter.progress("Stopping"):
                asyncio.run(self._backend.release_engines())
                trainer.save_last_step()
                # Only a resumed run reads a GPU run's checkpoint. Before its first step it may not have loaded one.
                if self._inputs.cfg.backend == "gpu" and trainer.checkpointer.trained.step > self._start.step:
                    self._keep_best()
        except KeyboardInterrupt:
            pass  # The user will not wait.
        except Exception as error:  # A scheduler's signal may have ended Ray's workers too.
            self._reporter.warn(f"The last step could not be saved. {describe(error)}")
        with suppress(OSError):  # The disk may be full.
            self._end(status)
        step = trainer.checkpointer.committed.step
        where = f"after step {step}" if step else "from the start"
        return f"To resume {where}:\n  {self._backend.run.resume_command()}"

    def _end(self, status: str) -> Summary:
        try:
            return self._summarise(status)
        finally:
            with suppress(KeyboardInterrupt):  # The user will not wait for the page, but still needs our last words.
                if self._report.write(status) and status != "finished":  # The summary of a finished run names it.
                    self._reporter.note(f"Report: {self._run.report}")

    def _summarise(self, status: str) -> Summary:
        summary = summarise(self._run, status)
        self._run.write_summary(asdict(summary))
        return summary
