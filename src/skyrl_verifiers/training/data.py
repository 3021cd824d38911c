"""Read the tasks of a run, and refuse data that would train or measure the wrong thing."""

from dataclasses import dataclass

from skyrl_verifiers.config.mix import MIX, VALIDATION, members
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.dataset.original import OriginalRows
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat_format import ChatFormat
from skyrl_verifiers.rollout.records import Message
from skyrl_verifiers.store.store import Store
from skyrl_verifiers.training.data_files import paired
from skyrl_verifiers.training.overlap import disjoint
from skyrl_verifiers.training.tasks import TaskDataset

# More than any chat template adds to a message.
TEMPLATE_TOKENS = 512


@dataclass(frozen=True)
class RunData:
    train: TaskDataset
    validation: TaskDataset

    def fingerprints(self) -> dict[str, str]:
        return {"training": self.train.fingerprint(), "validation": self.validation.fingerprint()}


def load_data(cfg: RunConfig, chat: ChatFormat, reporter: Reporter) -> RunData:
    train = fitting(read_training(cfg), "training", cfg, chat, reporter)
    validation = fitting(read_validation(cfg), "validation", cfg, chat, reporter)
    data = RunData(*disjoint(train, validation, bool(cfg.env.mix or cfg.env.validation), reporter))
    for share in data.train.shares:
        if not share.size:
            raise UserError(
                f"'{share.name}' of env.mix has no task left to train on. Take it out of the mix, keep its tasks out "
                "of validation, or raise trainer.max_prompt_length.",
                "no_tasks",
            )
    if not data.train:
        raise UserError("There are no training tasks. Make them with `skyvf prepare ENV_ID`.", "no_tasks")
    return data


def read_training(cfg: RunConfig) -> TaskDataset:
    return _read(cfg, MIX, cfg.env.mix, cfg.data.train_data)


def read_validation(cfg: RunConfig) -> TaskDataset:
    return _read(cfg, VALIDATION, cfg.env.validation, cfg.data.val_data)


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
