"""SkyRL's trainer, with failed episodes and filtered groups left out, and everything recorded in the run folder.

The methods that SkyRL's loop calls stand here in the order of a step. The work is in the parts that they call.
"""

import copy

import torch
from skyrl.backends.skyrl_train.inference_servers.base import InferenceEngineInterface
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.generators.base import GeneratorInput, GeneratorOutput
from skyrl.train.generators.utils import prepare_generator_input, slice_generator_output
from skyrl.train.utils import Timer
from skyrl.train.utils.trainer_utils import DynamicSamplingState, ResumeMode
from skyrl.train.utils.utils import ResolvedPlacementGroup
from skyrl.train.utils.vllm_metrics_scraper import VLLMMetricsScraper

from skyrl_verifiers.algorithms.advantages import TOKEN_ESTIMATORS, whitened
from skyrl_verifiers.algorithms.collapse import DEVIATION, CollapseWatch
from skyrl_verifiers.algorithms.worker_loss import finished_metrics
from skyrl_verifiers.config.methods import RANDOM
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.teacher import has_teacher, is_served, trains_on_reward
from skyrl_verifiers.data.order import TaskLoader
from skyrl_verifiers.errors import RunError
from skyrl_verifiers.rollout.engine import sampling_settings
from skyrl_verifiers.rollout.generator import VerifiersGenerator
from skyrl_verifiers.rollout.output import images_of_rows
from skyrl_verifiers.rollout.scores import commonest_failure, evaluation_metrics, metrics_by_source, rollout_metrics
from skyrl_verifiers.runs.checkpoints import Progress
from skyrl_verifiers.runs.rollouts import write_rollouts
from skyrl_verifiers.runs.teacher_kl import REWARDED
from skyrl_verifiers.trainer import several_rows, updates
from skyrl_verifiers.trainer.batch import Batch, build_batch, mini_batch_spans, scored_rows
from skyrl_verifiers.trainer.budget import FailureBudget
from skyrl_verifiers.trainer.checkpointer import Checkpointer
from skyrl_verifiers.trainer.context import Models, RunContext
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.skyrl_internals import HookedTrainer
from skyrl_verifiers.trainer.task_chooser import TaskChooser
from skyrl_verifiers.trainer.teacher import Teacher, add_teacher_term, lay_out_logprobs, without_rewards
from skyrl_verifiers.trainer.teacher_server import served_teacher
from skyrl_verifiers.types import Episode

SKYRL_SCORES = ("avg_score", "pass_at_", "mean_positive_reward")


class VerifiersTrainer(HookedTrainer):
    cfg: RunConfig
    generator: VerifiersGenerator
    train_dataloader: TaskLoader
    all_metrics: dict[str, float]
    dynamic_sampling_state: DynamicSamplingState | None
    teacher: Teacher | None = None
    _batch: Batch

    def __init__(
        self,
        run: RunContext,
        models: Models,
        loggers: Loggers,
        engine: InferenceEngineInterface,
        generator: VerifiersGenerator,
        colocate_pg: ResolvedPlacementGroup | None = None,
    ) -> None:
        inputs, start = run.inputs, run.start
        cfg = copy.deepcopy(inputs.cfg)  # It will say where to resume from, which config.yaml must not.
        train, validation = inputs.data.train, inputs.data.validation or None
        super().__init__(cfg, loggers, inputs.tokenizer, train, engine, generator, colocate_pg, validation)
        run.log_to_file()  # SkyRL has just set up a log with colours and a background queue.
        self.trajectory_logger = several_rows.RowLogger()
        self._run, self._models = run, models
        self._played: list[Episode] = []
        """The episodes of the generator's last call, or of a whole evaluation."""
        self._step_episodes: list[Episode] = []
        """Dynamic sampling draws several batches for one step."""
        generator.observe(self._played.extend)
        generator.gives_pixels = False
        self._several_sources = train.num_sources() > 1
        self._noted_rows = False

        history = [row for row in run.folder.read_metrics() if 0 < row["step"] <= start.step]
        self._collapse = CollapseWatch(cfg.collapse, history)
        self._budget = FailureBudget(cfg.rollout, self.total_training_steps)
        self.checkpointer = Checkpointer(cfg.trainer, start, self._save_models)
        self._chooser = TaskChooser(inputs, self._scout, run.reporter) if cfg.curriculum.name != RANDOM else None
        if self._chooser and start.curriculum:
            self._chooser.curriculum.restore(start.curriculum)
        updates.register_methods(cfg, run.own)
        if start.step:
            self.resume_mode = ResumeMode.FROM_PATH
            cfg.trainer.resume_path = str(self.checkpointer.folders.folder(start.step))
            cfg.trainer.eval_before_train = False

    # Before the first step.

    def build_task_loader(self) -> tuple[TaskLoader, int]:
        trainer = self.cfg.trainer
        # SkyRL abandons a step that is still resampling when an epoch ends, and might never finish one.
        endless = trainer.algorithm.dynamic_sampling.type is not None
        loader = TaskLoader(self.train_dataset, trainer.train_batch_size, trainer.seed, trainer.epochs, endless)
        available = len(loader) * trainer.epochs
        return loader, available if trainer.max_training_steps is None else min(available, trainer.max_training_steps)

    def build_models(self, *worker_classes: type) -> None:
        steps = self.total_training_steps
        self.total_training_steps = updates.scheduled_steps(self.cfg, steps)  # It sets the rate's schedule.
        self._models.build_models(*worker_classes)
        self.total_training_steps = steps
        if has_teacher(self.cfg):
            started = served_teacher(self.cfg.trainer.teacher) if is_served(self.cfg) else self._models.start_teacher()
            self.teacher = Teacher(*started, max(self.tokenizer.get_vocab().values()) + 1, self._run.reporter)

    def load_checkpoints(self) -> tuple[object, ...]:
        loaded = super().load_checkpoints()
        self.global_step = loaded[0]
        self.train_dataloader.batches_drawn = self._run.start.batches_drawn  # SkyRL only warns if its own copy is bad.
        if self.cfg.trainer.update_ref_every_epoch and self.ref_model:
            if self.resumes_with_a_new_reference():
                self._models.renew_reference()
            else:
                self._models.restore_reference()
        return loaded

    def resumes_with_a_new_reference(self) -> bool:
        """SkyRL renews the reference after it has saved an epoch's last step."""
        return self.global_step % len(self.train_dataloader) == 0

    async def train(self) -> None:
        try:
            await super().train()
        finally:
            if self._chooser:
                self._chooser.source.close()

    async def aclose(self) -> None:
        await self.generator.aclose()
        if self.teacher:
            await self.teacher.client.aclose()

    # 1. Play the step's tasks.

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        # SkyRL makes the controller after it has loaded the checkpoint, and does not save it.
        start = self._run.start
        adaptive = self.reward_kl_controller and self.cfg.trainer.algorithm.kl_ctrl.type == "adaptive"
        if adaptive and self.checkpointer.trained is start and start.kl_coefficient is not None:
            self.reward_kl_controller.value = start.kl_coefficient
        if self._chooser:
            await self._chooser.fill(input_batch, self.global_step)
        torch.manual_seed(self.cfg.trainer.seed + self.global_step)  # So that a checkpoint needs no random state.
        self._played.clear()
        output = await super().generate(input_batch)
        self._step_episodes += self._played
        if self._chooser:
            self._chooser.observe(self._played)
        if self.teacher:
            with Timer("teacher", self.all_timings):
                await self.teacher.annotate(output)
        return output

    async def _scout(self, input_batch: GeneratorInput) -> list[Episode]:
        self._played.clear()
        await self.generator.generate(input_batch)
        return list(self._played)

    def handle_dynamic_sampling(
        self, generator_output: GeneratorOutput, uids: list[str]
    ) -> tuple[GeneratorOutput, list[str], bool]:
        compared = self.cfg.generator.n_samples_per_prompt > 1
        rows = several_rows.rows_to_sample_from(self._played, uids) if compared else list(range(len(uids)))
        groups, rewards = [uids[row] for row in rows], [generator_output["rewards"][row] for row in rows]
        all_alike = compared and len(set(zip(groups, rewards, strict=True))) == len(set(groups))
        limit = self.cfg.trainer.algorithm.dynamic_sampling.max_sample_batches
        if not scored_rows(generator_output):  # Drawing again would hide that everything fails.
            self._record("train", self._step_episodes)
            self._budget.spend(self._played, trainable=False)
        state = self.dynamic_sampling_state = self.dynamic_sampling_state or {"sample_batch_count": 0}
        if all_alike:  # SkyRL fails an assertion on a batch of which it would keep nothing.
            state["sample_batch_count"] += 1
            if not 0 < limit <= state["sample_batch_count"]:
                return generator_output, uids, True
        else:
            try:
                *_, draw_again = super().handle_dynamic_sampling(slice_generator_output(generator_output, rows), groups)
            except RuntimeError as error:
                if "dynamic sampling limit" not in str(error):
                    raise
            else:
                collected = state["collected_generator_output"], state["collected_uids"]
                return *several_rows.first_groups(*collected, self.cfg.trainer.train_batch_size), draw_again
        raise RunError(
            "Dynamic sampling found too few tasks whose rewards differ within "
            "trainer.algorithm.dynamic_sampling.max_sample_batches. Raise that, or use tasks of another difficulty."
        )

    # 2. Record the episodes, and build the batch.

    def postprocess_generator_output(
        self,
        generator_output: GeneratorOutput,
        uids: list[str],
        metrics_generator_output: GeneratorOutput | None = None,
        metrics_uids: list[str] | None = None,
    ) -> tuple[GeneratorOutput, list[str]]:
        """The last two arguments, if given, also hold the groups that the asynchronous trainer has dropped."""
        if self._chooser:
            scouted, metrics = self._chooser.end_step()
            self.all_metrics |= metrics
            if scouted:
                self._record("scout", scouted)
        episodes, self._step_episodes = self._step_episodes, []
        self._record("train", episodes)
        several_rows.check_forks(episodes, self.cfg)
        if not self._noted_rows and (text := several_rows.about_rows(episodes)):
            self._run.reporter.note(text)
            self._noted_rows = True
        self.all_metrics |= rollout_metrics(episodes)
        if self._several_sources:
            self.all_metrics |= metrics_by_source("train", episodes, self.cfg.generator.n_samples_per_prompt)
        self._batch = build_batch(episodes, generator_output, uids, self.cfg, self._run.own.filter)
        if not trains_on_reward(self.cfg):
            self._batch = without_rewards(self._batch)
        self._budget.spend(episodes, self._batch.trainable)
        self.all_metrics |= self._batch.metrics
        if self._batch.trainable and not self._batch.rows:
            self._run.reporter.note(f"The filter kept no group in step {self.global_step}, so its update is skipped.")
        played, played_uids = metrics_generator_output or generator_output, metrics_uids or uids
        if scored := scored_rows(played):
            measured = slice_generator_output(played, scored), [played_uids[row] for row in scored]
            return super().postprocess_generator_output(generator_output, uids, *measured)
        return super().postprocess_generator_output(generator_output, uids)

    def convert_to_training_input(self, generator_output: GeneratorOutput, uids: list[str]) -> TrainingInputBatch:
        batch = self._batch
        if not batch.rows:  # SkyRL's loop needs a batch even for a step that has no update.
            return super().convert_to_training_input(generator_output, uids)
        output = slice_generator_output(generator_output, batch.rows) | {"rewards": batch.token_rewards}
        if (vision := self.generator.vision) and any(images := images_of_rows(output)):
            output |= self._models.image_tensors(vision, images)
        # SkyRL insists on whole groups when it lays out mini-batches, and looks only at the uids to do so.
        data = super().convert_to_training_input(output, uids)
        padding = data.metadata["uids"][len(uids) :]
        data.metadata["uids"] = batch.baselines + padding
        data.metadata[updates.EPISODE_SCORES] = batch.scores + [0.0] * len(padding)
        data.metadata |= mini_batch_spans(batch, data.metadata, self.cfg)
        if self.teacher:
            lay_out_logprobs(data, output)
        return data

    # 3. Work out the advantages.

    def fwd_logprobs_values_reward(self, training_input: TrainingInputBatch) -> TrainingInputBatch:
        return super().fwd_logprobs_values_reward(training_input) if self._batch.rows else training_input

    def apply_reward_kl_penalty(self, data: TrainingInputBatch) -> TrainingInputBatch:
        if not self._batch.rows:
            return data
        plain = data["rewards"]
        data = super().apply_reward_kl_penalty(data)
        several_rows.gather_penalties(data["rewards"], plain, data.metadata.get("is_last_step", ()))
        return data

    @torch.no_grad()
    def compute_advantages_and_returns(self, data: TrainingInputBatch) -> TrainingInputBatch:
        if not self._batch.rows:
            return data
        if self.cfg.trainer.algorithm.advantage_estimator in TOKEN_ESTIMATORS:
            self.all_metrics |= updates.add_token_advantages(data, self.cfg, self._batch.states)
        else:
            data = super().compute_advantages_and_returns(data)
            if self.cfg.advantage.whiten:
                data["advantages"] = whitened(data["advantages"], data["loss_mask"])
        if self.teacher:
            self.all_metrics |= add_teacher_term(data, self.cfg.trainer.algorithm.opd.kl_coef)
        return data

    # 4. Update the models.

    def train_critic_and_policy(self, data: TrainingInputBatch) -> dict[str, float]:
        self.checkpointer.before_update()
        self.all_metrics["trainer/skipped_update"] = int(not self._batch.rows)
        status = super().train_critic_and_policy(data) if self._batch.rows else {}
        if self._batch.rows and self.cfg.algo.is_loss:
            self.all_metrics = finished_metrics(self.all_metrics, len(data.metadata["policy_mini_batch_boundaries"]))
        if self.all_metrics["rollout/num_failed"] == self.all_metrics["rollout/num_episodes"]:
            self.all_metrics = {key: value for key, value in self.all_metrics.items() if not key.startswith("reward/")}
        self.checkpointer.step_trained(self._progress(), self.dispatch.num_updates)
        # Equal rewards are no sign of collapse in a run that does not learn from them.
        watched = self.all_metrics if trains_on_reward(self.cfg) else self.all_metrics | {DEVIATION: None}
        if self._collapse.should_stop(watched, self._run.reporter):
            # As the run's last step, this one is evaluated and saved.
            self.cfg.trainer.max_training_steps = self.total_training_steps = self.global_step
            self.all_metrics["trainer/stopped_early"] = 1
        return status

    def update_ref_with_policy(self) -> None:
        self._models.renew_reference()

    # 5. Save and evaluate.

    def save_checkpoints(self) -> str:
        # SkyRL also saves at the end of every epoch, which with a dozen tasks is every step.
        if self.global_step % self.cfg.trainer.ckpt_interval == 0 or self.global_step >= self.total_training_steps:
            self.checkpointer.write(self.global_step)
        return str(self.checkpointer.folders.folder(self.global_step))

    def save_last_step(self) -> None:
        """For a run that is ending, whatever the interval."""
        checkpointer = self.checkpointer
        if checkpointer.can_save(self.dispatch.num_updates):
            self.global_step = checkpointer.trained.step
            if checkpointer.logged.step < self.global_step:
                self.flush_pending_metrics()
            checkpointer.write(self.global_step)
            checkpointer.commit()

    async def eval(self, vllm_metrics_scraper: VLLMMetricsScraper | None = None) -> dict[str, float]:
        self._played.clear()
        metrics = await super().eval(vllm_metrics_scraper)
        episodes = list(self._played)
        self._record("eval", episodes)
        if self.global_step == 0 and all(episode.failure for episode in episodes):
            raise RunError(f"Every episode of the first evaluation failed. {commonest_failure(episodes)}")
        # SkyRL's scores count the rows that stand in for failed episodes.
        others = {key: value for key, value in metrics.items() if not key.rpartition("/")[2].startswith(SKYRL_SCORES)}
        if self.teacher:
            others |= await self.teacher.held_out_metrics(await self._sampled_as_in_training(episodes))
            others[REWARDED] = int(trains_on_reward(self.cfg))
        return others | evaluation_metrics(episodes, self.cfg.generator.eval_n_samples_per_prompt)

    async def _sampled_as_in_training(self, evaluated: list[Episode]) -> list[Episode]:
        """Episodes of the held-out tasks. An evaluation's own are greedy by default, and those estimate no KL."""
        cfg = self.cfg.generator
        if sampling_settings(cfg, evaluating=True) == sampling_settings(cfg):
            return evaluated
        episodes, env_class = [], self.cfg.environment.env_class
        for tasks in self.eval_dataloader:
            batch, _ = prepare_generator_input(
                tasks, cfg.eval_n_samples_per_prompt, None, env_class, "train", self.global_step
            )
            episodes += await self.generator.play(batch, "Comparing with the teacher")
        return episodes

    def _progress(self) -> Progress:
        coefficient = float(self.reward_kl_controller.value) if self.reward_kl_controller else None
        curriculum = self._chooser.curriculum.state() if self._chooser else None
        return Progress(self.global_step, self.train_dataloader.batches_drawn, coefficient, curriculum)

    def _save_models(self) -> None:
        super().save_checkpoints()
        self.dispatch.finalize_pending_saves("policy")  # Megatron may write in the background.

    def _record(self, phase: str, episodes: list[Episode]) -> None:
        write_rollouts(self._run.folder.rollouts, self.global_step, phase, episodes)
