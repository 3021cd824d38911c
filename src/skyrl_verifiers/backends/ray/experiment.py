"""SkyRL's experiment, with our generator, tasks, loggers and trainer."""

from typing import Any

from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.train.entrypoints.main_base import BasePPOExp

from skyrl_verifiers.backends.base import Job
from skyrl_verifiers.backends.ray.asynchronous import AsynchronousTrainer, GroupGenerator
from skyrl_verifiers.backends.ray.seeded import SeededClient
from skyrl_verifiers.backends.ray.trainer import GpuTrainer
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.rollout.generator import VerifiersGenerator
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.resumable import ResumableTrainer


class VerifiersExperiment(BasePPOExp):
    """Making one claims the GPUs of a colocated run."""

    def __init__(self, job: Job, placement: WorkerPlacement) -> None:
        self._job, self._placement = job, placement
        self._asynchronous = job.plan.cfg.trainer.fully_async.enabled
        super().__init__(job.plan.cfg)
        self.tokenizer = job.plan.tokenizer  # It has the run's chat template.

    def get_train_dataset(self) -> TaskDataset:
        return self._job.plan.data.train

    def get_eval_dataset(self) -> TaskDataset | None:
        return self._job.plan.data.validation or None

    def get_tracker(self) -> Loggers:
        return self._job.loggers

    def get_generator(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> VerifiersGenerator:
        kind = GroupGenerator if self._asynchronous else VerifiersGenerator
        client = SeededClient(inference_engine_client, cfg.trainer.seed)
        return self._job.generator(client, resolve_policy_model_name(cfg), self._placement, kind)

    def get_trainer(
        self, *, inference_engine_client: Any, generator: VerifiersGenerator, colocate_pg: Any, **known: Any
    ) -> ResumableTrainer:
        kind = AsynchronousTrainer if self._asynchronous else GpuTrainer
        return self._job.trainer(kind, inference_engine_client, generator, colocate_pg)
