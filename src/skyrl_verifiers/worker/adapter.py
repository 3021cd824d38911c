"""What the worker needs from a Verifiers API."""

import typing
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.worker.tasks import LoadedTask
from skyrl_verifiers.worker.wire import Outcome, SplitArgument, TrialResult

SPLIT_ARGUMENTS = ("split", "dataset_split")

# Plays the task in a payload once for each episode id.
Play = Callable[[str, list[str]], Awaitable[list[Outcome]]]


class NotAllowed(UserError):
    """The environment is sound, but may not be played until the user has given a key or a permission."""


@dataclass(frozen=True)
class TaskStream:
    tasks: Iterator[LoadedTask]
    part: str | None
    """Which dataset they are from: "train" or "eval". None if the environment has none that was asked for."""
    parts: list[str]
    """The datasets that it has."""
    endless: bool = False
    single_turn: bool = False
    """Whether the model is known to see nothing but a task's prompt."""


class Adapter(Protocol):
    api: str
    split: SplitArgument | None

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> TaskStream:
        """The tasks of the first of the wanted datasets that exists."""

    def misfit(self) -> TrialResult:
        """After a trial episode that went well: any reason why this release may still not be the environment's."""

    def prepare(self, args: dict[str, Any]) -> None:
        """Before `serving`, while no event loop runs. An environment may run one of its own as it loads."""

    def serving(
        self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int
    ) -> AbstractAsyncContextManager[Play]:
        """`retries` is how often a transcript is scored again after its scorer has failed."""


def refuse_unknown(args: dict[str, Any], known: list[str]) -> None:
    for name in sorted(args.keys() - known):
        takes = ", ".join(known) or "none"
        raise UserError(f"It has no argument '{name}'.{did_you_mean(name, known)} It takes: {takes}.")


def split_argument(arguments: dict[str, Any]) -> SplitArgument | None:
    """The argument that chooses a split, among a function's parameters or a model's fields."""
    name = next((name for name in SPLIT_ARGUMENTS if name in arguments), None)
    if name is None:
        return None
    default, annotation = arguments[name].default, arguments[name].annotation
    return SplitArgument(name, default if isinstance(default, str) else None, _choices(annotation))


def _choices(annotation: Any) -> list[str]:
    """The values of a `Literal`. None, if any other text is allowed too."""
    options = [option for option in typing.get_args(annotation) if option not in (None, type(None))]
    found = [[option] if isinstance(option, str) else _choices(option) for option in options]
    return [choice for choices in found for choice in choices] if all(found) else []
