"""`VerifiersGenerator`: a Verifiers environment as the source of SkyRL's rollouts and rewards."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import IO

from skyrl.backends.skyrl_train.inference_servers.base import InferenceEngineInterface
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import GeneratorInput, GeneratorInterface, GeneratorOutput
from skyrl.train.generators.utils import get_custom_chat_template
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.config.judge import JudgeOptions
from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.config.vision import GRID
from skyrl_verifiers.data.original import OriginalRows, is_original
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import ChatFormat, chat_format
from skyrl_verifiers.rollout.chat.vision import Vision, vision_of
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.output import generator_output, images_of_rows
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.rollout.runner import Runner
from skyrl_verifiers.rollout.scores import commonest_failure, num_failed
from skyrl_verifiers.types import Episode, EpisodeRequest, Task


def custom_chat_template(generator_cfg: GeneratorConfig) -> str | None:
    try:
        template = get_custom_chat_template(generator_cfg.chat_template)
    except ValueError as error:
        raise UserError(f"generator.chat_template is wrong: {error}. For a file, set its source to 'file'.") from error
    return template and template.removeprefix("\ufeff")


def configured_format(tokenizer: PreTrainedTokenizerBase, cfg: GeneratorConfig, options: RolloutOptions) -> ChatFormat:
    vision = vision_of(tokenizer.name_or_path, cfg, options)
    return chat_format(tokenizer, custom_chat_template(cfg), cfg.chat_template_kwargs, options.renderer, vision)


class VerifiersGenerator(GeneratorInterface):
    """Plays the tasks that `skyvf prepare` exported, and returns exactly the tokens that were sampled.

    It works with SkyRL's stock `GeneratorConfig` and trainers. `model_name` is the name to sample from, as given by
    SkyRL's `resolve_policy_model_name`. Workers start with the first batch and stay until `aclose`.
    """

    def __init__(
        self,
        generator_cfg: GeneratorConfig,
        inference_engine_client: InferenceEngineInterface,
        tokenizer: PreTrainedTokenizerBase,
        model_name: str,
        options: RolloutOptions | None = None,
        *,
        judge: JudgeOptions | None = None,
        reporter: Reporter | None = None,
        worker_log: IO[str] | None = None,
        placement: WorkerPlacement | None = None,
    ) -> None:
        self.generator_cfg, self.tokenizer = generator_cfg, tokenizer
        options = options or RolloutOptions()
        chat = configured_format(tokenizer, generator_cfg, options)
        self._engine = Engine(inference_engine_client, model_name, chat, generator_cfg, options)
        self._reporter, self._worker_log, self._placement = reporter or Reporter(), worker_log, placement
        self._judge = judge
        self._runner: Runner | None = None
        self._observer: Callable[[list[Episode]], None] = lambda episodes: None
        self.gives_pixels = True
        """Our own trainer turns this off, and makes the tensors of only the rows that it trains on."""

    @property
    def vision(self) -> Vision | None:
        return self._engine.chat.vision

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        episodes = await self.play(input_batch, "Evaluating" if is_evaluation(input_batch) else "Rollouts")
        self._observer(episodes)
        return self.output(episodes, is_evaluation(input_batch))

    async def play(self, input_batch: GeneratorInput, label: str | None) -> list[Episode]:
        requests = _requests(input_batch)
        policy = await self._engine.policy(is_evaluation(input_batch), input_batch.get("sampling_params"))
        zero_cut_off = self._switch("zero_reward_on_non_stop", "zero_truncated_completions")
        episodes = await self._running().play(requests, policy, label, zero_cut_off)
        if cause := commonest_failure(episodes):
            failed = num_failed(episodes)
            self._reporter.warn(f"{failed} of {len(episodes)} episodes failed and are not trained on. {cause}")
        return episodes

    def output(self, episodes: list[Episode], evaluated: bool = False) -> GeneratorOutput:
        cfg = self.generator_cfg
        with_support = cfg.inference_engine.enable_return_sample_support_set and not evaluated
        output = generator_output(
            episodes,
            filler_id=self._engine.chat.stop_ids[0],
            step_wise=cfg.step_wise_trajectories,
            mask_truncated=self._switch("apply_overlong_filtering", "mask_truncated_completions"),
            top_k=cfg.sampling_params.top_k if with_support else None,
        )
        if self.vision and self.gives_pixels and not evaluated and any(images := images_of_rows(output)):
            if (family := self.vision.family).layout != GRID:
                raise UserError(f"SkyRL's own workers cannot show images to {family.name}. Train with `skyvf train`.")
            output |= self.vision.of_rows(images)
        return output

    def observe(self, observer: Callable[[list[Episode]], None]) -> None:
        """`observer` is given the episodes of every batch from now on."""
        self._observer = observer

    async def start(self, tasks: Iterable[Task]) -> None:
        await self._running().start(tasks)

    async def aclose(self) -> None:
        """Stop the workers and the gateway. A later batch starts them again."""
        runner, self._runner = self._runner, None
        if runner is not None and not runner.life.done():
            await runner.close()

    def _running(self) -> Runner:
        if self._runner is None or self._runner.life.done():
            self._runner = Runner(self._engine.options, self._reporter, self._worker_log, self._placement, self._judge)
        return self._runner

    def _switch(self, name: str, alias: str) -> bool:
        return bool(getattr(self.generator_cfg, name) or getattr(self.generator_cfg, alias, False))


def is_evaluation(input_batch: GeneratorInput) -> bool:
    metadata = input_batch.get("batch_metadata")
    return metadata is not None and metadata.training_phase == "eval"


def _requests(input_batch: GeneratorInput) -> list[EpisodeRequest]:
    count = len(input_batch["prompts"])
    extras = input_batch.get("env_extras") or [{}] * count
    ids = input_batch.get("trajectory_ids") or [None] * count
    if count == 0 or not count == len(extras) == len(ids):
        raise ValueError(
            f"A batch of {count} prompts came with {len(extras)} env_extras and {len(ids)} trajectory_ids."
        )
    requests, original = [], OriginalRows(Store())
    for index, (extra, trajectory) in enumerate(zip(extras, ids, strict=True)):
        try:
            if is_original(extra["verifiers"]):
                extra = original.convert({**extra, "prompt": input_batch["prompts"][index]})
            task = Task(*(extra["verifiers"][field.name] for field in fields(Task)))
        except (KeyError, TypeError) as error:
            raise UserError(
                f"Row {index} of the batch is not a Verifiers task. Use data from `skyvf prepare`."
            ) from error
        group, sample = (trajectory.instance_id, trajectory.repetition_id) if trajectory else (str(index), 0)
        requests.append(EpisodeRequest(task, extra.get("data_source") or task.environment, group, sample))
    return requests
