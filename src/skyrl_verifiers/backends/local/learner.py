"""Gradient steps for the policy and the critic, scaled as by SkyRL's own workers."""

from collections import defaultdict
from pathlib import Path

import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry, compute_approx_kl, ppo_critic_loss
from skyrl.backends.skyrl_train.utils.torch_utils import masked_mean
from skyrl.backends.skyrl_train.workers.worker_utils import (
    compute_minibatch_rollout_logprob_diff_metrics,
    reduce_metrics,
)
from skyrl.train.config import OptimizerConfig, TrainerConfig
from transformers import get_scheduler

from skyrl_verifiers.backends.local.batches import passes, score_responses
from skyrl_verifiers.backends.local.network import Network, TokenValues
from skyrl_verifiers.backends.local.state import FORMAT_VERSION, STATE_FILE, read_state
from skyrl_verifiers.backends.micro_batches import MicroBatches
from skyrl_verifiers.errors import UserError

# Losses that give a row no gradient if its advantages are zero, as in a group whose rewards are equal.
PROPORTIONAL_LOSSES = ("regular", "dual_clip", "sapo", "gspo", "cispo", "rollout_is", "importance_sampling")

Metrics = dict[str, float]


class Learner:
    """A network with its optimiser. `cfg` is SkyRL's `TrainerConfig`."""

    sums_losses = False
    """Whether a mini-batch's logged loss is the sum of its micro-batches', and not their mean."""

    def __init__(
        self, network: Network, cfg: TrainerConfig, optimizer_config: OptimizerConfig, total_updates: int
    ) -> None:
        self.network, self._cfg, self._config = network, cfg, optimizer_config
        self._trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trained.values(),
            lr=optimizer_config.lr,
            betas=tuple(optimizer_config.adam_betas),
            weight_decay=optimizer_config.weight_decay,
            fused=True,
        )
        self._scheduler: torch.optim.lr_scheduler.LambdaLR = get_scheduler(
            optimizer_config.scheduler, self._optimizer, optimizer_config.num_warmup_steps, total_updates
        )

    def forward_backward(self, data: TrainingInputBatch) -> Metrics:
        """Accumulate the gradient of one mini-batch."""
        cfg = self._cfg
        micro_batches = list(MicroBatches(data, cfg.micro_train_batch_size_per_gpu, cfg.max_tokens_per_microbatch))
        metrics: dict[str, list[float]] = defaultdict(list)
        self.network.train()
        for run, tokens in passes(self.network, micro_batches):
            # Recomputing costs a third more, so it is kept for the passes that need the memory.
            self.network.set_checkpointing(cfg.gradient_checkpointing and tokens > self.network.compute.pack_tokens)
            losses = []
            for micro_batch, scores in zip(run, self._score(run).split([len(part) for part in run]), strict=True):
                micro_batch.to(self.network.compute.device)
                loss, status = self._loss(micro_batch, scores, len(micro_batch) / len(data))
                losses.append(loss)
                for name, value in status.items():
                    metrics[name].append(value)
            torch.stack(losses).sum().backward()
        return reduce_metrics(metrics, sum_loss_metrics=self.sums_losses)

    def step(self) -> float | None:
        """Update the weights, unless the gradient is not finite. Returns its norm before clipping."""
        limit = self._config.max_grad_norm
        norm = torch.nn.utils.clip_grad_norm_(self._trained.values(), limit if limit > 0 else torch.inf)
        if norm.isfinite():
            self._optimizer.step()
            self._scheduler.step()
        self._optimizer.zero_grad()
        return float(norm)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        state = {
            "format_version": FORMAT_VERSION,
            "weights": {name: weight.detach() for name, weight in self._trained.items()},
            "moments": self._optimizer.state_dict()["state"],
            "updates": self.num_updates,
        }
        torch.save(state, folder / STATE_FILE)

    def load(self, folder: Path) -> None:
        """The optimiser's settings come from the config, not the file, so that a resumed run can change them."""
        path, state = folder / STATE_FILE, read_state(folder)
        shapes = {name: weight.shape for name, weight in self._trained.items()}
        if {name: weight.shape for name, weight in state["weights"].items()} != shapes:
            raise UserError(
                f"The checkpoint {path} is of another model. Resume with the model that the run began with."
            )
        self.network.load_state_dict(state["weights"], strict=False)
        groups = self._optimizer.state_dict()["param_groups"]
        self._optimizer.load_state_dict({"state": state["moments"], "param_groups": groups})
        self._scheduler.last_epoch = state["updates"]
        self._optimizer.param_groups[0]["lr"] = self._config.lr * self._scheduler.lr_lambdas[0](self.num_updates)

    @property
    def num_updates(self) -> int:
        return self._scheduler.last_epoch

    @property
    def _rate(self) -> float:
        return self._optimizer.param_groups[0]["lr"]

    def _score(self, run: list[TrainingInputBatch]) -> TokenValues:
        raise NotImplementedError

    def _loss(self, batch: TrainingInputBatch, scores: TokenValues, share: float) -> tuple[torch.Tensor, Metrics]:
        raise NotImplementedError


class PolicyLearner(Learner):
    sums_losses = True

    def _score(self, run: list[TrainingInputBatch]) -> TokenValues:
        algorithm = self._cfg.algorithm
        regularised = algorithm.use_entropy_loss or algorithm.use_kl_loss
        skip_idle = algorithm.policy_loss_type in PROPORTIONAL_LOSSES and not regularised
        return score_responses(self.network, run, algorithm.temperature, algorithm.use_entropy_loss, skip_idle)

    def _loss(self, batch: TrainingInputBatch, scores: TokenValues, share: float) -> tuple[torch.Tensor, Metrics]:
        algorithm, mask, logprobs = self._cfg.algorithm, batch["loss_mask"], scores.values
        # The trainer has already divided the advantages for the whole mini-batch, so this term is not weighted.
        policy_loss, loss_metrics = PolicyLossRegistry.get(algorithm.policy_loss_type)(
            logprobs,
            batch.get("action_log_probs"),
            batch["advantages"],
            config=algorithm,
            loss_mask=mask,
            rollout_logprobs=batch.get("rollout_logprobs"),
        )
        loss, entropy = policy_loss, masked_mean(scores.entropies, mask)
        if algorithm.use_entropy_loss:
            loss = loss - share * algorithm.entropy_loss_coef * entropy
        status = {f"loss_metrics/{name}": value for name, value in loss_metrics.items()}
        if algorithm.use_kl_loss:
            divergence = compute_approx_kl(logprobs, batch["base_action_log_probs"], mask, algorithm.kl_estimator_type)
            kl = masked_mean(divergence, mask, dim=-1).mean()
            loss = loss + share * algorithm.kl_loss_coef * kl
            status["policy_kl"] = kl.item()
        return loss, {
            "final_loss": loss.item(),
            "policy_loss": policy_loss.item(),
            "policy_entropy": entropy.item(),
            "response_length": logprobs.shape[1],
            "policy_lr": self._rate,
            **status,
            **compute_minibatch_rollout_logprob_diff_metrics(logprobs, batch.get("rollout_logprobs"), mask),
        }


class CriticLearner(Learner):
    def _score(self, run: list[TrainingInputBatch]) -> TokenValues:
        return score_responses(self.network, run)

    def _loss(self, batch: TrainingInputBatch, scores: TokenValues, share: float) -> tuple[torch.Tensor, Metrics]:
        mask, values = batch["loss_mask"], scores.values
        loss, clipped = ppo_critic_loss(values, batch["values"], batch["returns"], self._cfg.algorithm, mask)
        return loss * share, {
            "critic_loss": loss.item(),
            "values_mean": masked_mean(values, mask).item(),
            "values_clipfrac": clipped or 0.0,
            "critic_lr": self._rate,
        }
