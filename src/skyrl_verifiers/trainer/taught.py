"""A trainer whose tasks a curriculum chooses."""

from typing import Any

from skyrl.train.generators.utils import prepare_generator_input

from skyrl_verifiers.algorithms.curricula.buffer import Level
from skyrl_verifiers.algorithms.curricula.scores import Outcome
from skyrl_verifiers.algorithms.curricula.teachers import Teacher, teacher_for
from skyrl_verifiers.algorithms.groups import comparable
from skyrl_verifiers.config.methods import RANDOM
from skyrl_verifiers.trainer.levels import LevelSource
from skyrl_verifiers.trainer.trainer import VerifiersTrainer
from skyrl_verifiers.types import Episode


class TaughtTrainer(VerifiersTrainer):
    """The loader only counts the batches and names their groups.

    The tasks are chosen in `generate`, where the engine is awake for scouting and the last batch's rewards are known.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.teacher: Teacher | None = None
        self._scouted: list[Episode] = []
        if self.cfg.curriculum.name != RANDOM:
            trainer = self.cfg.trainer
            self._source = LevelSource(self.train_dataset, self.eval_dataset, trainer.seed, self._reporter)
            self.teacher = teacher_for(self.cfg.curriculum, self._source, trainer.train_batch_size, trainer.seed)
            sized = self.teacher.buffer.options
            if sized.name == "sfl" and sized.buffer_size == self._source.size:
                self._reporter.warn(
                    f"curriculum=sfl chooses nothing, as its buffer holds all {self._source.size} training tasks. "
                    "Lower curriculum.buffer_size, or use curriculum=random."
                )

    async def train(self) -> None:
        try:
            await super().train()
        finally:
            if self.teacher:
                self._source.close()

    async def generate(self, input_batch: Any) -> Any:
        if self.teacher is None:
            return await super().generate(input_batch)

        async def scout(levels: list[Level]) -> list[Outcome]:
            names = [f"scout.{self.global_step}.{len(self._scouted)}.{place}" for place in range(len(levels))]
            self._episodes.clear()
            await self.generator.generate(self._batch(levels, names, input_batch))
            self._scouted += self._episodes
            return self._outcomes(names)

        levels = await self.teacher.choose(self.global_step, scout)
        names = list(dict.fromkeys(trajectory.instance_id for trajectory in input_batch["trajectory_ids"]))
        input_batch.update(self._batch(levels, names, input_batch))  # In place, as SkyRL logs samples from it.
        output = await super().generate(input_batch)
        self.teacher.observe(levels, self._outcomes(names))
        return output

    def postprocess_generator_output(self, *args: Any, **kwargs: Any) -> tuple[Any, list[str]]:
        if self.teacher:
            scouted, self._scouted = self._scouted, []
            if scouted:
                self._record(self.global_step, "scout", scouted)
            failed = sum(episode.failure is not None for episode in scouted)
            metrics = self.teacher.metrics() | {"scouting_rollouts": len(scouted), "scouting_failed": failed}
            self.all_metrics |= {f"curriculum/{name}": value for name, value in metrics.items()}
        return super().postprocess_generator_output(*args, **kwargs)

    def _batch(self, levels: list[Level], names: list[str], like: Any) -> Any:
        items = [self._source.item(level) | {"uid": name} for level, name in zip(levels, names, strict=True)]
        samples, env_class = self.cfg.generator.n_samples_per_prompt, self.cfg.environment.env_class
        return prepare_generator_input(items, samples, like["sampling_params"], env_class, "train", self.global_step)[0]

    def _outcomes(self, names: list[str]) -> list[Outcome]:
        groups = comparable(self._episodes)
        return [groups.get(name, {}) for name in names]
