"""When a step is saved, so that a run resumes exactly, also after Ctrl-C.

A step is trained, then written, then logged. Its checkpoint counts only once all three have happened.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

from skyrl.train.config import TrainerConfig
from skyrl.train.utils.deadline import StepTimeoutError

from skyrl_verifiers.buckets import is_url
from skyrl_verifiers.errors import StorageError, describe
from skyrl_verifiers.runs.checkpoints import Progress, checkpoints_at


class Checkpointer:
    """`save_models` writes the models as they are now."""

    def __init__(self, cfg: TrainerConfig, start: Progress, save_models: Callable[[], None]) -> None:
        self.folders = checkpoints_at(cfg.ckpt_path)
        self._cfg, self._save_models = cfg, save_models
        self.trained = start
        """The last step whose update has ended."""
        self.logged = start
        """The last step that is in the metrics."""
        self.committed = start
        """The last step that has a whole checkpoint."""
        self.before_update: Callable[[], None] = lambda: None
        """The trainer calls it while the weights are still those of `trained`."""
        self.before_commit: Callable[[], None] = lambda: None
        """It is called when a step is written and logged, and its checkpoint is about to count."""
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
        except Exception as error:
            in_bucket = is_url(self._cfg.ckpt_path)
            # torch reports a full disk as the second. A bucket's library has kinds of its own.
            if not (in_bucket or isinstance(error, OSError | RuntimeError)):
                raise
            with suppress(OSError, StorageError):
                self.folders.delete(step)  # It may hold the last free space.
            self._unwritable = True
            if isinstance(error, StepTimeoutError):
                raise
            fix = "If the disk is full, free some space, or lower trainer.max_ckpts_to_keep."
            if in_bucket:
                fix = "Check the bucket and your credentials, and that TMPDIR has room for one checkpoint."
            raise StorageError(
                f"The checkpoint {self.folders.folder(step)} could not be written. {describe(error)[-500:]}\n{fix}"
            ) from error
        self._written = step

    def commit(self) -> None:
        if self.committed.step < self._written == self.logged.step:
            self.before_commit()
            self.folders.commit(self.logged, self._cfg.max_ckpts_to_keep)
            self.committed = self.logged
