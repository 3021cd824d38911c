"""Decide where the training and the validation tasks come from."""

from dataclasses import dataclass, replace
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
    parts: tuple[str, ...] = ("train",)
    """A classic environment may have two datasets. The split is in the first of these that it has."""


def plan_splits(argument: SplitArgument | None, request: ExportRequest) -> tuple[Split, Split | None]:
    """The training split, and the validation split if the environment has one of its own."""
    if argument is None:
        if not {request.train_split, request.eval_split} <= {None, "train", "eval"}:
            raise UserError(
                "The environment has no `split` or `dataset_split` argument, so --train-split and --eval-split can "
                "only be 'train' or 'eval', for a classic environment's two datasets."
            )
        return Split(request.train_split, request.env_args, (request.train_split or "train",)), None

    def split(name: str | None) -> Split:
        if name and argument.choices and name not in argument.choices:
            raise UserError(f"The environment has no split '{name}'. Choose from: {', '.join(argument.choices)}.")
        args = {**request.env_args, argument.name: name} if name else request.env_args
        # A split that the user asked for is taken from whichever dataset the loader puts it in.
        return Split(
            name, args, ("train", "eval") if (name and name != argument.default) or request.train_split else ("train",)
        )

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
    return split(train), replace(split(evaluation), parts=("train", "eval"))


def own_evaluation_split(train: Split, part: str | None, parts: list[str], request: ExportRequest) -> Split | None:
    """Once the environment is loaded: its evaluation dataset, if it has one besides the `part` that is trained on."""
    if part is None:
        name = train.name or "eval"
        raise UserError(
            f"The environment has only an evaluation dataset. To train on part of it anyway, pass --train-split {name} "
            "to `skyvf prepare`."
            if "eval" in parts
            else "The environment has no such dataset. Check its arguments and --train-split."
        )
    if request.num_eval == 0 or request.eval_split not in (None, "eval") or part == "eval" or "eval" not in parts:
        return None
    return Split("eval", train.args, ("eval",))
