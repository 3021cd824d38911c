"""Read the tasks of a run, and refuse data that would train or measure the wrong thing."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from skyrl_verifiers.commands.inputs.data_files import paired
from skyrl_verifiers.config.mix import MIX, VALIDATION, members
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.earlier import DataFiles, files_at_start
from skyrl_verifiers.data.original import OriginalRows
from skyrl_verifiers.data.overlap import count_overlap, disjoint, is_single_turn, repeats
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import sha256
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.runs.inputs import RunData
from skyrl_verifiers.types import Message

# More than any chat template adds to a message.
TEMPLATE_TOKENS = 512


class Silent(Reporter):
    def note(self, text: str) -> None:
        """For work whose findings are said elsewhere."""

    warn = note


def load_data(cfg: RunConfig, chat: ChatFormat, reporter: Reporter, start: dict[str, Any] | None = None) -> RunData:
    """`start` is the record of a run that is resumed, which gets the tasks that it began with if they still exist."""
    files = DataFiles.of(cfg) if start is None else _resumed_files(cfg, chat, start)
    data = _load(files, cfg, chat, reporter, start)
    if text := data.overlap.about_prompts():
        reporter.note(text)
    if text := data.overlap.about_repeats():
        reporter.warn(text)
    return data


def _resumed_files(cfg: RunConfig, chat: ChatFormat, start: dict[str, Any]) -> DataFiles:
    candidates = files_at_start(DataFiles.of(cfg), start)
    for files in candidates if len(candidates) > 1 else []:
        with suppress(UserError):  # Not every export of the folder would do for this run.
            if _load(files, cfg, chat, Silent(), start).fingerprints() == start["data"]:
                return files
    return candidates[0]


def _load(files: DataFiles, cfg: RunConfig, chat: ChatFormat, reporter: Reporter, start: dict | None) -> RunData:
    train = fitting(read_training(cfg, files.train), "training", cfg, chat, reporter)
    validation = fitting(read_validation(cfg, files.validation), "validation", cfg, chat, reporter)
    train, validation = disjoint(train, validation, bool(cfg.env.mix or cfg.env.validation), reporter)
    repeated, trained_on = repeats(train, validation, partial(is_single_turn, files.train, reporter)), set[str]()
    if repeated and start and train.fingerprint() == start["data"]["training"]:
        trained_on = trained_on.union(*repeated.values())  # It began under a release that compared whole tasks.
    elif repeated:
        train = _without_repeats(train, set(repeated), reporter)
    for share in train.shares:
        if not share.size:
            raise UserError(
                f"'{share.name}' of env.mix has no task left to train on. Take it out of the mix, keep its tasks out "
                "of validation, or raise trainer.max_prompt_length.",
                "no_tasks",
            )
    if not train:
        raise UserError("There are no training tasks. Make them with `skyvf prepare ENV_ID`.", "no_tasks")
    digests = [sha256(Path(path)) for path in files.paths]
    return RunData(train, validation, count_overlap(train, validation, trained_on), digests)


def _without_repeats(train: TaskDataset, repeated: set[str], reporter: Reporter) -> TaskDataset:
    kept = train.without(repeated)
    if not kept:
        raise UserError(
            "Every training task has the prompt of a validation task, so the held-out reward would mislead. Split "
            "the tasks again with `skyvf prepare`, or set data.val_data=[].",
            "split_overlap",
        )
    reporter.note(f"Left out {len(train) - len(kept)} training task(s) that repeat a validation task.")
    return kept


def read_training(cfg: RunConfig, paths: list[str]) -> TaskDataset:
    return _read(cfg, MIX, cfg.env.mix, paths)


def read_validation(cfg: RunConfig, paths: list[str]) -> TaskDataset:
    return _read(cfg, VALIDATION, cfg.env.validation, paths)


def fitting(tasks: TaskDataset, kind: str, cfg: RunConfig, chat: ChatFormat, reporter: Reporter) -> TaskDataset:
    """The tasks whose prompts are not too long."""
    limit, longest = cfg.trainer.max_prompt_length, 0

    def fits(prompt: list[Message]) -> bool:
        nonlocal longest
        if sum(len(message["content"].encode()) + TEMPLATE_TOKENS for message in prompt) <= limit:
            return True
        length = len(chat.render(prompt, None))
        longest = max(longest, length)
        return length <= limit

    kept = tasks.where_prompt(fits)
    if len(kept) < len(tasks):
        cause = f"{len(tasks) - len(kept)} of {len(tasks)} {kind} prompts are over {limit} tokens"
        if not kept:
            raise UserError(f"{cause}. Raise trainer.max_prompt_length to {longest}.", "prompts_too_long")
        reporter.warn(f"{cause} (trainer.max_prompt_length), and are left out. The longest has {longest}.")
    return kept


def _read(cfg: RunConfig, key: str, entries: list, paths: list[str]) -> TaskDataset:
    if not (entries and paths):
        return TaskDataset.read(paths, OriginalRows(Store(), cfg.env.id, cfg.env.args))
    return TaskDataset.mix(
        [
            (member, TaskDataset.read([path], OriginalRows(Store(), member.id, member.args)))
            for member, path in paired(key, members(key, entries), paths)
        ]
    )
