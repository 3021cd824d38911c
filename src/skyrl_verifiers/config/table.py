"""A table and its flags, as the arguments of the bundled environment `table`. This imports no library."""

import ast
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.functions import SEARCH_PATH
from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.files import absolute
from skyrl_verifiers.names import HUB_ID, HUGGING_FACE, TABLE, is_table, table_of

BUILT_IN_REWARDS = ("exact", "number", "choice")
DATASET = re.compile(rf"{HUGGING_FACE}\w[\w.-]*/\w[\w.-]*(:[^:]+)?")
REWARD_FORMS = "Give --reward FILE.py, FILE.py:FUNCTION, exact, number or choice."


@dataclass(frozen=True)
class TableFlags:
    reward: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    system_prompt: str | None = None
    validation: str | None = None

    def given(self) -> dict[str, str]:
        """By the flag's name on the command line."""
        values = {f"--{item.name.replace('_', '-')}": getattr(self, item.name) for item in fields(self)}
        return {flag: value for flag, value in values.items() if value is not None}


def table_environment(env_id: str | None, flags: TableFlags) -> tuple[str | None, dict[str, Any]]:
    """The ENV_ID and the `env.args` that stand for what the user gave. Any other environment comes back as it is.

    Without an `env_id`, the flags change the table that a config or a run names.
    """
    args: dict[str, Any] = {}
    for flag, value in flags.given().items():
        if not value.strip():
            raise UserError(f"{flag} is empty. Give it a value, or leave it out.")
        if "${" in value:
            raise UserError(
                f"{flag} holds '${{', which a config reads as a reference to another key. For a system prompt, save "
                "the text in a file and name that with env.args.system_prompt=FILE."
            )
    if env_id and is_table(env_id):
        # Another table's validation tasks, from a run or a config, do not carry over to this one.
        env_id, args = TABLE, {"path": _located(env_id), "validation": None}
    elif env_id not in (None, TABLE) and flags.given():
        raise _not_a_table(str(env_id), next(iter(flags.given())))
    if (other := flags.validation) is not None:
        is_split = other.isidentifier() and args.get("path", HUGGING_FACE).startswith(HUGGING_FACE)
        args["validation"] = other if is_split else _located(other)
    if flags.reward is not None:
        args |= _reward_args(flags.reward)
    named = {"prompt_column": flags.prompt_column, "answer_column": flags.answer_column}
    named["instructions"] = flags.system_prompt
    return env_id, args | {name: value for name, value in named.items() if value is not None}


def as_overrides(args: dict[str, Any]) -> list[str]:
    """As JSON, so that a column called `1` or `no` stays text."""
    return [f"env.args.{name}={json.dumps(value, ensure_ascii=False)}" for name, value in args.items()]


def reward_paths(env_id: str, args: dict[str, Any]) -> list[Path]:
    """The files and folders with the code of a table's own reward."""
    if table_of(env_id, args) is None or args.get("reward") in (None, *BUILT_IN_REWARDS):
        return []
    imports = args.get("reward_imports")
    return [absolute(str(path)) for path in (args["reward"], *(imports if isinstance(imports, list) else ()))]


def python_files(path: Path) -> list[Path]:
    return sorted(path.rglob("*.py")) if path.is_dir() else [path] if path.suffix == ".py" and path.is_file() else []


def _not_a_table(env_id: str, flag: str) -> UserError:
    dataset = f"For a Hugging Face dataset, write {HUGGING_FACE}{env_id}. " if HUB_ID.fullmatch(env_id) else ""
    return UserError(
        f"{flag} is for a table, and '{env_id}' is not one. {dataset}A table's file ends in .csv, .tsv, .jsonl, .json "
        "or .parquet."
    )


def _located(table: str) -> str:
    """So that a resumed run finds it from any folder."""
    if not table.startswith(HUGGING_FACE):
        return str(_existing(table, "Check the path."))
    if not DATASET.fullmatch(table):
        raise UserError(
            f"'{table}' names no dataset. Write {HUGGING_FACE}OWNER/NAME or {HUGGING_FACE}OWNER/NAME:SUBSET."
        )
    return table


def _existing(name: str, fix: str) -> Path:
    # A link keeps its own name, whose ending says what kind of file it is.
    path = absolute(Path(name).parent) / Path(name).name
    if os.path.isfile(path):  # noqa: PTH113 - Path raises on a long name
        return path
    near = [file.name for file in path.parent.glob("*.*")] if os.path.isdir(path.parent) else []  # noqa: PTH112
    raise UserError(f"There is no file {path}.{did_you_mean(path.name, near)} {fix}")


def _reward_args(reward: str) -> dict[str, Any]:
    if reward in BUILT_IN_REWARDS:
        return {"reward": reward}
    if not (parts := re.fullmatch(r"(.+\.py)(?::(\w+))?", reward)):
        raise UserError(f"There is no reward '{reward}'.{did_you_mean(reward, BUILT_IN_REWARDS)} {REWARD_FORMS}")
    file = _existing(parts[1], REWARD_FORMS).resolve()
    try:
        ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno or 1}: {error.msg}. Fix that in the file.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Change its permissions.") from error
    return {"reward": str(file), "reward_function": parts[2] or "reward", "reward_imports": _own_imports(file)}


def _own_imports(reward: Path) -> list[str]:
    """What the reward imports, directly or not, from outside the virtualenv.

    A worker may read what its arguments name. Naming these, and not their folder, keeps the rest of it private.
    """
    invalidate_caches()
    package = _package_of(reward)
    callers = os.environ[SEARCH_PATH].split(os.pathsep) if SEARCH_PATH in os.environ else []
    folders = [str(file.parent) for file in (package, reward) if file] + callers
    waiting, seen, found = [reward], set(sys.stdlib_module_names), []
    while waiting:
        names = {name for file in python_files(waiting.pop()) for name in _imported_names(file)} - seen
        seen |= names
        paths = [path for name in names if (path := _own_module(name, folders))]
        waiting += paths
        found += paths
    return sorted(map(str, found))


def _package_of(file: Path) -> Path | None:
    """The outermost."""
    return min(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents), default=None)


def _imported_names(file: Path) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, OSError):  # If the file is ever imported, Python will say so.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom) and (package := _package_of(file)):
            yield package.name


def _own_module(name: str, folders: list[str]) -> Path | None:
    """Where a script with `folders` on its path would find the module, unless that is among the installed packages."""
    spec = PathFinder.find_spec(name, [*folders, *sys.path]) or (None if name in sys.modules else find_spec(name))
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    if not place or {"site-packages", "dist-packages"} & set(Path(place).parts):
        return None
    return Path(place).absolute()
