"""SkyRL's trainer, with failed episodes and filtered groups left out, and everything recorded in the run folder."""

from collections.abc import Callable
from typing import Any

import torch
from skyrl.train.generators.utils import slice_generator_output

from skyrl_verifiers.algorithms.advantages import TOKEN_ESTIMATORS, token_rewards
from skyrl_verifiers.algorithms.groups import Spread, kept_groups, spread_metrics, spreads
from skyrl_verifiers.config.method_rules import GROUP_ESTIMATORS
from skyrl_verifiers.data.order import TaskLoader
from skyrl_verifiers.errors import RunError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.output import commonest_failure, rollout_metrics
from skyrl_verifiers.trainer.budget import FailureBudget
from skyrl_verifiers.trainer.metrics import evaluation_metrics, metrics_by_source
from skyrl_verifiers.trainer.selection import (
    baselines,
    scored_rows,
    spans_after_removal,
    spans_of_groups,
    trainable_rows,
)
from skyrl_verifiers.trainer.updates import EPISODE_SCORES, UpdatingTrainer
from skyrl_verifiers.types import Episode

SCORES = ("avg_score", "pass_at_", "mean_positive_reward")
BOUNDARIES = ("policy_mini_batch_boundaries", "policy_prompt_boundaries", "critic_mini_batch_boundaries")


class VerifiersTrainer(UpdatingTrainer):
    """`record` is given the step, the phase and the episodes of each batch that is trained on or evaluated."""

    all_metrics: dict[str, float]
    dynamic_sampling_state: dict[str, Any] | None

    def __init__(
        self, *args: Any, record: Callable[[int, str, list[Episode]], None], reporter: Reporter, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._record, self._reporter = record, reporter
        self._episodes: list[Episode] = []
        self._step_episodes: list[Episode] = []
        self._trained_rows: list[int] = []
        self._scores: list[float] = []
        self._sources: dict[str, str] = {}
        self._budget = FailureBudget(self.cfg.rollout, self.total_training_steps)
        self._several_sources = self.train_dataset.num_sources() > 1
        self.generator.observe(self._episodes.extend)

    def build_task_loader(self) -> tuple[TaskLoader, int]:
        trainer = self.cfg.trainer
        # SkyRL abandons a step that is still resampling when an epoch ends, and might never finish one.
        endless = trainer.algorithm.dynamic_sampling.type is not None
        loader = TaskLoader(self.train_dataset, trainer.train_batch_size, trainer.seed, trainer.epochs, endless)
        available = len(loader) * trainer.epochs
        return loader, min(available, trainer.max_training_steps or available)

    async def generate(self, input_batch: Any) -> Any:
        torch.manual_seed(self.cfg.trainer.seed + self.global_step)  # So that a checkpoint needs no random state.
        self._episodes.clear()
        output = await super().generate(input_batch)
        self._step_episodes += self._episodes  # Dynamic sampling draws several batches for one step.
        return output

    def handle_dynamic_sampling(self, generator_output: Any, uids: list[str]) -> tuple[Any, list[str], bool]:
        all_alike = len(set(zip(uids, generator_output["rewards"], strict=True))) == len(set(uids)) < len(uids)
        limit = self.cfg.trainer.algorithm.dynamic_sampling.max_sample_batches
        if not scored_rows(generator_output):  # Drawing again would hide that everything fails.
            self._record(self.global_step, "train", self._step_episodes)
            self._budget.spend(self._episodes, trainable=False)
        if all_alike:  # SkyRL fails an assertion on a batch of which it would keep nothing.
            state = self.dynamic_sampling_state = self.dynamic_sampling_state or {"sample_batch_count": 0}
            state["sample_batch_count"] += 1
            if not 0 < limit <= state["sample_batch_count"]:
                return generator_output, uids, True
        else:
            try:
                return super().handle_dynamic_sampling(generator_output, uids)
            except RuntimeError as error:
                if "dynamic sampling limit" not in str(error):
                    raise
        raise RunError(
            "Dynamic sampling found too few tasks whose rewards differ within "
            "trainer.algorithm.dynamic_sampling.max_sample_batches. Raise that, or use tasks of another difficulty."
        )

    def postprocess_generator_output(
        self,
        generator_output: Any,
        uids: list[str],
        metrics_generator_output: Any = None,
        metrics_uids: list[str] | None = None,
    ) -> tuple[Any, list[str]]:
        """The last two arguments, if given, also hold the groups that the asynchronous trainer has dropped."""
        episodes, self._step_episodes = self._step_episodes, []
        self._record(self.global_step, "train", episodes)
        self.all_metrics.update(rollout_metrics(episodes))
        if self._several_sources:
            self.all_metrics.update(metrics_by_source("train", episodes, self.cfg.generator.n_samples_per_prompt))
        self._scores = list(generator_output["rewards"])
        self._sources = {episode.group: episode.data_source for episode in episodes}
        estimator = self.cfg.trainer.algorithm.advantage_estimator
        compared = estimator in GROUP_ESTIMATORS or self.cfg.advantage.normalises_by_task or self.cfg.filter.active
        self._trained_rows = trainable_rows(
            generator_output, uids, compared and self.cfg.generator.n_samples_per_prompt > 1
        )
        self._budget.spend(episodes, trainable=bool(self._trained_rows))
        groups = spreads(episodes)
        self.all_metrics.update(spread_metrics("rollout/in_group_", groups.values()))
        if self.cfg.filter.active and self._trained_rows:
            self._filter(groups, uids)
        played, played_uids = metrics_generator_output or generator_output, metrics_uids or uids
        if scored := scored_rows(played):
            measured = slice_generator_output(played, scored), [played_uids[row] for row in scored]
            return super().postprocess_generator_output(generator_output, uids, *measured)
        return super().postprocess_generator_output(generator_output, uids)

    def _filter(self, groups: dict[str, Spread], uids: list[str]) -> None:
        candidates = {uids[row]: groups[uids[row]].std for row in self._trained_rows}
        kept = kept_groups(candidates, self.cfg.filter, self.cfg.trainer.train_batch_size)
        self._trained_rows = [row for row in self._trained_rows if uids[row] in kept]
        self.all_metrics.update(spread_metrics("rollout/chosen_in_group_", (groups[uid] for uid in kept)))
        self.all_metrics["filter/num_kept"] = len(kept)
        if not kept:
            self._reporter.note(f"The filter kept no group in step {self.global_step}, so its update is skipped.")

    def convert_to_training_input(self, generator_output: Any, uids: list[str]) -> Any:
        rows = self._trained_rows or list(range(len(uids)))
        output, scores = slice_generator_output(generator_output, rows), [self._scores[row] for row in rows]
        options = self.cfg.advantage
        # A group estimator only adds a row's rewards up again, and rounding would then tell equal episodes apart.
        by_turn = options.turn_rewards and self.cfg.trainer.algorithm.advantage_estimator in TOKEN_ESTIMATORS
        output["rewards"] = token_rewards(output, scores, self._sources, options, by_turn)
        # SkyRL insists on whole groups when it lays out mini-batches, and looks only at the uids to do so.
        batch = super().convert_to_training_input(output, uids)
        names = baselines(generator_output, uids)
        padding = batch.metadata["uids"][len(uids) :]
        batch.metadata["uids"] = [names[row] for row in rows] + padding
        batch.metadata[EPISODE_SCORES] = scores + [0.0] * len(padding)
        sizes = (self.cfg.trainer.policy_mini_batch_size, 1, self.cfg.trainer.critic_mini_batch_size)
        for key, size in zip(BOUNDARIES, sizes, strict=True):
            if key in batch.metadata and self.cfg.filter.active:  # The groups that are left make full mini-batches.
                batch.metadata[key] = spans_of_groups([uids[row] for row in rows], size)
            elif key in batch.metadata:
                batch.metadata[key] = spans_after_removal(batch.metadata[key], rows)
        return batch

    def fwd_logprobs_values_reward(self, training_input: Any) -> Any:
        return super().fwd_logprobs_values_reward(training_input) if self._trained_rows else training_input

    def apply_reward_kl_penalty(self, data: Any) -> Any:
        return super().apply_reward_kl_penalty(data) if self._trained_rows else data

    def compute_advantages_and_returns(self, data: Any) -> Any:
        return super().compute_advantages_and_returns(data) if self._trained_rows else data

    def train_critic_and_policy(self, data: Any) -> dict[str, float]:
        self.all_metrics["trainer/skipped_update"] = int(not self._trained_rows)
        if self._trained_rows:
            return super().train_critic_and_policy(data)
        if self.all_metrics["rollout/num_failed"] == self.all_metrics["rollout/num_episodes"]:
            self.all_metrics = {key: value for key, value in self.all_metrics.items() if not key.startswith("reward/")}
        return {}

    async def eval(self, vllm_metrics_scraper: Any = None) -> dict[str, float]:
        self._episodes.clear()
        metrics = await super().eval(vllm_metrics_scraper)
        episodes = list(self._episodes)
        self._record(self.global_step, "eval", episodes)
        if self.global_step == 0 and all(episode.failure for episode in episodes):
            raise RunError(f"Every episode of the first evaluation failed. {commonest_failure(episodes)}")
        # SkyRL's scores count the rows that stand in for failed episodes.
        others = {key: value for key, value in metrics.items() if not key.rpartition("/")[2].startswith(SCORES)}
        return others | evaluation_metrics(episodes, self.cfg.generator.eval_n_samples_per_prompt)
