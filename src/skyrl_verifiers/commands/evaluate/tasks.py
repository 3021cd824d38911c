"""The validation tasks of an evaluation. For a run, none of them is a task that it trained on."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from skyrl_verifiers.commands.evaluate.request import Request, without_files
from skyrl_verifiers.commands.inputs.data import Side, Silent, fitting, read_side
from skyrl_verifiers.commands.inputs.data_files import with_data_paths
from skyrl_verifiers.commands.inputs.resume import stored_settings
from skyrl_verifiers.commands.warm_start.record import imitated_tasks
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.folder import files_at_start, with_earlier
from skyrl_verifiers.data.overlap import is_single_turn, repeats, same_questions
from skyrl_verifiers.data.tasks import Item, TaskDataset
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.rollouts import list_rollouts


def validation_items(request: Request, chat: ChatFormat | None, most: int | None, reporter: Reporter) -> list[Item]:
    """Without a chat format, the prompts' lengths are not known."""
    with tempfile.TemporaryDirectory(prefix="skyvf-eval-") as scratch:
        tasks = _read(request, _with_files(request, Path(scratch), reporter), chat, reporter)
    if not tasks:
        raise UserError(
            "There are no validation tasks. Make some with `skyvf prepare ENV_ID --num-eval N`, or name a file with "
            "data.val_data."
        )
    if request.only:
        tasks = replace(tasks, table=tasks.table.filter([task.environment == request.only for task in tasks.tasks()]))
    kept = tasks.without(_trained_on(tasks, request.run, request.own_tasks, reporter)) if request.run else tasks
    if not kept:
        raise UserError("No validation task is left that the run did not train on. Name others with data.val_data.")
    if len(kept) < len(tasks):
        reporter.warn(f"The run trained on {len(tasks) - len(kept)} of these {len(tasks)} tasks. They are left out.")
    # A file may be sorted by difficulty, so these are not its first. They are the same for every model.
    rows = Random(0).sample(range(len(kept)), len(kept))[:most]
    return [kept[row] for row in sorted(rows)]


def _with_files(request: Request, scratch: Path, reporter: Reporter) -> RunConfig:
    """Tasks that have to be exported go to `scratch`."""
    settings = request.settings
    if request.own_tasks:
        cfg = resolve(settings)
        gone = [path for path in cfg.data.val_data if not any(map(Path.is_file, with_earlier(Path(path))))]
        if cfg.data.val_data and not gone:
            return cfg
        reporter.note(f"{gone[0]} is gone." if gone else "The run had no validation tasks.")
        settings = without_files(settings)
    return resolve(with_data_paths(settings, scratch, reporter, validation_only=True))


def _read(request: Request, cfg: RunConfig, chat: ChatFormat | None, reporter: Reporter) -> TaskDataset:
    """A run's own tasks are found wherever a later `prepare` has put them."""

    def read(paths: list[str], reporter: Reporter) -> TaskDataset:
        tasks = read_side(cfg, "validation", paths)
        return fitting(tasks, "validation", cfg, chat, reporter) if chat else tasks

    if not (request.run and request.own_tasks):
        return read(cfg.data.val_data, reporter)
    start = request.run.read_start()
    digests, wanted = start.get("data_files", []), start["data"]["validation"]
    paths = files_at_start(cfg.data.val_data, digests, fit=lambda files: read(files, Silent()).fingerprint() == wanted)
    tasks = read(paths, reporter)
    if tasks and tasks.fingerprint() != wanted:
        reporter.warn(
            "These are not the tasks that the run was validated on, so the scores cannot be compared with its own. If "
            "you have a copy of those, name it with data.val_data."
        )
    return tasks


def _trained_on(tasks: TaskDataset, run: RunFolder, own: bool, reporter: Reporter) -> set[str]:
    """Also the tasks that the run trained on under another id, as other metadata or another system prompt gives."""
    files = [file for file in list_rollouts(run.rollouts) if file.phase == "train"]
    found = {row["task_id"] for file in files for _, row in file.rows(["task_id"])}
    found |= imitated_tasks(run)
    start, unseen = run.read_start(), set(found)
    cfg = resolve(stored_settings(run, start))
    single_turn = partial(is_single_turn, cfg.data.train_data, reporter)
    for stored in _stored_tasks(cfg):
        seen = unseen & stored.task_ids()
        unseen -= seen
        if seen and not own:
            found |= same_questions(tasks, stored.without(stored.task_ids() - seen))
        if seen:
            repeated = repeats(stored, tasks, single_turn)
            found = found.union(*(ids for task_id, ids in repeated.items() if task_id in seen))
        if not unseen:
            break
    related = any(task.environment in start["environments"] for task in tasks.one_of_each_environment())
    if unseen and related and not own:
        reporter.warn(
            f"The run's data files no longer hold {count(len(unseen), 'task')} that it trained on, so only an equal id "
            "can show a repeat among these."
        )
    return found


def _stored_tasks(cfg: RunConfig) -> Iterator[TaskDataset]:
    """Whatever the run's files hold or once held. After a new split, a task that it trained on can be in either."""
    sides: dict[Side, list[str]] = {"training": cfg.data.train_data, "validation": cfg.data.val_data}
    for side, paths in sides.items():
        if all(Path(path).is_file() for path in paths):
            yield read_side(cfg, side, paths)
        for earlier in (file for path in paths for file in with_earlier(Path(path))[1:]):
            yield TaskDataset.read([str(earlier)])
