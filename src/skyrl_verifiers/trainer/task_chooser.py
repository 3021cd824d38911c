"""Put the tasks that a curriculum chooses into SkyRL's batches.

SkyRL's loader then only counts the batches and names their groups. The tasks are chosen just before they are played,
when the engine is awake for scouting and the last batch's rewards are known.
"""

from collections.abc import Awaitable, Callable

from skyrl.train.generators.base import GeneratorInput
from skyrl.train.generators.utils import prepare_generator_input

from skyrl_verifiers.algorithms.curricula.base import curriculum_for
from skyrl_verifiers.algorithms.curricula.buffer import Level
from skyrl_verifiers.algorithms.groups import ByAgent, comparable
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.scores import num_failed
from skyrl_verifiers.runs.inputs import RunInputs
from skyrl_verifiers.trainer.task_source import TaskSource
from skyrl_verifiers.types import Episode

Play = Callable[[GeneratorInput], Awaitable[list[Episode]]]


class TaskChooser:
    def __init__(self, inputs: RunInputs, play: Play, reporter: Reporter) -> None:
        self._cfg, self._play, trainer = inputs.cfg, play, inputs.cfg.trainer
        self.source = TaskSource(inputs.data.train, inputs.data.validation, trainer.seed, reporter)
        self.curriculum = curriculum_for(self._cfg.curriculum, self.source, trainer.train_batch_size, trainer.seed)
        self._chosen: dict[str, Level] = {}
        self._scouted: list[Episode] = []
        options = self.curriculum.options
        if options.name == "sfl" and options.buffer_size == self.source.size:
            reporter.warn(
                f"curriculum=sfl chooses nothing, as its buffer holds all {self.source.size} training tasks. "
                "Lower curriculum.buffer_size, or use curriculum=random."
            )

    async def fill(self, batch: GeneratorInput, step: int) -> None:
        """Replace the batch's tasks in place, as SkyRL logs samples from it."""

        def holding(levels: dict[str, Level]) -> GeneratorInput:
            items = [self.source.item(level) | {"uid": group} for group, level in levels.items()]
            samples, env_class = self._cfg.generator.n_samples_per_prompt, self._cfg.environment.env_class
            return prepare_generator_input(items, samples, batch["sampling_params"], env_class, "train", step)[0]

        async def scout(levels: list[Level]) -> list[ByAgent]:
            named = {f"scout.{step}.{len(self._scouted)}.{place}": level for place, level in enumerate(levels)}
            episodes = await self._play(holding(named))
            self._scouted += episodes
            return _outcomes(named, episodes)

        groups = dict.fromkeys(trajectory.instance_id for trajectory in batch["trajectory_ids"])
        self._chosen = dict(zip(groups, await self.curriculum.next_batch(step, scout), strict=True))
        batch.update(holding(self._chosen))

    def observe(self, episodes: list[Episode]) -> None:
        """Tell the curriculum how the batch that was last filled went."""
        self.curriculum.observe(list(self._chosen.values()), _outcomes(self._chosen, episodes))

    def end_step(self) -> tuple[list[Episode], dict[str, float]]:
        """The episodes that were scouted in this step, and the step's metrics."""
        scouted, self._scouted = self._scouted, []
        failed = num_failed(scouted)
        metrics = self.curriculum.metrics() | {"scouting_rollouts": len(scouted), "scouting_failed": failed}
        return scouted, {f"curriculum/{name}": value for name, value in metrics.items()}


def _outcomes(levels: dict[str, Level], episodes: list[Episode]) -> list[ByAgent]:
    groups = comparable(episodes)
    return [groups.get(group, {}) for group in levels]
