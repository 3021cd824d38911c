"""A sweep is a folder of runs. `sweep.json` holds what each of them is started with."""

import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import read_record, write_record
from skyrl_verifiers.runs.folder import RunFolder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SweptRun:
    name: str
    swept: list[str]
    words: list[str]
    """The ENV_ID and the overrides."""
    tasks: dict[str, Any]
    """The config keys that pin its environments and their files."""
    digests: list[str]
    """The sha256 of each of those files."""


@dataclass(frozen=True)
class Sweep:
    path: str
    """Where the folder was made. It may have moved since."""
    cwd: str
    """What the paths in the words are relative to."""
    recipe: str | None
    has_config: bool
    runs: list[SweptRun]


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "sweep.json"
        self.config = path / "given.yaml"
        """A copy of the config file, so that an edit does not reach only the later runs."""
        self.data = path / "data"
        self.report = path / "report.html"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def write(self, sweep: Sweep) -> None:
        write_record(self.record, FORMAT_VERSION, asdict(sweep))

    def read(self) -> Sweep:
        record = read_record(self.record, FORMAT_VERSION)
        try:
            return Sweep(runs=[SweptRun(**run) for run in record.pop("runs")], **record)
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.record} is damaged. Restore it, or resume its runs one by one.") from error

    def set_aside(self, run: RunFolder) -> None:
        """A run that failed before it could be resumed starts again in an empty folder. Its logs are kept."""
        with run.held():
            (failed := self.path / "failed").mkdir(exist_ok=True)
            run.path.rename(tempfile.mkdtemp(prefix=f"{run.path.name}-", dir=failed))
