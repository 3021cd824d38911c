"""SkyRL's experiment, with our generator, tasks, loggers and trainer."""

from skyrl.backends.skyrl_train.inference_servers.base import InferenceEngineInterface
from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.train.entrypoints.main_base import BasePPOExp

from skyrl_verifiers.backends.base import Backend
from skyrl_verifiers.backends.ray.asynchronous import AsynchronousTrainer, GroupGenerator
from skyrl_verifiers.backends.ray.seeded import SeededClient
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.rollout.generator import VerifiersGenerator
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.trainer import VerifiersTrainer


class VerifiersExperiment(BasePPOExp):
    """Making one claims the GPUs of a colocated run."""

    def __init__(self, backend: Backend, loggers: Loggers, placement: WorkerPlacement) -> None:
        self._backend, self._loggers, self._placement = backend, loggers, placement
        self._inputs = backend.run.inputs
        self._asynchronous = self._inputs.cfg.trainer.fully_async.enabled
        super().__init__(self._inputs.cfg)
        self.tokenizer = self._inputs.tokenizer  # It has the run's chat template.

    def get_train_dataset(self) -> TaskDataset:
        return self._inputs.data.train

    def get_eval_dataset(self) -> TaskDataset | None:
        return self._inputs.data.validation or None

    def get_tracker(self) -> Loggers:
        return self._loggers

    def get_generator(
        self, cfg: RunConfig, tokenizer: object, inference_engine_client: InferenceEngineInterface
    ) -> VerifiersGenerator:
        kind = GroupGenerator if self._asynchronous else VerifiersGenerator
        client = SeededClient(inference_engine_client, cfg.trainer.seed)
        return self._backend.generator(client, resolve_policy_model_name(cfg), self._placement, kind)

    def get_trainer(
        self, *, inference_engine_client: InferenceEngineInterface, generator: VerifiersGenerator, **known: object
    ) -> VerifiersTrainer:
        backend, kind = self._backend, AsynchronousTrainer if self._asynchronous else VerifiersTrainer
        backend.trainer = kind(
            backend.run, backend, self._loggers, inference_engine_client, generator, self.colocate_pg
        )
        return backend.trainer
