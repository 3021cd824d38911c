"""The sampling settings that the local engine knows, with vLLM's rules for their values."""

from dataclasses import dataclass, field, fields
from typing import Any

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
