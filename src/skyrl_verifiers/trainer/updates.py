"""Our losses and advantages, in the forms that SkyRL's update takes."""

import math
from collections.abc import Callable
from dataclasses import asdict

import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import off_policy_correction_enabled
from skyrl.backends.skyrl_train.utils.ppo_utils import AdvantageEstimatorRegistry, PolicyLossRegistry

from skyrl_verifiers.algorithms.advantages import over_sampled_tokens, whitened
from skyrl_verifiers.algorithms.losses import parameters
from skyrl_verifiers.algorithms.own import OwnLoss, OwnMethods
from skyrl_verifiers.algorithms.turns import bilevel_gae, gigpo, turn_grpo
from skyrl_verifiers.algorithms.worker_loss import WorkerLoss, with_channels
from skyrl_verifiers.config.method_rules import mini_batches
from skyrl_verifiers.config.methods import BILEVEL_GAE, TURN_ESTIMATORS, TURN_GRPO
from skyrl_verifiers.config.schema import RunConfig

EPISODE_SCORES = "episode_scores"
"""In a batch's metadata: each row's raw reward."""

Scaling = Callable[[TrainingInputBatch], TrainingInputBatch]
"""Multiplies a batch's advantages by the weights of the loss's reduction."""


def configured_loss(cfg: RunConfig, own: OwnLoss | None = None) -> WorkerLoss:
    algorithm, against_sampler = cfg.trainer.algorithm, cfg.algo.anchor == "rollout"
    if own:
        return WorkerLoss(cfg.algo.name, {}, against_sampler, own)
    params = asdict(cfg.algo) | {
        "use_pg_clip_range": True,
        "pg_clip_low": algorithm.eps_clip_low,
        "pg_clip_high": algorithm.eps_clip_high,
        "clip_ratio_c": algorithm.clip_ratio_c,
        "cispo_epsilon_low": algorithm.cispo.cispo_eps_clip_low,
        "cispo_epsilon_high": algorithm.cispo.cispo_eps_clip_high,
    }
    taken = {name: params[name] for name in parameters(cfg.algo.name) if name in params}
    return WorkerLoss(cfg.algo.name, taken, against_sampler)


def register_methods(cfg: RunConfig, own: OwnMethods) -> None:
    """Give SkyRL the loss and the advantage that it does not have."""
    algorithm = cfg.trainer.algorithm
    loss = configured_loss(cfg, own.loss) if cfg.algo.is_loss else None
    for registry, name, function in (
        (PolicyLossRegistry, algorithm.policy_loss_type, loss),
        (AdvantageEstimatorRegistry, algorithm.advantage_estimator, own.advantage and own.advantage.estimate),
    ):
        if function:
            if name in registry.list_available():  # From an earlier run, with that run's parameters.
                registry.unregister(name)
            registry.register(name, function)


def scheduled_steps(cfg: RunConfig, steps: int) -> int:
    """How many unfiltered steps make as many updates as a run of `steps`. It is the length of the rate's schedule.

    The policy and the critic share it. They get the longer, so that neither trains on at a rate of 0.
    """
    trainer = cfg.trainer
    sizes = [trainer.policy_mini_batch_size, *[trainer.critic_mini_batch_size] * bool(trainer.critic.model.path)]
    tasks = max(mini_batches(cfg, size) * size for size in sizes)
    return math.ceil(steps * tasks / trainer.train_batch_size)


def needs_no_old_logprobs(cfg: RunConfig) -> bool:
    """For a loss that SkyRL does not know."""
    algorithm = cfg.trainer.algorithm
    read_elsewhere = algorithm.use_kl_in_reward or off_policy_correction_enabled(algorithm.off_policy_correction)
    return cfg.algo.is_loss and cfg.algo.anchor == "rollout" and not read_elsewhere


def add_token_advantages(data: TrainingInputBatch, cfg: RunConfig, states: list[list[str]]) -> dict[str, float]:
    """For the `TOKEN_ESTIMATORS`. Returns the metrics that SkyRL logs of its own advantages."""
    mask = data["loss_mask"]
    if cfg.trainer.algorithm.advantage_estimator in TURN_ESTIMATORS:
        data["advantages"], data["returns"] = _by_turn(data, cfg, states)
    else:
        data["advantages"], data["returns"] = over_sampled_tokens(
            data["rewards"], data.get("values"), mask, cfg.trainer.algorithm, cfg.advantage.whiten is not False
        )
    rows, tokens = len(data) - data.metadata.get("pad_size", 0), mask.sum().clamp(min=1)
    return {
        "loss/avg_final_rewards": data["rewards"][:rows].sum(-1).mean().item(),
        "loss/avg_raw_advantages": (data["advantages"].sum() / tokens).item(),
        "loss/avg_raw_advantages_abs": (data["advantages"].abs().sum() / tokens).item(),
    }


def _by_turn(data: TrainingInputBatch, cfg: RunConfig, states: list[list[str]]) -> tuple[torch.Tensor, torch.Tensor]:
    algorithm, options = cfg.trainer.algorithm, cfg.advantage
    rewards, mask, groups = data["rewards"], data["loss_mask"], data.metadata["uids"]
    gamma, by_std = options.turn_gamma, algorithm.grpo_norm_by_std
    if algorithm.advantage_estimator == BILEVEL_GAE:
        advantages, returns = bilevel_gae(rewards, data["values"], mask, gamma, algorithm.gamma, algorithm.lambd)
        return advantages if options.whiten is False else whitened(advantages, mask), returns
    if algorithm.advantage_estimator == TURN_GRPO:
        advantages = turn_grpo(rewards, mask, groups, gamma, by_std)
    else:
        padded = states + [[]] * (len(data) - len(states))
        advantages = gigpo(rewards, mask, groups, padded, gamma, options.state_weight, by_std)
    return whitened(advantages, mask) if options.whiten else advantages, advantages  # As SkyRL's GRPO has its returns.


def weighed(data: TrainingInputBatch, cfg: RunConfig, scaled: Scaling) -> TrainingInputBatch:
    """The batch as the policy's workers get it. `WorkerLoss` reads advantages, weights and scores side by side."""
    if not cfg.algo.is_loss:
        return scaled(data)
    plain, data["advantages"] = data["advantages"], torch.ones_like(data["advantages"])
    data = scaled(data)
    data["advantages"] = with_channels(plain, data["advantages"], torch.tensor(data.metadata[EPISODE_SCORES]))
    return data
