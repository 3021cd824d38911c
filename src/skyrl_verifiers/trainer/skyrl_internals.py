"""Every private name of SkyRL's trainer that we rely on, and every defect of it that we work around.

`tests/test_contracts.py` fails when an upgrade moves a name or mends a defect.
"""

from collections.abc import Sized
from typing import Any
from unittest.mock import patch

from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.trainer import RayPPOTrainer
from torch import Tensor

from skyrl_verifiers.config.teacher import has_teacher
from skyrl_verifiers.trainer import updates
from skyrl_verifiers.trainer.batch import Span


class _Address(str):
    """In place of `Path`, which makes s3:/bucket of s3://bucket when SkyRL resumes."""

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]


class HookedTrainer(RayPPOTrainer):
    """SkyRL's trainer, with the private methods that we override."""

    def build_task_loader(self) -> tuple[Sized, int]:
        """The source of training batches, and the number of steps in the run."""
        raise NotImplementedError

    def load_checkpoints(self) -> tuple[Any, ...]:
        with patch(f"{RayPPOTrainer.__module__}.Path", _Address):
            return super().load_checkpoints()

    def _skip_policy_forward(self, training_input: TrainingInputBatch) -> bool:
        if has_teacher(self.cfg):  # Its term is taken against the old logprobs, whatever the loss compares with.
            return False
        return updates.needs_no_old_logprobs(self.cfg) or super()._skip_policy_forward(training_input)

    def _normalize_advantages(
        self, data: TrainingInputBatch, mini_batch_boundaries: list[Span], prompt_boundaries: list[Span] | None = None
    ) -> TrainingInputBatch:
        scale = super()._normalize_advantages
        return updates.weighed(data, self.cfg, lambda batch: scale(batch, mini_batch_boundaries, prompt_boundaries))

    def _build_train_dataloader_and_compute_training_steps(self) -> None:
        self.train_dataloader, self.total_training_steps = self.build_task_loader()

    def _cleanup_old_checkpoints(self) -> None:
        """SkyRL's would start Ray, and would delete the last whole checkpoint before the new one counts."""

    def _execute_forward_pass(
        self, model: str, data_fwd_pass: TrainingInputBatch, key: str, mini_batch_boundaries: list[Span] | None
    ) -> Tensor:
        """SkyRL pads each mini-batch for its ranks and keeps the padding's logprobs, which shifts all later rows."""
        ranks = self.dispatch.get_lcm_dp_size()
        uneven = any((end - start) % ranks for start, end in mini_batch_boundaries or ())
        return super()._execute_forward_pass(model, data_fwd_pass, key, None if uneven else mini_batch_boundaries)
