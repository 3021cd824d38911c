"""What to export: the flags of `skyvf prepare`."""

import json
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.errors import UserError

ALL = -1


@dataclass(frozen=True)
class ExportRequest:
    env_args: dict[str, Any] = field(default_factory=dict)
    num_train: int = ALL
    num_eval: int = ALL
    train_split: str | None = None
    eval_split: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.num_train < 1 and self.num_train != ALL:
            raise UserError(f"--num-train is {self.num_train}. Give a positive number, or -1 for all tasks.")
        if self.num_eval < ALL:
            raise UserError(f"--num-eval is {self.num_eval}. Give a positive number, 0 for none, or -1 for all.")


def parse_env_args(text: str) -> dict[str, Any]:
    example = """as in --env-args '{"num_words": 4, "shuffle": true}'"""
    text = text.removeprefix("\ufeff")
    try:
        args = json.loads(text if text.strip() else "{}", strict=False)
    except json.JSONDecodeError as error:
        found = f", but found {text[error.pos]!r}" if error.msg.startswith("Expecting") and text[error.pos :] else ""
        where = f"line {error.lineno}, column {error.colno}"
        raise UserError(f"--env-args is not valid JSON: {error.msg}{found} ({where}). Write it {example}.") from error
    except RecursionError as error:
        raise UserError(f"--env-args is nested too deeply. Write it {example}.") from error
    if not isinstance(args, dict):
        raise UserError(f"--env-args must be a JSON object, {example}.")
    return args
