"""What to export."""

import json
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.keys import check_no_keys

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
        check_no_keys(self.env_args)


def parse_env_args(text: str) -> dict[str, Any]:
    example = """as in --env-args '{"num_words": 4}'"""
    try:
        args = json.loads(text.removeprefix("\ufeff").strip() or "{}")
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise UserError(f"--env-args is not valid JSON: {error.msg} ({where}). Write it {example}.") from error
    except RecursionError as error:
        raise UserError(f"--env-args is nested too deeply. Write it {example}.") from error
    if not isinstance(args, dict):
        raise UserError(f"--env-args must be a JSON object, {example}.")
    return args
