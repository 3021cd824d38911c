"""Every private name of SkyRL that we rely on. `tests/test_contracts.py` fails when an upgrade moves one."""

from typing import Any

from skyrl.train.trainer import RayPPOTrainer


class HookedTrainer(RayPPOTrainer):
    """SkyRL's trainer, with public names for the private methods that we override."""

    def build_task_loader(self) -> tuple[Any, int]:
        """The source of training batches, and the number of steps in the run."""
        raise NotImplementedError

    def _build_train_dataloader_and_compute_training_steps(self) -> None:
        self.train_dataloader, self.total_training_steps = self.build_task_loader()

    def _cleanup_old_checkpoints(self) -> None:
        """SkyRL's would start Ray, and would delete the last whole checkpoint before the new one counts."""
