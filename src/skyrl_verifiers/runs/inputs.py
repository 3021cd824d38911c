"""What a run starts from, and the part of it that the run folder records."""

from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.data.identity import Overlap
from skyrl_verifiers.data.table_files import table_digests
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.types import Task


@dataclass(frozen=True)
class RunData:
    train: TaskDataset
    validation: TaskDataset
    overlap: Overlap
    digests: list[str]
    """The sha256 of each file, by which a resumed run finds them after `prepare` has replaced them."""

    def one_of_each_environment(self) -> list[Task]:
        return [*self.train.one_of_each_environment(), *self.validation.one_of_each_environment()]

    def fingerprints(self) -> dict[str, str]:
        return {"training": self.train.fingerprint(), "validation": self.validation.fingerprint()}

    def record(self) -> dict[str, Any]:
        return {"data": self.fingerprints(), "data_files": self.digests, "overlap": asdict(self.overlap)}


@dataclass(frozen=True)
class RunInputs:
    """A run's resolved config, its tokenizer and its tasks."""

    run_id: str
    settings: Settings
    cfg: RunConfig
    tokenizer: PreTrainedTokenizerBase
    data: RunData
    environments: dict[str, str]
    """The fingerprint of each environment's source."""

    def record(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "settings": self.settings.values,
            "chosen": sorted(self.settings.chosen),
            "written": sorted(self.settings.written),
            **self.data.record(),
            "environments": self.environments,
            "table_files": table_digests(self.data.one_of_each_environment()),
        }
