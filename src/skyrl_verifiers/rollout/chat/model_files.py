"""The small files of a model, from its folder or from huggingface.co."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from skyrl_verifiers.errors import UserError


def model_file(model: str, name: str) -> str | None:
    """None if the model has no such file."""
    try:
        return cached_file(model, name) if model else None
    except OSError:
        return None


def model_json(model: str, name: str) -> dict[str, Any] | None:
    if (file := model_file(model, name)) is None:
        return None
    try:
        return dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object ({error}). Restore it.") from error


def declared_ends(model: str) -> list[int]:
    """As in transformers and vLLM, the model's config counts if it has no generation config."""
    config = model_json(model, "generation_config.json") or model_json(model, "config.json") or {}
    ends = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
    return [ends] if isinstance(ends, int) else ends or []
