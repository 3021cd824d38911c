"""What the worker needs from a Verifiers API."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from skyrl_verifiers.worker.wire import Outcome

SPLIT_ARGUMENTS = ("split", "dataset_split")

# Plays the task in a payload once for each episode id.
Play = Callable[[str, list[str]], Awaitable[list[Outcome]]]


@dataclass(frozen=True)
class Task:
    prompt: list[dict[str, str]]
    payload: dict[str, Any]
    """All that is needed to play the task."""
    content: dict[str, Any]
    """The payload without positions and labels: what makes two tasks the same."""


@dataclass(frozen=True)
class Tasks:
    tasks: Iterator[Task]
    part: str | None
    """Which dataset they are from: "train" or "eval". None if the environment has none that was asked for."""
    parts: list[str]
    """The datasets that it has."""
    infinite: bool = False


class Adapter(Protocol):
    def describe(self) -> dict[str, Any]:
        """The API's name and the environment's split argument, found without loading any data."""

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> Tasks:
        """The tasks of the first of the wanted datasets that exists."""

    def serving(self, args: dict[str, Any], base_url: str, allow_code: bool) -> AbstractAsyncContextManager[Play]: ...
