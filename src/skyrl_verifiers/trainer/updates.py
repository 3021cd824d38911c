"""What SkyRL's trainer does with a batch of rewards, with our advantages and losses in it."""

import math
from dataclasses import asdict
from typing import Any

import torch
from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import off_policy_correction_enabled
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry

from skyrl_verifiers.algorithms.advantages import TOKEN_ESTIMATORS, over_sampled_tokens, whitened
from skyrl_verifiers.algorithms.losses import PARAMETERS
from skyrl_verifiers.algorithms.worker_loss import WorkerLoss, finished_metrics, with_channels
from skyrl_verifiers.config.method_rules import mini_batches
from skyrl_verifiers.config.methods import NONE
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.trainer.skyrl_internals import HookedTrainer

EPISODE_SCORES = "episode_scores"
"""In a batch's metadata: each row's raw reward."""


def configured_loss(cfg: RunConfig) -> WorkerLoss:
    algorithm = cfg.trainer.algorithm
    params = asdict(cfg.algo) | {
        "use_pg_clip_range": True,
        "pg_clip_low": algorithm.eps_clip_low,
        "pg_clip_high": algorithm.eps_clip_high,
        "clip_ratio_c": algorithm.clip_ratio_c,
        "cispo_epsilon_low": algorithm.cispo.cispo_eps_clip_low,
        "cispo_epsilon_high": algorithm.cispo.cispo_eps_clip_high,
    }
    own = {name: params[name] for name in PARAMETERS[cfg.algo.name] if name in params}
    return WorkerLoss(cfg.algo.name, own, against_sampler=cfg.algo.anchor == "rollout")


class UpdatingTrainer(HookedTrainer):
    all_metrics: dict[str, float]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_loss = self.cfg.algo.name != NONE
        if self._own_loss:
            name = self.cfg.trainer.algorithm.policy_loss_type
            if name in PolicyLossRegistry.list_available():  # From an earlier run, with that run's parameters.
                PolicyLossRegistry.unregister(name)
            PolicyLossRegistry.register(name, configured_loss(self.cfg))

    @property
    def scheduled_steps(self) -> int:
        """How many unfiltered steps make as many updates as this run. It is the length of the rate's schedule.

        The policy and the critic share it. They get the longer, so that neither trains on at a rate of 0.
        """
        trainer = self.cfg.trainer
        sizes = [trainer.policy_mini_batch_size, *[trainer.critic_mini_batch_size] * self.has_critic]
        tasks = max(mini_batches(self.cfg, size) * size for size in sizes)
        return math.ceil(self.total_training_steps * tasks / trainer.train_batch_size)

    def needs_no_old_logprobs(self) -> bool:
        algorithm = self.cfg.trainer.algorithm
        read_elsewhere = algorithm.use_kl_in_reward or off_policy_correction_enabled(algorithm.off_policy_correction)
        return self._own_loss and self.cfg.algo.anchor == "rollout" and not read_elsewhere

    @torch.no_grad()
    def compute_advantages_and_returns(self, data: Any) -> Any:
        algorithm, whiten, mask = self.cfg.trainer.algorithm, self.cfg.advantage.whiten, data["loss_mask"]
        if algorithm.advantage_estimator not in TOKEN_ESTIMATORS:
            data = super().compute_advantages_and_returns(data)
            if whiten:
                data["advantages"] = whitened(data["advantages"], mask)
            return data
        data["advantages"], data["returns"] = over_sampled_tokens(
            data["rewards"], data.get("values"), mask, algorithm, whiten is not False
        )
        rows, tokens = len(data) - data.metadata.get("pad_size", 0), mask.sum().clamp(min=1)
        self.all_metrics |= {
            "loss/avg_final_rewards": data["rewards"][:rows].sum(-1).mean().item(),
            "loss/avg_raw_advantages": (data["advantages"].sum() / tokens).item(),
            "loss/avg_raw_advantages_abs": (data["advantages"].abs().sum() / tokens).item(),
        }
        return data

    def weigh_advantages(self, data: Any, scaled: Any) -> Any:
        if not self._own_loss:
            return scaled(data)
        plain, data["advantages"] = data["advantages"], torch.ones_like(data["advantages"])
        data = scaled(data)
        data["advantages"] = with_channels(plain, data["advantages"], torch.tensor(data.metadata[EPISODE_SCORES]))
        return data

    def train_critic_and_policy(self, data: Any) -> dict[str, float]:
        status = super().train_critic_and_policy(data)
        if self._own_loss:
            self.all_metrics = finished_metrics(self.all_metrics, len(data.metadata["policy_mini_batch_boundaries"]))
        return status
