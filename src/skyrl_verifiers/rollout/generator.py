"""`VerifiersGenerator`: a Verifiers environment as the source of SkyRL's rollouts and rewards."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import IO, Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.generators.base import GeneratorInput, GeneratorInterface, GeneratorOutput
from skyrl.train.generators.utils import get_custom_chat_template

from skyrl_verifiers.config.rollout import RolloutOptions, check_engine_features
from skyrl_verifiers.data.original import OriginalRows, is_original
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.output import commonest_failure, generator_output
from skyrl_verifiers.rollout.pool import Site
from skyrl_verifiers.rollout.runner import Arena, Entry
from skyrl_verifiers.rollout.session import Limits, Policy
from skyrl_verifiers.types import Episode, Task


def custom_chat_template(generator_cfg: Any) -> str | None:
    try:
        template = get_custom_chat_template(generator_cfg.chat_template)
    except ValueError as error:
        raise UserError(f"generator.chat_template is wrong: {error}. For a file, set its source to 'file'.") from error
    return template and template.removeprefix("\ufeff")


class VerifiersGenerator(GeneratorInterface):
    """Plays the tasks that `skyvf prepare` exported, and returns exactly the tokens that were sampled.

    It works with SkyRL's stock `GeneratorConfig` and trainers. `model_name` is the name to sample from, as given by
    SkyRL's `resolve_policy_model_name`. Workers start with the first batch and stay until `aclose`.
    """

    def __init__(
        self,
        generator_cfg: Any,
        inference_engine_client: Any,
        tokenizer: Any,
        model_name: str,
        options: RolloutOptions | None = None,
    ) -> None:
        check_engine_features(generator_cfg)
        self.generator_cfg, self.tokenizer = generator_cfg, tokenizer
        self._options = options or RolloutOptions()
        self._format = chat_format(
            tokenizer, custom_chat_template(generator_cfg), generator_cfg.chat_template_kwargs, self._options.renderer
        )
        self._engine = Engine(
            inference_engine_client, model_name, generator_cfg.use_cache_salt, self._options.engine_timeout
        )
        self._arena: Arena | None = None
        self._reporter = Reporter()
        self._worker_log: IO[str] | None = None
        self._site = Site()
        self._observer: Callable[[list[Episode]], None] = lambda episodes: None

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        entries = _entries(input_batch)
        metadata = input_batch.get("batch_metadata")
        evaluating = metadata is not None and metadata.training_phase == "eval"
        sampling = self._engine.sampling(self._sampling_params(input_batch, evaluating))
        arena = await self._running_arena()
        with self._progress(evaluating, len(entries)) as advance:
            episodes = await arena.play(entries, sampling, advance)
        if self._switch("zero_reward_on_non_stop", "zero_truncated_completions"):
            episodes = [zero_truncated(episode) for episode in episodes]
        if cause := commonest_failure(episodes):
            count = sum(episode.failure is not None for episode in episodes)
            self._reporter.warn(f"{count} of {len(episodes)} episodes failed and are not trained on. {cause}")
        self._played(evaluating, episodes)
        return generator_output(
            episodes,
            filler_id=self._format.stop_ids[0],
            step_wise=self.generator_cfg.step_wise_trajectories,
            mask_truncated=self._switch("apply_overlong_filtering", "mask_truncated_completions"),
        )

    async def aclose(self) -> None:
        """Stop the workers and the gateway. A later batch starts them again."""
        arena, self._arena = self._arena, None
        if arena is not None and not arena.life.done():
            await arena.close()

    def _progress(self, evaluating: bool, count: int) -> AbstractContextManager[Callable[[], None]]:
        return self._reporter.progress("Evaluating" if evaluating else "Rollouts", count)

    def _played(self, evaluating: bool, episodes: list[Episode]) -> None:
        self._observer(episodes)

    def _switch(self, name: str, alias: str) -> bool:
        return bool(getattr(self.generator_cfg, name) or getattr(self.generator_cfg, alias, False))

    def _sampling_params(self, input_batch: GeneratorInput, evaluating: bool) -> dict[str, Any]:
        """The batch's settings, over those of the config for the same phase."""
        config = self.generator_cfg.eval_sampling_params if evaluating else self.generator_cfg.sampling_params
        params = get_sampling_params_for_backend("vllm", config)
        if config.repetition_penalty != 1:  # SkyRL leaves this one out.
            params["repetition_penalty"] = config.repetition_penalty
        return {**params, **(input_batch.get("sampling_params") or {})}

    async def _running_arena(self) -> Arena:
        if self._arena is None or self._arena.life.done():
            configured = self.generator_cfg.inference_engine.engine_init_kwargs.get("max_model_len")
            window = await self._engine.context_window(configured, self.tokenizer)
            max_total = min(filter(None, (window, self._options.max_episode_tokens)), default=None)
            limits = Limits(self.generator_cfg.max_input_length, max_total, self._options.max_turns)
            if self._arena is None or self._arena.life.done():  # An overlapping batch may have made one meanwhile.
                arguments = self.generator_cfg.chat_template_kwargs
                policy = Policy(
                    self._engine, self._format, limits, self._options.append_only, arguments, self.tokenizer
                )
                self._arena = Arena(policy, self._options, self._reporter, self._worker_log, self._site)
        return self._arena


class RunGenerator(VerifiersGenerator):
    """The generator with what our own trainer needs besides. It is not public."""

    def attach(self, reporter: Reporter, worker_log: IO[str], site: Site) -> None:
        self._reporter, self._worker_log, self._site = reporter, worker_log, site

    def observe(self, observer: Callable[[list[Episode]], None]) -> None:
        self._observer = observer

    async def start(self, tasks: Iterable[Task]) -> None:
        """Start the workers now, so that an environment that cannot run is found before training."""
        arena = await self._running_arena()
        pools = [await arena.pool(task) for task in tasks]
        await asyncio.gather(*(pool.started() for pool in pools))


def _entries(input_batch: GeneratorInput) -> list[Entry]:
    count = len(input_batch["prompts"])
    extras = input_batch.get("env_extras") or [{}] * count
    ids = input_batch.get("trajectory_ids") or [None] * count
    if count == 0 or not count == len(extras) == len(ids):
        raise ValueError(
            f"A batch of {count} prompts came with {len(extras)} env_extras and {len(ids)} trajectory_ids."
        )
    entries, original = [], OriginalRows(Store())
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
        entries.append(Entry(task, extra.get("data_source") or task.environment, group, sample))
    return entries


def zero_truncated(episode: Episode) -> Episode:
    zeroed = [item if item.stop_reason == "stop" else replace(item, reward=0.0) for item in episode.trajectories]
    return replace(episode, trajectories=zeroed)
