"""From the arguments of the Python API to the words of a command line."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict

from skyrl_verifiers.config.groups import group_options
from skyrl_verifiers.errors import UserError, did_you_mean

type PathText = str | os.PathLike[str]
type Overrides = str | Iterable[str] | Mapping[str, Any]


class TableArguments(TypedDict, total=False):
    reward: PathText | Callable[..., Any] | None
    prompt_column: str | None
    answer_column: str | None
    system_prompt: str | None
    validation: PathText | None


def table_flags(table: TableArguments) -> dict[str, Any]:
    known = TableArguments.__annotations__
    for name in (name for name in table if name not in known):
        raise UserError(f"There is no argument '{name}'.{did_you_mean(name, known)} Give a config key in overrides=.")
    if not callable(reward := table.get("reward")):
        return dict(table)
    module, _, name = function_name("reward", reward).partition(":")
    return {**table, "reward": f"{sys.modules[module].__file__}:{name}"}


def command_line(env_id: PathText | None, overrides: Iterable[Overrides], flags: Mapping[str, object]) -> list[str]:
    """`flags` has the flags by their Python names. One that is None or False is left out."""
    if not isinstance(env_id, str | os.PathLike | None):
        raise UserError(f"The first argument is the ENV_ID, not a {type(env_id).__name__}. Give these as overrides=.")
    words = [] if env_id is None else [os.fspath(env_id)]
    for given in overrides:
        words += _words_of(given) if isinstance(given, Mapping) else [given] if isinstance(given, str) else given
    for word in words:
        if not isinstance(word, str) or word.startswith("-"):
            raise UserError(f"{word!r} is not an override. Write 'key=value', and give a flag as a keyword argument.")
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={_plain(flag, value)}")
    return words


def function_name(key: str, function: Any) -> str:
    """The run is another process, which has to import the function."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    if module and module.__name__ != "__main__" and getattr(module, name, None) is function:
        return f"{module.__name__}:{name}"
    raise UserError(
        f"{key} is a function that the run's own process cannot import, as it is not at the top of a module. Save it "
        "in a file, as `%%writefile mine.py` does in a notebook, and name it as 'mine.py:function'."
    )


def _words_of(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    groups = group_options()
    for name, value in overrides.items():
        key = f"{prefix}{name}"
        if key in groups and isinstance(value, Mapping):
            yield from _words_of(value, f"{key}.")
        elif key in groups:  # An option is not read as YAML.
            yield f"{key}={_plain(key, value)}"
        else:
            yield f"{key}={json.dumps(_plain(key, value), ensure_ascii=False)}"


def _plain(key: str, value: Any) -> Any:
    """As the types that JSON has."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # A sweep's numbers are often NumPy's.
        return value.tolist()
    if callable(value):
        return function_name(key, value)
    raise UserError(f"{key} cannot be a {type(value).__name__}. Give text, a number, a path, a list or a dict.")
