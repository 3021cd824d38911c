"""Which of SkyRL's checkpoint folders are whole.

SkyRL saves a checkpoint before it evaluates and logs the step. Ours counts only once the step is logged too, which
`progress.json` marks. So a resumed run neither repeats nor misses a line of its metrics.
"""

import shutil
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from skyrl_verifiers.buckets import BucketPath, is_url
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import making_folder, parse_record, read_record, record_text, write_record

FORMAT_VERSION = 1
MARKER = "progress.json"
OWNER = "owner.json"


@dataclass(frozen=True)
class Progress:
    """The state of a run between two steps, apart from its models."""

    step: int = 0
    batches_drawn: int = 0
    kl_coefficient: float | None = None
    curriculum: dict[str, Any] | None = None


@dataclass(frozen=True)
class Checkpoints[Place: (Path, BucketPath)]:
    path: Place

    def folder(self, step: int) -> Place:
        return self.path / f"global_step_{step}"

    def steps(self) -> list[int]:
        numbers = (folder.name.removeprefix("global_step_") for folder in self.path.glob("global_step_*"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def check_owner(self, run_id: str) -> None:
        """`trainer.ckpt_path` may lie outside the run folder, where two runs could be given the same one."""
        owner = _read(self.path / OWNER)["run_id"] if (self.path / OWNER).is_file() else None
        if owner != run_id and (owner or self.steps()):
            raise UserError(
                f"{self.path} is for another run's checkpoints. Change trainer.ckpt_path, or delete that folder."
            )

    def claim(self, run_id: str) -> None:
        with making_folder(self.path) if isinstance(self.path, Path) else nullcontext():
            self.check_owner(run_id)
            _write(self.path / OWNER, {"run_id": run_id})

    def latest(self) -> Progress | None:
        whole = self._whole_steps()
        return Progress(**_read(self.folder(whole[-1]) / MARKER)) if whole else None

    def commit(self, progress: Progress, keep: int) -> None:
        """Mark a checkpoint whole, and only then delete earlier ones."""
        _write(self.folder(progress.step) / MARKER, asdict(progress))
        self.keep_last(keep)

    def keep_last(self, keep: int) -> None:
        """A negative number keeps them all."""
        for step in self._whole_steps()[:-keep] if keep > 0 else []:
            (self.folder(step) / MARKER).unlink()
            self.delete(step)

    def delete_unfinished(self) -> None:
        for step in set(self.steps()) - set(self._whole_steps()):
            self.delete(step)

    def delete(self, step: int) -> None:
        folder = self.folder(step)
        shutil.rmtree(folder) if isinstance(folder, Path) else folder.delete_tree()

    def _whole_steps(self) -> list[int]:
        return [step for step in self.steps() if (self.folder(step) / MARKER).is_file()]


def checkpoints_at(ckpt_path: str) -> Checkpoints[Path] | Checkpoints[BucketPath]:
    return Checkpoints(BucketPath(ckpt_path)) if is_url(ckpt_path) else Checkpoints(Path(ckpt_path))


def _read(file: Path | BucketPath) -> dict[str, Any]:
    if isinstance(file, Path):
        return read_record(file, FORMAT_VERSION)
    return parse_record(file.read_text(), file.url, FORMAT_VERSION)


def _write(file: Path | BucketPath, record: dict[str, Any]) -> None:
    if isinstance(file, Path):
        write_record(file, FORMAT_VERSION, record)
    else:
        file.write_text(record_text(FORMAT_VERSION, record))
