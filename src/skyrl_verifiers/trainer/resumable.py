"""Checkpoints that a run can be resumed from exactly, also after Ctrl-C."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyrl.train.utils.trainer_utils import ResumeMode

from skyrl_verifiers.algorithms.collapse import CollapseWatch, Row
from skyrl_verifiers.errors import StorageError, describe
from skyrl_verifiers.runs.checkpoints import Checkpoints, Progress
from skyrl_verifiers.trainer.taught import TaughtTrainer


class ResumableTrainer(TaughtTrainer):
    """`history` holds the metrics of the training steps before `start`."""

    def __init__(self, *args: Any, start: Progress, history: list[Row], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._checkpoints = Checkpoints(Path(self.cfg.trainer.ckpt_path))
        self._start = start
        self._watch = CollapseWatch(self.cfg.collapse, history)
        if self.teacher and start.curriculum:
            self.teacher.restore(start.curriculum)
        self.logged = start
        """The last step that is in the metrics."""
        self.committed = start
        """The last step that has a whole checkpoint."""
        self._written = start.step
        self._unwritable = False
        self._trained = start
        self._updates_when_trained = 0
        if start.step:
            self.resume_mode = ResumeMode.FROM_PATH
            self.cfg.trainer.resume_path = str(self._checkpoints.folder(start.step))
            self.cfg.trainer.eval_before_train = False

    def load_checkpoints(self) -> tuple[Any, ...]:
        loaded = super().load_checkpoints()
        self.global_step = loaded[0]
        self.train_dataloader.batches_drawn = self._start.batches_drawn  # SkyRL only warns if its own copy is bad.
        if self.cfg.trainer.update_ref_every_epoch and self.ref_model:
            if self.resumes_with_a_new_reference():
                self.update_ref_with_policy()
            else:
                self.restore_reference()
        return loaded

    def resumes_with_a_new_reference(self) -> bool:
        """SkyRL renews the reference after it has saved an epoch's last step."""
        return self.global_step % len(self.train_dataloader) == 0

    def restore_reference(self) -> None:
        """For a backend whose checkpoint of the policy does not bring the reference with it."""

    async def release_engines(self) -> None:
        """Sampling is over. Saving may need the memory that the engines hold."""

    def export_policy(self, folder: Path) -> None:
        self.dispatch.save_hf_model("policy", str(folder), self.tokenizer)

    async def generate(self, input_batch: Any) -> Any:
        # SkyRL makes the controller after it has loaded the checkpoint, and does not save it.
        adaptive = self.reward_kl_controller and self.cfg.trainer.algorithm.kl_ctrl.type == "adaptive"
        if adaptive and self._trained is self._start and self._start.kl_coefficient is not None:
            self.reward_kl_controller.value = self._start.kl_coefficient
        return await super().generate(input_batch)

    def train_critic_and_policy(self, data: Any) -> dict[str, float]:
        status = super().train_critic_and_policy(data)
        coefficient = float(self.reward_kl_controller.value) if self.reward_kl_controller else None
        curriculum = self.teacher.state() if self.teacher else None
        self._trained = Progress(self.global_step, self.train_dataloader.batches_drawn, coefficient, curriculum)
        self._updates_when_trained = self.dispatch.num_updates
        if self._watch.should_stop(self.all_metrics, self._reporter):
            # As the run's last step, this one is evaluated and saved.
            self.cfg.trainer.max_training_steps = self.total_training_steps = self.global_step
            self.all_metrics["trainer/stopped_early"] = 1
        return status

    def save_checkpoints(self) -> str:
        # SkyRL also saves at the end of every epoch, which with a dozen tasks is every step.
        if self.global_step % self.cfg.trainer.ckpt_interval == 0 or self.global_step >= self.total_training_steps:
            self._write()
        return str(self._checkpoints.folder(self.global_step))

    def step_logged(self, step: int, metrics: Mapping[str, float]) -> None:
        self.logged = self._trained
        self._commit()

    def save_last_step(self) -> None:
        """Checkpoint the last finished step, unless the weights have already moved on from it."""
        unsaved = self._trained.step > self.committed.step and self.cfg.trainer.ckpt_interval > 0
        if unsaved and not self._unwritable and self.dispatch.num_updates == self._updates_when_trained:
            self.global_step = self._trained.step
            if self.logged.step < self.global_step:
                self.flush_pending_metrics()
            if self._written != self.global_step:
                self._write()
            self._commit()

    def _write(self) -> None:
        try:
            super().save_checkpoints()
            self.dispatch.finalize_pending_saves("policy")  # Megatron may write in the background.
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
            folder = self._checkpoints.folder(self.global_step)
            shutil.rmtree(folder, ignore_errors=True)  # It may hold the last free space.
            self._unwritable = True
            raise StorageError(
                f"The checkpoint {folder} could not be written. {describe(error)[-500:]}\nIf the disk is full, free "
                "some space, or lower trainer.max_ckpts_to_keep."
            ) from error
        self._written = self.global_step

    def _commit(self) -> None:
        if self.committed.step < self._written == self.logged.step:
            self._checkpoints.commit(self.logged, self.cfg.trainer.max_ckpts_to_keep)
            self.committed = self.logged
