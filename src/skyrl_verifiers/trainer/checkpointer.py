"""When a step is saved, so that a run resumes exactly, also after Ctrl-C.

A step is trained, then written, then logged. Its checkpoint counts only once all three have happened.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from skyrl.train.config import TrainerConfig
from skyrl.train.utils.deadline import StepTimeoutError

from skyrl_verifiers.errors import StorageError, describe
from skyrl_verifiers.runs.checkpoints import Checkpoints, Progress


class Checkpointer:
    """`save_models` writes the models as they are now."""

    def __init__(self, cfg: TrainerConfig, start: Progress, save_models: Callable[[], None]) -> None:
        self.folders = Checkpoints(Path(cfg.ckpt_path))
        self._cfg, self._save_models = cfg, save_models
        self.trained = start
        """The last step whose update has ended."""
        self.logged = start
        """The last step that is in the metrics."""
        self.committed = start
        """The last step that has a whole checkpoint."""
        self.before_update: Callable[[], None] = lambda: None
        """The trainer calls it while the weights are still those of `trained`."""
        self._written = start.step
        self._unwritable = False
        self._updates_when_trained = 0

    def step_trained(self, progress: Progress, num_updates: int) -> None:
        self.trained, self._updates_when_trained = progress, num_updates

    def step_logged(self, step: int, metrics: Mapping[str, float]) -> None:
        self.logged = self.trained
        self.commit()

    def can_save(self, num_updates: int) -> bool:
        """Whether the last finished step lacks a checkpoint, and the weights have not moved on from it."""
        unsaved = self.trained.step > self.committed.step and self._cfg.ckpt_interval > 0
        return unsaved and not self._unwritable and num_updates == self._updates_when_trained

    def write(self, step: int) -> None:
        if step == self._written:
            return
        try:
            self._save_models()
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
            folder = self.folders.folder(step)
            shutil.rmtree(folder, ignore_errors=True)  # It may hold the last free space.
            self._unwritable = True
            if isinstance(error, StepTimeoutError):
                raise
            raise StorageError(
                f"The checkpoint {folder} could not be written. {describe(error)[-500:]}\nIf the disk is full, free "
                "some space, or lower trainer.max_ckpts_to_keep."
            ) from error
        self._written = step

    def commit(self) -> None:
        if self.committed.step < self._written == self.logged.step:
            self.folders.commit(self.logged, self._cfg.max_ckpts_to_keep)
            self.committed = self.logged
