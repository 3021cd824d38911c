"""Decide where the training and the validation tasks come from."""

from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.wire import SplitArgument

EVAL_NAMES = ("validation", "val", "valid", "dev", "eval", "test")
EITHER_PART = ("train", "eval")


@dataclass(frozen=True)
class Split:
    name: str | None
    args: dict[str, Any]
    """The environment's arguments that select it."""
    parts: tuple[str, ...] = ("train",)
    """A classic environment may have two datasets. The split is in the first of these that it has."""


class EvaluationOnly(UserError):
    """The environment offers nothing to train on. `split` holds what it does offer."""

    def __init__(self, message: str, split: Split) -> None:
        super().__init__(message, "no_tasks")
        self.split = split


class EvaluationByDefault(EvaluationOnly):
    """Its split argument defaults to evaluation, and lists no `train`. It may have training tasks all the same."""

    def __init__(self, argument: SplitArgument, split: Split) -> None:
        super().__init__(
            f"The environment's default split is '{argument.default}', which is meant for evaluation. Name its "
            f"training split with `skyvf prepare --train-split NAME`, or pass --train-split {argument.default} to "
            "train on part of it anyway.",
            split,
        )
        self.argument = argument

    @property
    def lists_others(self) -> bool:
        """Only the user can tell whether a split such as `train_sft` is the one to train on."""
        return not set(self.argument.choices) <= set(EVAL_NAMES)

    def candidates(self, args: dict[str, Any], parts: list[str]) -> dict[str, Split]:
        """Where to look for training tasks, by what to call each place. `parts` are the datasets that it has."""
        name, found = self.argument.name, {}
        if not self.argument.choices:
            found[f"{name}='train'"] = Split("train", {**args, name: "train"}, EITHER_PART)
        if set(EITHER_PART) <= set(parts):
            found["its `dataset`"] = Split("train", args)
        return found


def plan_splits(argument: SplitArgument | None, request: ExportRequest) -> tuple[Split, Split | None]:
    """Before the environment is loaded: the training split, and a validation split if its argument offers one."""
    if argument is None:
        if not {request.train_split, request.eval_split} <= {None, *EITHER_PART}:
            raise UserError(
                "The environment has no `split` or `dataset_split` argument, so --train-split and --eval-split can "
                "only be 'train' or 'eval', for a classic environment's two datasets."
            )
        return Split(request.train_split, request.env_args, (request.train_split or "train",)), None

    def split(name: str | None, parts: tuple[str, ...] = EITHER_PART) -> Split:
        if name and argument.choices and name not in argument.choices:
            raise UserError(f"The environment has no split '{name}'. Choose from: {', '.join(argument.choices)}.")
        return Split(name, {**request.env_args, argument.name: name} if name else request.env_args, parts)

    train = request.train_split or request.env_args.get(argument.name)
    if train is None:
        train = "train" if "train" in argument.choices else argument.default
        if train in EVAL_NAMES:
            raise EvaluationByDefault(argument, split(request.eval_split or train, ("eval", "train")))
    # A split that the user asked for is taken from whichever dataset the loader puts it in.
    asked_for = (train and train != argument.default) or request.train_split
    training = split(train, EITHER_PART if asked_for else ("train",))
    evaluation = request.eval_split or next((name for name in EVAL_NAMES if name in argument.choices), None)
    if request.num_eval == 0 or evaluation in (None, train):
        return training, None
    return training, split(evaluation)


def check_trainable(train: Split, part: str | None, parts: list[str]) -> None:
    """Once the environment is loaded. It has the datasets `parts`, and `part` is the one that holds `train`."""
    if part is None and "eval" in parts:
        raise EvaluationOnly(
            "The environment has only an evaluation dataset. To train on part of it anyway, pass --train-split "
            f"{train.name or 'eval'} to `skyvf prepare`.",
            Split("eval", train.args, ("eval",)),
        )
    if part is None:
        raise UserError("The environment has no such dataset. Check its arguments and --train-split.")


def evaluation_dataset(train: Split, part: str | None, parts: list[str], request: ExportRequest) -> Split | None:
    """The environment's other dataset, if it has two. None means that validation tasks must be held out."""
    if request.num_eval == 0 or request.eval_split == (train.name or part):
        return None
    wanted = request.eval_split or "eval"
    if request.eval_split and wanted not in parts:
        raise UserError(
            f"The environment has no '{wanted}' dataset. Leave --eval-split out, to hold tasks out instead."
        )
    other = wanted in parts and wanted != part
    return Split(wanted, train.args, (wanted,)) if other else None
