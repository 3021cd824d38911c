"""ROLL's six policy-gradient losses, with ROLL's names for their parameters and metrics."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from skyrl_verifiers.config.registry import LOSSES

LARGEST_LOG_RATIO = 20.0
TOKENS = "tokens"
COUNTS = ("topr_positive_samples", "topr_negative_samples")
"""These are numbers of rows. Every other metric is a mean over trainable tokens."""


@dataclass(frozen=True)
class Tokens:
    """A batch as [rows, tokens], with zeros wherever the mask is off."""

    log_probs: Tensor
    """Under the weights that are being trained."""
    log_ratio: Tensor
    """The change in log_probs since the old policy. It carries a gradient."""
    advantages: Tensor
    mask: Tensor
    """True for the tokens that are trained."""
    positive: Tensor
    """[rows, 1]: whether the episode's raw score was above 0."""

    @classmethod
    def of(cls, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, scores: Tensor) -> "Tokens":
        mask = mask > 0
        log_probs, old_log_probs, advantages = (x.masked_fill(~mask, 0) for x in (log_probs, old_log_probs, advantages))
        log_ratio = (log_probs - old_log_probs.detach()).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)
        return cls(log_probs, log_ratio, advantages.detach(), mask, scores.reshape(-1, 1) > 0)

    @property
    def ratio(self) -> Tensor:
        """As a constant."""
        return self.log_ratio.detach().exp()

    @property
    def reinforce(self) -> Tensor:
        return -self.advantages * self.log_probs


Terms = tuple[Tensor, dict[str, Tensor]]
"""Each token's loss, and each token's part in each metric."""


def vanilla(batch: Tokens) -> Terms:
    return batch.reinforce, {}


def ppo(
    batch: Tokens,
    pg_clip: float = 0.2,
    pg_clip_low: float = 0.2,
    pg_clip_high: float = 0.2,
    use_pg_clip_range: bool = False,
    dual_clip_loss: bool = False,
    clip_ratio_c: float | None = None,
) -> Terms:
    low, high = (1 - pg_clip_low, 1 + pg_clip_high) if use_pg_clip_range else (1 - pg_clip, 1 + pg_clip)
    ratio, advantages = batch.log_ratio.exp(), batch.advantages
    loss = -torch.min(ratio * advantages, ratio.clamp(low, high) * advantages)
    if dual_clip_loss:
        ceiling = -(clip_ratio_c or 1 + 2 * pg_clip) * advantages
        loss = torch.where(advantages < 0, torch.min(loss, ceiling), loss)
    under, over = ratio < low, ratio > high
    return loss, {"ppo_ratio_low_clipfrac": under, "ppo_ratio_high_clipfrac": over, "ppo_ratio_clipfrac": under | over}


def tis(batch: Tokens, tis_lower_bound: float = 0.0, tis_upper_bound: float = 1.0) -> Terms:
    under, over = batch.ratio < tis_lower_bound, batch.ratio > tis_upper_bound
    loss = batch.ratio.clamp(tis_lower_bound, tis_upper_bound) * batch.reinforce
    return loss, {"tis_lower_clipfrac": under, "tis_upper_clipfrac": over, "tis_total_clipfrac": under | over}


def topr(batch: Tokens, topr_positive_weight: float = 1.0, topr_negative_weight: float = 1.0) -> Terms:
    weight = torch.where(batch.positive, topr_positive_weight, topr_negative_weight * batch.ratio.clamp(max=1))
    first_token = batch.mask.cumsum(-1) == 1
    return weight * batch.reinforce, {
        "topr_positive_samples": first_token & batch.positive,
        "topr_negative_samples": first_token & ~batch.positive,
        "topr_negative_total_clipfrac": ~batch.positive & (batch.ratio > 1),
    }


def cispo(
    batch: Tokens, cispo_epsilon_low: float = 0.1, cispo_epsilon_high: float = 0.1, cispo_use_unified_mask: bool = False
) -> Terms:
    low, high = 1 - cispo_epsilon_low, 1 + cispo_epsilon_high
    under, over, clipped = batch.ratio < low, batch.ratio > high, batch.ratio.clamp(low, high)
    loss = clipped * batch.reinforce
    if cispo_use_unified_mask:
        loss = loss.masked_fill((over & (batch.advantages > 0)) | (under & (batch.advantages < 0)), 0)
    return loss, {
        "cispo_lower_clipfrac": under,
        "cispo_upper_clipfrac": over,
        "cispo_total_clipfrac": under | over,
        # ROLL documents the first name, and logs the second.
        "cispo_clipped_ratio": clipped,
        "cispo_clipped_ratio_mean": clipped,
    }


def kimi15(batch: Tokens, kimi15_tau: float = 0.1) -> Terms:
    regulariser = kimi15_tau / 2 * batch.log_ratio**2
    return batch.reinforce + regulariser, {
        "kimi15_policy_grad_magnitude": (batch.advantages * batch.log_ratio).abs(),
        "kimi15_kl_reg_magnitude": regulariser,
    }


def _function(variant: str) -> Callable[..., Terms]:
    return pkgutil.resolve_name(LOSSES[variant])


@cache
def parameters(variant: str) -> list[str]:
    return list(signature(_function(variant)).parameters)[1:]


def policy_loss(
    variant: str,
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    loss_mask: Tensor,
    episode_scores: Tensor | None = None,
    reduction: str = "sequence_mean",
    **params: Any,
) -> tuple[Tensor, dict[str, float]]:
    """The loss of one mini-batch of shape [rows, tokens], and its metrics over the trainable tokens.

    `advantages` are not scaled for the reduction, which is `token_mean` or `sequence_mean`. `episode_scores` holds each
    row's raw reward, and only `topr` needs it. Parameters of the other variants are allowed, and ignored.
    """
    if not log_probs.shape == old_log_probs.shape == advantages.shape == loss_mask.shape or log_probs.ndim != 2:
        raise ValueError("log_probs, old_log_probs, advantages and loss_mask must have one shape, [rows, tokens].")
    if episode_scores is None and variant != "topr":
        episode_scores = log_probs.new_zeros(len(log_probs))
    if episode_scores is None or len(episode_scores) != len(log_probs):
        raise ValueError("episode_scores must hold a reward for each row.")
    scores = torch.as_tensor(episode_scores, device=log_probs.device)
    batch = Tokens.of(log_probs, old_log_probs, advantages, loss_mask, scores)
    losses, sums = token_losses(variant, batch, params)
    lengths = batch.mask.sum(-1)
    if reduction == "token_mean":
        loss = losses.sum() / lengths.sum().clamp(min=1)
    elif reduction == "sequence_mean":
        loss = (losses.sum(-1) / lengths.clamp(min=1)).sum() / lengths.count_nonzero().clamp(min=1)
    else:
        raise ValueError(f"There is no reduction '{reduction}'. Choose token_mean or sequence_mean.")
    return loss, {"pg_loss": loss.item(), **metrics_from_sums(sums)}


def token_losses(variant: str, batch: Tokens, params: Mapping[str, Any]) -> tuple[Tensor, dict[str, float]]:
    """Each token's loss, and sums that can be added up over micro-batches before they become metrics."""
    if variant not in LOSSES:
        raise ValueError(f"There is no variant '{variant}'. Choose from: {', '.join(LOSSES)}.")
    if unknown := set(params).difference(*map(parameters, LOSSES)):
        takes = ", ".join(parameters(variant)) or "none"
        raise ValueError(f"No loss has the parameter '{min(unknown)}'. Those of {variant} are: {takes}.")
    losses, parts = _function(variant)(batch, **{name: params[name] for name in parameters(variant) if name in params})
    return masked_terms(batch, losses, parts)


def masked_terms(batch: Tokens, losses: Tensor, parts: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, float]]:
    sums = {name: (part.detach() * batch.mask).sum().item() for name, part in {TOKENS: batch.mask, **parts}.items()}
    return losses * batch.mask, {name: float(total) for name, total in sums.items()}


def metrics_from_sums(sums: Mapping[str, float]) -> dict[str, float]:
    tokens = sums[TOKENS] or 1
    return {name: total if name in COUNTS else total / tokens for name, total in sums.items() if name != TOKENS}
