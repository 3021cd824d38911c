"""A backend is where a run's models live: the engine that samples, and the workers that train."""

import pkgutil
from collections.abc import Generator
from contextlib import AbstractContextManager
from pathlib import Path

from skyrl.backends.skyrl_train.inference_servers.base import InferenceEngineInterface
from torch import Tensor

from skyrl_verifiers.backends.lesson import Lesson
from skyrl_verifiers.config.registry import BACKENDS
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import Image
from skyrl_verifiers.rollout.chat.vision import Vision
from skyrl_verifiers.rollout.generator import VerifiersGenerator
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.trainer.context import RunContext, StartedTeacher
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.skyrl_internals import HookedTrainer
from skyrl_verifiers.trainer.trainer import VerifiersTrainer


class Backend:
    trainer: VerifiersTrainer
    """It is set by `started`, before the models are built."""

    def __init__(self, run: RunContext) -> None:
        self.run = run

    def check(self) -> None:
        """Refuse now whatever `started` would refuse, before work that a refusal would waste."""

    def imitate(self, lesson: Lesson, folder: Path) -> Generator[float]:
        """The warm start, before `started`. Yield each update's loss a token, and then save a whole model in `folder`.

        By default it runs on one device.
        """
        from skyrl_verifiers.backends.local.supervised import imitate_locally  # That backend imports this module.

        return imitate_locally(self.run.inputs.cfg, lesson, folder)

    def started(self, loggers: Loggers) -> AbstractContextManager[str]:
        """In the block, `trainer` has its engine and its models. It gives where they are, such as "8 GPUs"."""
        raise NotImplementedError

    def build_models(self, *worker_classes: type) -> None:
        """Give the trainer its `dispatch`, which counts its optimiser's steps in `num_updates`."""
        raise NotImplementedError

    def start_teacher(self) -> StartedTeacher:
        """Load `trainer.teacher.model`. It is not asked of a teacher that is on the user's own server."""
        raise UserError("This backend cannot load a teacher. Serve it with vLLM, and set trainer.teacher.server_url.")

    def image_tensors(self, vision: Vision, rows: list[list[Image]]) -> dict[str, list[Tensor]]:
        """Each row's images, for the two places that SkyRL's batch has for them."""
        return vision.of_rows(rows)

    def renew_reference(self) -> None:
        """Make the reference model a copy of the policy."""
        HookedTrainer.update_ref_with_policy(self.trainer)

    def restore_reference(self) -> None:
        """For a backend whose checkpoint of the policy does not bring the reference with it."""

    async def release_engines(self) -> None:
        """Sampling is over. Saving may need the memory that the engines hold."""

    def export_policy(self, folder: Path) -> None:
        self.trainer.dispatch.save_hf_model("policy", str(folder), self.trainer.tokenizer)

    def save_trained(self, folder: Path) -> None:
        """Save the policy's adapter alone, or its weights if it has none."""
        self.trainer.dispatch.save_hf_model("policy", str(folder), self.trainer.tokenizer)

    def share_weights(self, checkpoint: Path, model: Path) -> None:
        """The two hold the same step. A backend that can stores its weights only once."""

    def generator(
        self,
        engine: InferenceEngineInterface,
        model_name: str,
        placement: WorkerPlacement,
        kind: type[VerifiersGenerator] = VerifiersGenerator,
    ) -> VerifiersGenerator:
        run, cfg = self.run, self.run.inputs.cfg
        arguments = cfg.generator, engine, run.inputs.tokenizer, model_name, cfg.rollout
        return kind(*arguments, reporter=run.reporter, worker_log=run.worker_log, placement=placement, judge=cfg.judge)


def backend_for(run: RunContext) -> Backend:
    """It is imported only now, since SkyRL's entry point changes the process that imports it."""
    return pkgutil.resolve_name(BACKENDS[run.inputs.cfg.backend])(run)
