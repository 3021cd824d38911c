"""The six losses, and the user's own, in the form that SkyRL's workers call.

SkyRL multiplies advantages by the reduction's weights beforehand, and then takes a plain sum. That would leave Kimi's
regulariser unweighted, and TOPR needs the episode's score as well. A worker hands a loss nothing but its advantages, so
all three travel in that tensor, as channels.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import apply_off_policy_correction
from skyrl.train.config import AlgorithmConfig
from torch import Tensor

from skyrl_verifiers.algorithms.losses import Tokens, masked_terms, metrics_from_sums, token_losses
from skyrl_verifiers.algorithms.own import OwnLoss

# SkyRL adds up a metric over micro-batches and ranks only if its name ends in "_loss".
SUMMED = "_summed_like_loss"
PREFIX = "policy/loss_metrics/"
ROLL_NAMES = {
    "pg_loss": "policy/policy_loss",
    "kl_loss": "policy/policy_kl",
    "entropy_loss": "policy/policy_entropy",
}


def with_channels(advantages: Tensor, weights: Tensor, scores: Tensor) -> Tensor:
    return torch.stack([advantages, weights, (scores > 0)[:, None].expand_as(advantages).to(advantages)], dim=-1)


@dataclass(frozen=True)
class WorkerLoss:
    variant: str
    params: dict[str, Any]
    against_sampler: bool = False
    own: OwnLoss | None = None
    """SkyRL pickles this whole record, so the function reaches a node that does not have its file."""

    def __call__(
        self,
        log_probs: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        config: AlgorithmConfig,
        loss_mask: Tensor,
        rollout_logprobs: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        anchor = rollout_logprobs if self.against_sampler else old_log_probs
        if advantages.ndim == 2:  # SkyRL's filler, which gives every rank as many micro-batches.
            if loss_mask.any():
                raise ValueError(f"The loss {self.variant} needs the advantages that skyvf's own trainer makes.")
            advantages, anchor = advantages.new_zeros(*advantages.shape, 3), log_probs
        assert anchor is not None
        plain, weights, positive = advantages.unbind(-1)
        batch = Tokens.of(log_probs.float(), anchor, plain, loss_mask, positive[:, 0])
        losses, sums = (
            masked_terms(batch, *self.own(batch)) if self.own else token_losses(self.variant, batch, self.params)
        )
        losses, mask, corrections = apply_off_policy_correction(
            losses, old_log_probs, rollout_logprobs, loss_mask, config.off_policy_correction
        )
        return (losses * weights * mask).sum(), {**corrections, **{name + SUMMED: x for name, x in sums.items()}}


def finished_metrics(logged: Mapping[str, float], mini_batches: int) -> dict[str, float]:
    """A step's metrics with the workers' sums turned into ROLL's metrics. SkyRL has averaged them over the updates."""
    sums = {
        key.removeprefix(PREFIX).removesuffix(SUMMED): value * mini_batches
        for key, value in logged.items()
        if key.endswith(SUMMED)
    }
    own = metrics_from_sums(sums) | {name: logged[key] for name, key in ROLL_NAMES.items() if key in logged}
    others = {key: value for key, value in logged.items() if not key.endswith(SUMMED)}
    return others | {PREFIX + name: value for name, value in own.items()}
