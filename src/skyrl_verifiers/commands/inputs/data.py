"""Read the tasks of a run, and refuse data that would train or measure the wrong thing."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from skyrl_verifiers.commands.inputs.data_files import paired
from skyrl_verifiers.config.mix import MIX, VALIDATION, members
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.folder import files_at_start
from skyrl_verifiers.data.identity import count_overlap
from skyrl_verifiers.data.overlap import disjoint, is_single_turn, repeats, without_repeats
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import sha256
from skyrl_verifiers.images import IMAGES, with_sizes
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import ChatFormat
from skyrl_verifiers.runs.inputs import RunData
from skyrl_verifiers.types import Message
from skyrl_verifiers.worker.tasks import BETWEEN_MESSAGES

# More than any chat template adds to a message.
TEMPLATE_TOKENS = 512

Side = Literal["training", "validation"]


class Silent(Reporter):
    def note(self, text: str) -> None:
        """For work whose findings are said elsewhere."""

    warn = note


def load_data(cfg: RunConfig, chat: ChatFormat, reporter: Reporter, start: dict[str, Any] | None = None) -> RunData:
    """`start` is the record of a run that is resumed, which gets the tasks that it began with if they still exist."""
    paths = [*cfg.data.train_data, *cfg.data.val_data]
    if start:
        paths = files_at_start(
            paths,
            start.get("data_files", []),
            fit=lambda files: _load(files, cfg, chat, Silent(), start).fingerprints() == start["data"],
        )
    data = _load(paths, cfg, chat, reporter, start)
    if text := data.overlap.about_prompts():
        reporter.note(text)
    if text := data.overlap.about_repeats():
        reporter.warn(text)
    return data


def _load(paths: list[str], cfg: RunConfig, chat: ChatFormat, reporter: Reporter, start: dict | None) -> RunData:
    """`paths` stand for the config's training files, and then its validation files."""
    train_paths, validation_paths = paths[: len(cfg.data.train_data)], paths[len(cfg.data.train_data) :]
    train = fitting(read_side(cfg, "training", train_paths), "training", cfg, chat, reporter)
    validation = fitting(read_side(cfg, "validation", validation_paths), "validation", cfg, chat, reporter)
    train, validation = disjoint(train, validation, bool(cfg.env.mix or cfg.env.validation), reporter)
    repeated, trained_on = repeats(train, validation, partial(is_single_turn, train_paths, reporter)), set[str]()
    if repeated and start and train.fingerprint() == start["data"]["training"]:
        trained_on = trained_on.union(*repeated.values())  # It began under a release that compared whole tasks.
    elif repeated:
        train = without_repeats(train, set(repeated), reporter)
    for share in train.shares:
        if not share.size:
            raise UserError(
                f"'{share.name}' of env.mix has no task left to train on. Take it out of the mix, keep its tasks out "
                "of validation, or raise trainer.max_prompt_length.",
                "no_tasks",
            )
    if not train:
        raise UserError("There are no training tasks. Make them with `skyvf prepare ENV_ID`.", "no_tasks")
    digests = [sha256(Path(path)) for path in paths]
    alike = count_overlap(train.exported(), validation.without(trained_on).exported())
    overlap = replace(alike, validation=len(validation), trained_on=len(validation) - alike.validation)
    return RunData(train, validation, overlap, digests)


def read_side(cfg: RunConfig, side: Side, paths: list[str]) -> TaskDataset:
    key, entries = (MIX, cfg.env.mix) if side == "training" else (VALIDATION, cfg.env.validation)
    if not (entries and paths):
        return TaskDataset.read(paths, cfg.env.id, cfg.env.args)
    pairs = paired(key, members(key, entries), paths)
    return TaskDataset.mix([(member, TaskDataset.read([path], member.id, member.args)) for member, path in pairs])


def fitting(tasks: TaskDataset, kind: str, cfg: RunConfig, chat: ChatFormat, reporter: Reporter) -> TaskDataset:
    """The tasks whose prompts are not too long. Chats are refused if the model has no template."""
    limit, longest, are_plain = cfg.trainer.max_prompt_length, 0, tasks.are_plain()
    if not all(are_plain):
        chat.require_template()
    pictured = tasks.has_images()

    def fits(prompt: list[Message], plain: bool) -> bool:
        nonlocal longest
        prompt = list(map(with_sizes, prompt)) if pictured else prompt
        most = sum(len(message["content"].encode()) + TEMPLATE_TOKENS for message in prompt)
        if most <= limit and not any(IMAGES in message for message in prompt):
            return True
        texts = (message["content"] for message in prompt)
        length = len(chat.plain.render(BETWEEN_MESSAGES.join(texts)) if plain else chat.render(prompt, None))
        longest = max(longest, length)
        return length <= limit

    kept = tasks.where(list(map(fits, tasks.prompts(), are_plain)))
    if len(kept) < len(tasks):
        cause = f"{len(tasks) - len(kept)} of {len(tasks)} {kind} prompts are over {limit} tokens"
        if not kept:
            raise UserError(f"{cause}. Raise trainer.max_prompt_length to {longest}.", "prompts_too_long")
        reporter.warn(f"{cause} (trainer.max_prompt_length), and are left out. The longest has {longest}.")
    return kept
