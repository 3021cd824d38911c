"""Check the settings of every run of a sweep, so that the last does not turn out to be wrong after hours."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from skyrl_verifiers.config.functions import own_functions
from skyrl_verifiers.config.narrowing import require_exact
from skyrl_verifiers.config.resolve import require_comparison, resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import IN_RUN_FOLDER, Settings, compose_settings
from skyrl_verifiers.config.sweep import Combination, combinations
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.report.page import MOST_RUNS


@dataclass(frozen=True)
class SweepRequest:
    env_id: str | None
    recipe: str | None
    file: str | None
    overrides: list[str]


@dataclass(frozen=True)
class CheckedRun:
    combination: Combination
    words: list[str]
    settings: Settings
    cfg: RunConfig


def override(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def checked_runs(request: SweepRequest, defaults: list[str], notes: list[str]) -> tuple[Path, list[CheckedRun]]:
    """The sweep's folder, which `run_dir` names, and its runs."""

    def composed(overrides: list[str]) -> Settings:
        return compose_settings(request.env_id, request.recipe, request.file, defaults, overrides, notes)

    listed, seen = combinations(request.overrides, MOST_RUNS), list[Settings]()
    for one in listed:
        with naming(one):
            settings = composed(one.overrides)
            _require_another_run(settings, seen)
        seen.append(settings)
    with naming(listed[0]):
        folder = Path(str(resolve(seen[0]).run_dir))
    runs = []
    for one in listed:
        with naming(one):
            inside = override("run_dir", str(folder / one.name))
            overrides = [*one.overrides, *_own_folders(composed([*one.overrides, inside]), folder / one.name)]
            settings = composed([*overrides, inside])
            own_functions(settings.values)
            require_comparison(cfg := resolve(settings))
            require_exact(cfg, settings.written)
        runs.append(CheckedRun(one, [*filter(None, [request.env_id]), *overrides], settings, cfg))
    return folder, runs


@contextmanager
def naming(combination: Combination) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not combination.swept:
            raise
        raise UserError(f"With {' '.join(combination.swept)}: {error}") from error


def _require_another_run(settings: Settings, earlier: list[Settings]) -> None:
    """The same run twice would count as two seeds that agree."""
    if earlier and settings.values.get("run_dir") != earlier[0].values.get("run_dir"):
        raise UserError("run_dir is the folder of the whole sweep, and each run gets one inside it. Give it one value.")
    if any(settings.values == other.values for other in earlier):
        raise UserError("This is the same run as an earlier one. List each value once, and give each key once.")


def _own_folders(settings: Settings, run: Path) -> list[str]:
    """Runs cannot share a folder that the user named for checkpoints or logs, so each gets one inside it."""
    named = {key: path for key in IN_RUN_FOLDER if (path := settings.values.get(key))}
    shared = {key: path for key, path in named.items() if not Path(path).is_relative_to(run)}
    return [override(key, f"{path.rstrip('/')}/{run.name}") for key, path in shared.items()]
