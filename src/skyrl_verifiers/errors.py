"""The errors that `skyvf` prints without a traceback. Each message names the cause and the fix."""

import difflib
from collections.abc import Collection, Iterable
from pathlib import Path


class UserError(ValueError):
    """The user's input is wrong. Exit status 2."""

    def __init__(self, message: str | None, flaw: str | None = None) -> None:
        super().__init__(message)
        self.flaw = flaw
        """If the environment or its tasks are at fault, not the command: the code of `skyvf check`'s finding."""


class WrongSetting(UserError):
    """It knows which config key it is about, so that a config file can add the line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class RunError(RuntimeError):
    """The work could not go on, for a reason that we can name. Exit status 1."""


class StorageError(RunError):
    """The run's own files could not be written."""


class CheckFailed(RunError):
    """`skyvf check` has done its work, and found an error."""


class Interrupted(Exception):
    """The user stopped a run. The message says how to resume it."""


class Stopped(KeyboardInterrupt):
    """A call of the Python API was interrupted. As a KeyboardInterrupt, it also ends a loop over many runs."""

    def __init__(self, message: str, run_dir: Path | None = None) -> None:
        super().__init__(message)
        self.run_dir = run_dir
        """The run to resume, if one had begun."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, sorted(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise WrongSetting(
            key, f"There is no {key} '{value}'.{did_you_mean(value, choices)} Choose from: {', '.join(choices)}."
        )


def require_positive(prefix: str, **values: float | None) -> None:
    """`prefix` makes each name into what the user wrote, such as `--` or `rollout.`."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise UserError(f"{prefix}{name} is {value}. Give a positive number.")


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def count(amount: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
