"""`train`, `evaluate` and `check` for Python. Each runs the command of that name, and so takes the same settings.

`env_id` is the ENV_ID. Overrides follow it, or come as `overrides=`: each is a `key=value` word, a list of such words,
or a mapping from keys to values. The other arguments are the command's flags.

Each raises `UserError` for wrong input, `RunError` if the work cannot go on, and `Stopped` if it is interrupted.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from pydantic import TypeAdapter

from skyrl_verifiers.commands.child import run_in_child
from skyrl_verifiers.commands.results import CheckReport, DryRun, EvalResult, TrainResult
from skyrl_verifiers.commands.words import Overrides, PathText, TableArguments, command_line, table_flags
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.sweep import SweepFolder


@overload
def train(
    env_id: PathText | None = None,
    *words: Overrides,
    overrides: Overrides = (),
    config_name: str | None = None,
    config: PathText | None = None,
    resume: PathText | None = None,
    dry_run: Literal[False] = False,
    **table: Unpack[TableArguments],
) -> TrainResult: ...
@overload
def train(
    env_id: PathText | None = None,
    *words: Overrides,
    overrides: Overrides = (),
    config_name: str | None = None,
    config: PathText | None = None,
    resume: PathText | None = None,
    dry_run: Literal[True],
    **table: Unpack[TableArguments],
) -> DryRun: ...
def train(
    env_id: PathText | None = None,
    *words: Overrides,
    overrides: Overrides = (),
    config_name: str | None = None,
    config: PathText | None = None,
    resume: PathText | None = None,
    dry_run: bool = False,
    **table: Unpack[TableArguments],
) -> TrainResult | DryRun:
    """Train a model, as `skyvf train` does: `train("reverse-words", {"trainer.max_training_steps": 10})`.

    `config_name` is a bundled recipe, `config` a YAML file, and `resume` a run folder to go on with. An interrupt saves
    the run and raises `Stopped`, whose `run_dir` can be given as `resume`.
    """
    if resume and SweepFolder(absolute(Path(resume))).record.exists():
        raise UserError(f"{resume} is a sweep. Resume it with `skyvf train --resume`, or give one of its runs.")
    flags = {"config_name": config_name, "config": config, "resume": resume, "dry_run": dry_run}
    return _run("train", DryRun if dry_run else TrainResult, env_id, [*words, overrides], flags | table_flags(table))


def evaluate(
    env_id: PathText | None = None,
    *words: Overrides,
    overrides: Overrides = (),
    config_name: str | None = None,
    config: PathText | None = None,
    model: PathText | None = None,
    checkpoint: Literal["last", "best"] | None = None,
    base_url: str | None = None,
    api_key_var: str | None = None,
    tasks: int | None = None,
    samples: int | None = None,
    output_dir: PathText | None = None,
    **table: Unpack[TableArguments],
) -> EvalResult:
    """Score a model on the validation tasks, as `skyvf eval` does: `evaluate("reverse-words", model=run.run_dir)`.

    `model` is a model's name or folder, a run folder or an adapter, or with `base_url` a server's name for its model.
    Raises `RunError` if so many episodes fail that the scores cannot be relied on.
    """
    flags = {"config_name": config_name, "config": config, "model": model, "checkpoint": checkpoint}
    server = {"base_url": base_url, "api_key_var": api_key_var}
    others = {"tasks": tasks, "samples": samples, "output_dir": output_dir}
    return _run("eval", EvalResult, env_id, [*words, overrides], flags | server | others | table_flags(table))


def check(
    env_id: PathText | None = None,
    *words: Overrides,
    overrides: Overrides = (),
    config_name: str | None = None,
    config: PathText | None = None,
    tasks: int | None = None,
    **table: Unpack[TableArguments],
) -> CheckReport:
    """Play a few tasks and say whether training on them could work, as `skyvf check` does.

    A check that fails raises nothing: see `passed` and `findings`.
    """
    flags = {"config_name": config_name, "config": config, "tasks": tasks}
    return _run("check", CheckReport, env_id, [*words, overrides], flags | table_flags(table))


def _run(command: str, kind: type, env_id: PathText | None, words: Iterable[Overrides], flags: dict[str, Any]) -> Any:
    return TypeAdapter(kind).validate_python(run_in_child([command, *command_line(env_id, words, flags)]))
