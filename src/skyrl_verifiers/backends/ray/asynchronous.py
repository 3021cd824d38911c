"""SkyRL's fully asynchronous trainer, with our records, checkpoints and treatment of failures."""

from collections.abc import Callable, Iterator
from typing import Any

from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer, GeneratedOutputGroup
from skyrl.train.generators.base import GeneratorInput, GeneratorOutput

from skyrl_verifiers.data.order import TaskLoader
from skyrl_verifiers.data.tasks import Item
from skyrl_verifiers.errors import RunError
from skyrl_verifiers.rollout.generator import VerifiersGenerator, is_evaluation
from skyrl_verifiers.rollout.output import lend_routes
from skyrl_verifiers.trainer.teacher import Teacher
from skyrl_verifiers.trainer.trainer import VerifiersTrainer
from skyrl_verifiers.types import Episode


class GroupGenerator(VerifiersGenerator):
    """Plays the groups that hundreds of SkyRL's tasks ask for, one each, beside any evaluation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.played: dict[str, list[Episode]] = {}
        """By group, until the group is trained on."""
        self.teacher: Teacher | None = None

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        if is_evaluation(input_batch):
            return await super().generate(input_batch)
        episodes = await self.play(input_batch, label=None)
        self.played[episodes[0].group] = episodes
        output = self.output(episodes)
        if self.teacher:  # This trainer's loop does not go through its own `generate`.
            await self.teacher.annotate(output)
        return output


class SingleTasks:
    """The tasks of the synchronous trainer's batches, one at a time. SkyRL notes which it has trained on."""

    def __init__(self, batches: TaskLoader, batch_size: int, epoch: Callable[[], int]) -> None:
        self._batches, self._batch_size, self._epoch = batches, batch_size, epoch
        self.batches_drawn = 0
        """Not used: the order follows from the epoch alone."""

    def __len__(self) -> int:
        return len(self._batches) * self._batch_size

    def __iter__(self) -> Iterator[list[Item]]:
        self._batches.batches_drawn = self._epoch() * len(self._batches)
        for batch in self._batches:
            yield from ([item] for item in batch)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class AsynchronousTrainer(VerifiersTrainer, FullyAsyncRayPPOTrainer):
    generator: GroupGenerator

    def build_task_loader(self) -> tuple[Any, int]:
        batches, steps = super().build_task_loader()
        self.num_steps_per_epoch = len(batches)
        return SingleTasks(batches, self.cfg.trainer.train_batch_size, lambda: self.epoch), steps

    async def train(self) -> None:
        self.generator.teacher = self.teacher
        await super().train()
        if self.checkpointer.logged.step == 0:
            raise RunError(
                "The epochs ran out before trainer.fully_async.sample_full_batch had filled one batch. Use tasks of "
                "another difficulty, or a smaller trainer.train_batch_size."
            )

    def convert_generation_group_mini_batch_to_training_input(
        self, kept: list[GeneratedOutputGroup], dropped: list[GeneratedOutputGroup]
    ) -> TrainingInputBatch:
        self._step_episodes = [episode for group in kept + dropped for episode in self.generator.played.pop(group.uid)]
        lend_routes([group.generator_output for group in kept + dropped])
        return super().convert_generation_group_mini_batch_to_training_input(kept, dropped)

    def resumes_with_a_new_reference(self) -> bool:
        return False  # SkyRL goes back into the checkpoint's epoch, and renews the reference when that ends.

    def save_checkpoints(self) -> str:
        # SkyRL also saves as the step that it was about to take, when an epoch or the run ends.
        return super().save_checkpoints() if self.global_step == self.checkpointer.trained.step else ""

    def save_last_step(self) -> None:
        # Until a step is logged, SkyRL may not have noted its tasks as used.
        if self.checkpointer.logged == self.checkpointer.trained:
            super().save_last_step()
