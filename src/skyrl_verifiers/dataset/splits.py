"""Decide where the training and the validation tasks come from."""

from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.dataset.request import ExportRequest
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.store.environment import SplitArgument

EVAL_NAMES = ("validation", "val", "valid", "dev", "eval", "test")


@dataclass(frozen=True)
class Split:
    name: str | None
    args: dict[str, Any]
    """The environment's arguments that select it."""


def plan_splits(argument: SplitArgument | None, request: ExportRequest) -> tuple[Split, Split | None]:
    """The training split, and the validation split if the environment has one of its own."""
    if argument is None:
        if request.train_split or request.eval_split:
            raise UserError(
                "The environment has no `split` or `dataset_split` argument, so --train-split and --eval-split do not "
                "apply. Leave them out, and validation tasks are held out of its one split."
            )
        return Split(None, request.env_args), None

    def split(name: str | None) -> Split:
        if name and argument.choices and name not in argument.choices:
            raise UserError(f"The environment has no split '{name}'. Choose from: {', '.join(argument.choices)}.")
        return Split(name, {**request.env_args, argument.name: name} if name else request.env_args)

    train = request.train_split or request.env_args.get(argument.name)
    if train is None:
        train = "train" if "train" in argument.choices else argument.default
        if train in EVAL_NAMES:
            raise UserError(
                f"The environment's default split is '{train}', which is meant for evaluation. Name its training split "
                f"with `skyvf prepare --train-split NAME`, or pass --train-split {train} to train on part of it anyway."
            )
    evaluation = request.eval_split or next((name for name in EVAL_NAMES if name in argument.choices), None)
    if request.num_eval == 0 or evaluation in (None, train):
        return split(train), None
    return split(train), split(evaluation)
