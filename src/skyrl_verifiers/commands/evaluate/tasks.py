"""The validation tasks of an evaluation. For a run, none of them is a task that it trained on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from skyrl_verifiers.commands.evaluate.request import Request, without_files
from skyrl_verifiers.commands.inputs.data import Silent, fitting, read_training, read_validation
from skyrl_verifiers.commands.inputs.data_files import with_data_paths
from skyrl_verifiers.commands.inputs.resume import stored_settings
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


def with_validation_files(request: Request, scratch: Path, reporter: Reporter) -> RunConfig:
    """Tasks that have to be exported go to `scratch`."""
    settings = request.settings
    cfg = resolve(settings)
    if request.own_tasks:
        gone = [path for path in cfg.data.val_data if not any(map(Path.is_file, with_earlier(Path(path))))]
        if cfg.data.val_data and not gone:
            return cfg
        reporter.note(f"{gone[0]} is gone." if gone else "The run had no validation tasks.")
        settings = without_files(settings)
    return resolve(with_data_paths(settings, resolve(settings), RunFolder(scratch), reporter, validation_only=True))


def validation_tasks(request: Request, cfg: RunConfig, chat: ChatFormat | None, reporter: Reporter) -> TaskDataset:
    """Without a chat format, the prompts' lengths are not known."""
    paths = _own_files(request.run, cfg, chat) if request.run and request.own_tasks else cfg.data.val_data
    tasks = read_validation(cfg, paths)
    if not tasks:
        raise UserError(
            "There are no validation tasks. Make some with `skyvf prepare ENV_ID --num-eval N`, or name a file with "
            "data.val_data."
        )
    if chat:
        tasks = fitting(tasks, "validation", cfg, chat, reporter)
    if request.run is None:
        return tasks
    if request.own_tasks and tasks.fingerprint() != request.run.read_start()["data"]["validation"]:
        reporter.warn(
            "These are not the tasks that the run was validated on, so the scores cannot be compared with its own. If "
            "you have a copy of those, name it with data.val_data."
        )
    if request.only:
        tasks = replace(tasks, table=tasks.table.filter([task.environment == request.only for task in tasks.tasks()]))
    trained = _trained_on(request.run)
    trained |= _repeating(tasks, request.run, trained, request.own_tasks, reporter)
    kept = tasks.without(trained)
    if not kept:
        raise UserError("No validation task is left that the run did not train on. Name others with data.val_data.")
    if len(kept) < len(tasks):
        reporter.warn(f"The run trained on {len(tasks) - len(kept)} of these {len(tasks)} tasks. They are left out.")
    return kept


def chosen_items(tasks: TaskDataset, count: int | None) -> list[Item]:
    """A file may be sorted by difficulty, so these are not its first. They are the same for every model."""
    rows = Random(0).sample(range(len(tasks)), len(tasks))[:count]
    return [tasks[row] for row in sorted(rows)]


def _own_files(run: RunFolder, cfg: RunConfig, chat: ChatFormat | None) -> list[str]:
    """The run's validation files, wherever a later `prepare` has put them."""
    start = run.read_start()

    def fit(paths: list[str]) -> bool:
        tasks = read_validation(cfg, paths)
        tasks = fitting(tasks, "validation", cfg, chat, Silent()) if chat else tasks
        return tasks.fingerprint() == start["data"]["validation"]

    return files_at_start(cfg.data.val_data, start.get("data_files", []), fit)


def _trained_on(run: RunFolder) -> set[str]:
    files = [file for file in list_rollouts(run.rollouts) if file.phase == "train"]
    return {row["task_id"] for file in files for _, row in file.rows(["task_id"])}


def _repeating(tasks: TaskDataset, run: RunFolder, trained: set[str], own: bool, reporter: Reporter) -> set[str]:
    """The tasks that the run trained on under another id, as other metadata or another system prompt gives."""
    start = run.read_start()
    found, unseen = set[str](), set(trained)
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
    for paths, read in ((cfg.data.train_data, read_training), (cfg.data.val_data, read_validation)):
        if all(Path(path).is_file() for path in paths):
            yield read(cfg, paths)
        for earlier in (file for path in paths for file in with_earlier(Path(path))[1:]):
            yield TaskDataset.read([str(earlier)])
