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
    limit = cfg.trainer.max_prompt_length

    def fits(prompt: list[Message]) -> bool:
        surely = sum(len(message["content"].encode()) + TEMPLATE_TOKENS for message in prompt) <= limit
        return surely or len(chat.render(prompt, None)) <= limit

    def fitting(tasks: TaskDataset, kind: str) -> TaskDataset:
        kept = tasks.where_prompt(fits)
        if len(kept) < len(tasks):
            cause = f"{len(tasks) - len(kept)} of {len(tasks)} {kind} prompts are over {limit} tokens"
            if not kept:
                raise UserError(f"{cause}. Raise trainer.max_prompt_length.")
            reporter.warn(f"{cause} (trainer.max_prompt_length), and are left out.")
        return kept

    train = fitting(_read(cfg, MIX, cfg.env.mix, cfg.data.train_data), "training")
    validation = fitting(_read(cfg, VALIDATION, cfg.env.validation, cfg.data.val_data), "validation")
    data = RunData(*disjoint(train, validation, bool(cfg.env.mix or cfg.env.validation), reporter))
    for share in data.train.shares:
        if not share.size:
            raise UserError(
                f"'{share.name}' of env.mix has no task left to train on. Take it out of the mix, keep its tasks out "
                "of validation, or raise trainer.max_prompt_length."
            )
    if not data.train:
        raise UserError("There are no training tasks. Make them with `skyvf prepare ENV_ID`.")
    return data


def _read(cfg: RunConfig, key: str, entries: list, paths: list[str]) -> TaskDataset:
    if not (entries and paths):
        return TaskDataset.read(paths, OriginalRows(Store(), cfg.env.id, cfg.env.args))
    return TaskDataset.mix(
        [
            (member, TaskDataset.read([path], OriginalRows(Store(), member.id, member.args)))
            for member, path in paired(key, members(key, entries), paths)
        ]
    )
