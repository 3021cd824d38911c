"""Whether the model sees nothing but the prompts of some stored tasks."""

import json
from pathlib import Path

from skyrl_verifiers.data.folder import export_of
from skyrl_verifiers.data.original import OriginalRows
from skyrl_verifiers.data.repeats import Export
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.reporter import Reporter


def is_single_turn(paths: list[str], reporter: Reporter, export: Export) -> bool:
    """As recorded for the file among `paths` that holds these tasks, or else as their environment says."""
    for path in paths:
        manifest = export_of(Path(path))
        if manifest and manifest.single_turn is not None:
            tasks = TaskDataset.read([path], OriginalRows(Store())).one_of_each_environment()
            if any((task.environment, task.env_args) == export for task in tasks):
                return manifest.single_turn
    args = json.loads(export[1])
    with inspecting(find_installed(Store(), export[0], reporter, args), args=args) as worker:
        header, _ = worker.tasks(args, [])
    return bool(header["single_turn"])
