"""Put the local engine and dispatch together from a run's config."""

from typing import Any

import torch

from skyrl_verifiers.backends.local.dispatch import LocalDispatch
from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.network import (
    Compute,
    LanguageModel,
    choose_device,
    has_bfloat16,
    load_language_model,
)
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError

# For a model that does not state its context window.
ASSUMED_WINDOW = 2048


def load_policy(cfg: RunConfig) -> LanguageModel:
    device = choose_device(cfg.local.device)
    bf16 = cfg.trainer.bf16 and has_bfloat16(device)
    torch.manual_seed(cfg.trainer.seed)  # For new weights: an adapter's, or the critic's head.
    return load_language_model(cfg.trainer.policy, Compute(device, bf16, cfg.local.pack_tokens))


class LocalBackend:
    def __init__(self, cfg: RunConfig, tokenizer: Any, policy: LanguageModel | None = None) -> None:
        self._cfg = cfg
        self._policy = policy or load_policy(cfg)
        self.device = self._policy.compute.device
        engine_config = cfg.generator.inference_engine
        own_window = getattr(self._policy.model.config.get_text_config(), "max_position_embeddings", None)
        window = engine_config.engine_init_kwargs.get("max_model_len") or own_window or ASSUMED_WINDOW
        if not isinstance(window, int) or not 1 < window <= (own_window or window):
            raise UserError(
                f"engine_init_kwargs.max_model_len is {window}. Give a number up to the model's {own_window}."
            )
        settings = EngineSettings(
            model_name=cfg.trainer.policy.model.path,
            max_model_len=window,
            max_num_seqs=engine_config.max_num_seqs,
            cache_tokens=cfg.local.cache_tokens,
            processed_logprobs=engine_config.engine_init_kwargs.get("logprobs_mode") == "processed_logprobs",
            seed=cfg.trainer.seed,
        )
        self.engine = LocalEngine(self._policy, tokenizer, settings)

    def attach(self, trainer: Any) -> None:
        """In place of `build_models`, which would start Ray."""
        steps = getattr(trainer, "scheduled_steps", trainer.total_training_steps)  # SkyRL's own has no filter.
        trainer.dispatch = LocalDispatch(self._cfg.trainer, self._policy, self.engine, steps)
        trainer.ref_model = trainer.dispatch.networks.get("ref") and True  # SkyRL only asks whether there is one.
