"""The backend that samples and trains on one device, in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from skyrl.train.config import RefConfig
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.backends.base import Backend
from skyrl_verifiers.backends.local.dispatch import LocalDispatch
from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.network import (
    Compute,
    LanguageModel,
    choose_device,
    has_bfloat16,
    load_language_model,
)
from skyrl_verifiers.backends.local.sight import as_files
from skyrl_verifiers.backends.local.state import share_weights
from skyrl_verifiers.backends.local.teacher import LocalTeacher
from skyrl_verifiers.backends.ray.export import set_adapter_aside
from skyrl_verifiers.config.architecture import context_window, require_steady_rope
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import Image
from skyrl_verifiers.rollout.chat.vision import Vision, vision_of
from skyrl_verifiers.rollout.policy import least
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.trainer.context import StartedTeacher
from skyrl_verifiers.trainer.loggers import Loggers
from skyrl_verifiers.trainer.trainer import VerifiersTrainer

# For a model that does not state its context window.
ASSUMED_WINDOW = 2048


def load_policy(cfg: RunConfig) -> LanguageModel:
    device = choose_device(cfg.local.device)
    bf16 = cfg.trainer.bf16 and has_bfloat16(device)
    torch.manual_seed(cfg.trainer.seed)  # For new weights: an adapter's, or the critic's head.
    policy = cfg.trainer.policy
    vision = vision_of(policy.model.path, cfg.generator, cfg.rollout)
    if vision and vision.family.mostly_text and not cfg.rollout.images:
        vision = None
    return load_language_model(policy, Compute(device, bf16, cfg.local.pack_tokens), vision=vision)


def own_window(model: LanguageModel) -> int | None:
    return context_window(model.model.config)


def load_engine(cfg: RunConfig, tokenizer: PreTrainedTokenizerBase, policy: LanguageModel) -> LocalEngine:
    engine_config = cfg.generator.inference_engine
    longest = own_window(policy)
    window = engine_config.engine_init_kwargs.get("max_model_len") or longest or ASSUMED_WINDOW
    require_steady_rope(policy.model.config, window)
    if not isinstance(window, int) or not 1 < window <= (longest or window):
        raise UserError(f"engine_init_kwargs.max_model_len is {window}. Give a number up to the model's {longest}.")
    settings = EngineSettings(
        model_name=cfg.trainer.policy.model.path,
        max_model_len=window,
        max_num_seqs=engine_config.max_num_seqs,
        cache_tokens=cfg.local.cache_tokens,
        processed_logprobs=engine_config.engine_init_kwargs.get("logprobs_mode") == "processed_logprobs",
        seed=cfg.trainer.seed,
    )
    return LocalEngine(policy, tokenizer, settings)


class LocalBackend(Backend):
    @contextmanager
    def started(self, loggers: Loggers) -> Iterator[str]:
        inputs = self.run.inputs
        with self.run.reporter.progress("Loading the model"):
            self._policy = load_policy(inputs.cfg)
            self._engine = load_engine(inputs.cfg, inputs.tokenizer, self._policy)
            generator = self.generator(self._engine, self._engine.model_name, WorkerPlacement())
            self.trainer = VerifiersTrainer(self.run, self, loggers, self._engine, generator)
            self.trainer.build_models()
        yield str(self._policy.compute.device)

    def build_models(self, *worker_classes: type) -> None:
        trainer = self.trainer
        trainer.dispatch = LocalDispatch(trainer.cfg.trainer, self._policy, self._engine, trainer.total_training_steps)
        trainer.ref_model = trainer.dispatch.networks.get("ref") and True  # SkyRL only asks whether there is one.

    def image_tensors(self, vision: Vision, rows: list[list[Image]]) -> dict[str, list[torch.Tensor]]:
        return as_files(rows)

    def start_teacher(self) -> StartedTeacher:
        teacher = self.run.inputs.cfg.trainer.teacher
        model = load_language_model(RefConfig(), self._policy.compute, teacher.model)
        longest = least(own_window(model), teacher.inference_engine.engine_init_kwargs.get("max_model_len"))
        return LocalTeacher(model, teacher.max_concurrency), longest

    def save_trained(self, folder: Path) -> None:
        self._policy.save_trained(folder)
        self.trainer.tokenizer.save_pretrained(folder)

    def export_policy(self, folder: Path) -> None:
        if self.run.inputs.cfg.trainer.policy.model.lora.rank > 0:
            self.save_trained(folder)
            set_adapter_aside(folder, self.run.inputs.cfg)
        super().export_policy(folder)

    def share_weights(self, checkpoint: Path, model: Path) -> None:
        share_weights(checkpoint / "policy", model)
