"""What is particular to tasks that come from a user's table."""

import json
import re
import runpy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.table import BUILT_IN_REWARDS, REWARD_FORMS, python_files, reward_paths
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, sha256
from skyrl_verifiers.names import HUGGING_FACE, TABLE, bundled_folders, table_of
from skyrl_verifiers.types import Task

# The rest is read when the tasks are exported.
FIRST_ROWS = 10_000
# As a worker words the environment's error.
MISTAKE = re.compile(r"TableError: (.*) \(.*?\.py, line \d+\)(?:, after .*)?(.*)", re.DOTALL)


def check_table(args: dict[str, Any]) -> None:
    """Name a mistake in a table's files before anything slow is loaded. `args` must be all of its arguments.

    The environment's reader is run by its path, as importing its package would import Verifiers.
    """
    reader = runpy.run_path(str(bundled_folders()[TABLE] / TABLE / "rows.py"))
    columns = args.get("prompt_column", "prompt"), args.get("answer_column", "answer")
    needs_answer = args.get("reward") in BUILT_IN_REWARDS or "answer_column" in args
    try:
        for file in _files(args):
            for _ in islice(reader["read_rows"](str(file), "train", *columns, needs_answer), FIRST_ROWS):
                pass
    except reader["TableError"] as error:
        raise UserError(str(error)) from error
    if "reward" not in args:
        raise UserError(f"A table needs a reward. {REWARD_FORMS}")


@contextmanager
def plain_mistakes(env_id: str) -> Iterator[None]:
    """A mistake in the user's files is not one of the environment, whose code they have never seen."""
    try:
        yield
    except UserError as error:
        if env_id == TABLE and (mistake := MISTAKE.fullmatch(getattr(error, "cause", ""))):
            raise UserError(mistake[1] + mistake[2].removeprefix(".")) from error
        raise


def table_digests(tasks: Iterable[Task]) -> dict[str, str]:
    """Of each table that these tasks came from, and of each file of their rewards."""
    files: list[Path] = []
    for task in tasks:
        if table_of(task.environment, args := json.loads(task.env_args)):
            files += _files(args)
            files += [file for path in reward_paths(task.environment, args) for file in python_files(path)]
    return {str(file): sha256(file) for file in dict.fromkeys(files) if file.is_file()}


def edits_since(digests: dict[str, str]) -> list[str]:
    """A sentence for each file of `table_digests` that has changed."""
    changed = [name for name, digest in digests.items() if not Path(name).is_file() or sha256(Path(name)) != digest]
    rewards, tasks = "so its rewards may have too", "which goes on with the rows that it began with"
    return [
        f"{name} has changed since this run began, {rewards if name.endswith('.py') else tasks}." for name in changed
    ]


def _files(args: dict[str, Any]) -> list[Path]:
    """Without Hugging Face's datasets and their splits."""
    names = (name for name in (args["path"], args.get("validation")) if name and not name.isidentifier())
    return [absolute(Path(name).parent) / Path(name).name for name in names if not name.startswith(HUGGING_FACE)]
