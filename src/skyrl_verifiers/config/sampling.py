"""The sampling settings that the local engine knows, with vLLM's rules for their values."""

from dataclasses import dataclass, field, fields
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.config import GeneratorConfig

from skyrl_verifiers.config.rollout import check_sampling_keys
from skyrl_verifiers.errors import UserError

# These shape only the text of a reply, and the engine's callers decode ids themselves.
TEXT_KEYS = ("include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens")


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    bad_words: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None
    seed: int | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "SamplingParams":
        values = {key: value for key, value in given.items() if value is not None and key not in TEXT_KEYS}
        if unknown := values.keys() - {item.name for item in fields(cls)}:
            raise ValueError(f"the local engine does not support {', '.join(sorted(unknown))}")
        params = cls(**values)
        rules = {
            "max_tokens must be at least 1": params.max_tokens is None or params.max_tokens >= 1,
            "temperature must not be negative": params.temperature >= 0,
            "top_p must be above 0 and at most 1": 0 < params.top_p <= 1,
            "min_p must be from 0 to 1": 0 <= params.min_p <= 1,
            "repetition_penalty must be positive": params.repetition_penalty > 0,
            "a stop string must not be empty": all(params.stop),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)
        return params


def check_sampling(generator: GeneratorConfig, local: bool) -> None:
    """Otherwise the engine would refuse every request, or ignore a misspelt setting."""
    for name in ("sampling_params", "eval_sampling_params"):
        config = getattr(generator, name)
        for own in {"temperature", "top_p", "top_k", "min_p"}.intersection(config.additional_kwargs or ()):
            raise UserError(f"SkyRL ignores {own} among additional_kwargs. Set generator.{name}.{own}.")
        params = get_sampling_params_for_backend("vllm", config) | {"repetition_penalty": config.repetition_penalty}
        if not local:  # vLLM knows more settings, for which we have no rules.
            check_sampling_keys(params)
            params = {item.name: params.get(item.name) for item in fields(SamplingParams)}
            if config.top_k < -1:
                raise UserError(f"Change generator.{name}: top_k must be -1, for all tokens, or more.")
        try:
            SamplingParams.parse(params)
        except (ValueError, TypeError) as error:
            raise UserError(f"Change generator.{name}: {error}.") from error
