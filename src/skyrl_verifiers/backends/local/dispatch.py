"""What SkyRL's trainer asks of its workers, done on one device in this process."""

from pathlib import Path

import torch
from skyrl.backends.skyrl_train.distributed.dispatch import WorkerOutput
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.io import io
from skyrl.train.config import TrainerConfig
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.backends.local.batches import passes, score_responses
from skyrl_verifiers.backends.local.engine import LocalEngine
from skyrl_verifiers.backends.local.learner import CriticLearner, Learner, PolicyLearner
from skyrl_verifiers.backends.local.network import LanguageModel, Network, load_critic, load_language_model
from skyrl_verifiers.buckets import on_disk


class LocalDispatch:
    """Stands in for SkyRL's `WorkerDispatch`. `model` is "policy", "critic" or "ref"."""

    def __init__(self, cfg: TrainerConfig, policy: LanguageModel, engine: LocalEngine, total_steps: int) -> None:
        self._cfg, self._engine, self._compute = cfg, engine, policy.compute
        self._vision = policy.vision

        def updates(mini_batch_size: int) -> int:
            return total_steps * cfg.update_epochs_per_batch * (cfg.train_batch_size // mini_batch_size)

        self.learners: dict[str, Learner] = {
            "policy": PolicyLearner(policy, cfg, cfg.policy.optimizer_config, updates(cfg.policy_mini_batch_size))
        }
        if cfg.critic.model.path:
            critic = load_critic(cfg.critic, self._compute, self._vision)
            self.learners["critic"] = CriticLearner(
                critic, cfg, cfg.critic.optimizer_config, updates(cfg.critic_mini_batch_size)
            )
        self.networks: dict[str, Network] = {name: learner.network for name, learner in self.learners.items()}
        if cfg.algorithm.use_kl_loss or cfg.algorithm.use_kl_in_reward:
            self.init_model("ref", cfg.ref.model.path)
        self.num_updates = 0
        """Optimiser steps begun. While it stands still, so do the weights."""

    def init_model(self, model: str, path: str) -> None:
        self.networks.pop(model, None)  # Free the old reference first.
        self.networks[model] = load_language_model(self._cfg.ref, self._compute, path, self._vision).requires_grad_(
            False
        )

    @torch.no_grad()
    def forward(self, model: str, data: TrainingInputBatch) -> WorkerOutput:
        network = self.networks[model]
        temperature = self._cfg.algorithm.temperature  # The reference's too, or a KL term would not start at zero.
        key = "values" if model == "critic" else "logprobs"
        rows = []
        with self._engine.model_lock:
            network.eval()
            for run, _ in passes(network, data.chunk(1)):
                rows += score_responses(network, run, temperature).values.tolist()
        return WorkerOutput(loss_fn_outputs=[{key: row} for row in rows])

    forward_from_staged = forward

    def stage_data(
        self, model: str, data: TrainingInputBatch, boundaries: list[tuple[int, int]]
    ) -> list[TrainingInputBatch]:
        return [data[start:end] for start, end in boundaries]

    def forward_backward_from_staged(self, model: str, chunk: TrainingInputBatch) -> WorkerOutput:
        with self._engine.model_lock:
            return WorkerOutput(metrics=self.learners[model].forward_backward(chunk))

    def optim_step(self, model: str) -> float | None:
        self.num_updates += 1
        with self._engine.changing_weights():
            norm = self.learners[model].step()
        self._engine.weight_version = self.learners["policy"].num_updates
        return norm

    def save_checkpoint(self, model: str, folder: str, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        with io.local_work_dir(folder) as local:
            self.learners[model].save(Path(local))
        if model == "policy" and self._cfg.update_ref_every_epoch and "ref" in self.networks:
            with io.local_work_dir(_reference_beside(folder)) as local:
                self.networks["ref"].export(Path(local))

    def load_checkpoint(self, model: str, folder: str, **what_to_load: bool) -> None:
        with on_disk(folder) as local, self._engine.changing_weights():
            self.learners[model].load(local)
        self._engine.weight_version = self.learners["policy"].num_updates
        if model == "policy" and "ref" in self.networks and io.exists(reference := _reference_beside(folder)):
            with on_disk(reference) as local:
                self.init_model("ref", str(local))

    def save_hf_model(self, model: str, folder: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self.networks[model].export(Path(folder))
        tokenizer.save_pretrained(folder)

    def get_lcm_dp_size(self) -> int:
        return 1

    def get_timing_metrics(self) -> dict[str, float]:
        return {}

    # The engine samples from the very weights that are trained, and nothing is offloaded or saved in the background.

    async def save_weights_for_sampler(self) -> None:
        return None

    def _nothing_to_do(self, *args: object) -> None:
        return None

    init_weight_sync_state = empty_cache = finalize_pending_saves = _nothing_to_do


def _reference_beside(policy: str) -> str:
    return f"{policy.rpartition('/')[0]}/ref"
