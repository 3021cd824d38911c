"""Make a sweep's folder: install its environments, and settle the tasks that its runs share."""

import json
import shutil
from pathlib import Path

from skyrl_verifiers.commands.inputs.data_files import TRAIN_DATA, VAL_DATA, with_data_paths
from skyrl_verifiers.commands.inputs.models import with_absolute_paths
from skyrl_verifiers.commands.inputs.run import fetch_tokenizer
from skyrl_verifiers.commands.sweep.checks import CheckedRun, SweepRequest, naming
from skyrl_verifiers.config.keys import Values
from skyrl_verifiers.config.mix import MIX, VALIDATION
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.config.warm_start import SCRATCH
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, locked, making_folder, read_text, sha256, write_text
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.runs.sweep import Sweep, SweepFolder, SweptRun

PINNED = ("env.id", "env.data_dir", MIX, VALIDATION, TRAIN_DATA, VAL_DATA)


def start_sweep(folder: SweepFolder, request: SweepRequest, checked: list[CheckedRun], reporter: Reporter) -> None:
    """If the sweep is refused or stopped here, no folder is left."""
    with making_folder(folder.path), locked(folder.path) as alone:
        if any(folder.path.iterdir()):
            fix = f", or continue it with `skyvf train --resume {folder.path}`" if folder.record.exists() else ""
            raise UserError(f"The sweep folder {folder.path} is not empty. Choose another run_dir{fix}.")
        try:
            if request.file:
                write_text(folder.config, read_text(absolute(request.file)))
            _fetch_models(checked, reporter)
            runs = _with_shared_tasks(checked, folder, reporter)
            folder.write(Sweep(str(folder.path), str(Path.cwd()), request.recipe, bool(request.file), runs))
        except BaseException:
            if alone:
                shutil.rmtree(folder.data, ignore_errors=True)
                folder.config.unlink(missing_ok=True)
            raise


def _fetch_models(checked: list[CheckedRun], reporter: Reporter) -> None:
    """Their configs and tokenizers, which is enough to find a mistyped name."""
    roles = ("policy", "ref", "critic")
    distinct = {tuple(getattr(run.cfg.trainer, role).model.path for role in roles): run for run in reversed(checked)}
    for (policy, *_), run in distinct.items():
        if policy != SCRATCH:
            with naming(run.combination):
                fetch_tokenizer(resolve(with_absolute_paths(run.settings)), reporter)


def _with_shared_tasks(checked: list[CheckedRun], folder: SweepFolder, reporter: Reporter) -> list[SweptRun]:
    """Tasks are exported once. Left to itself, each run might draw others from an environment with chance in it."""
    shared: dict[str, tuple[Values, list[str]]] = {}
    runs = []
    for run in checked:
        if (source := _source_of_tasks(run.settings)) not in shared:
            with naming(run.combination):
                values = with_data_paths(run.settings, folder.data / str(len(shared)), reporter).values
                files = [Path(file) for key in (TRAIN_DATA, VAL_DATA) for file in values[key]]
                for file in (file for file in files if not file.is_file()):
                    raise UserError(f"{file} does not exist. Correct {TRAIN_DATA} or {VAL_DATA}.")
            shared[source] = {key: values[key] for key in PINNED if key in values}, list(map(sha256, files))
        runs.append(SweptRun(run.combination.name, run.combination.swept, run.words, *shared[source]))
    if len(shared) > 1 and len({_held_out(tasks[VAL_DATA]) for tasks, _ in shared.values()}) > 1:
        reporter.warn("The values under env give different held-out tasks, so the report will not rank these runs.")
    return runs


def _held_out(files: list[str]) -> frozenset[str]:
    return frozenset(task.task_id for task in TaskDataset.read(files).exported())


def _source_of_tasks(settings: Settings) -> str:
    about_tasks = {key: value for key, value in settings.values.items() if key.startswith(("env.", *PINNED))}
    return json.dumps(about_tasks, sort_keys=True)
