"""A copy of the run folder beside checkpoints that are in a bucket, so that the run outlives its machine.

`files.json` lists the copy's files by size and time. It is written last, and only what differs from it is moved.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skyrl_verifiers.buckets import BucketPath
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import absolute, making_folder, parse_record, record_text, replacing
from skyrl_verifiers.runs import folder
from skyrl_verifiers.runs.checkpoints import Checkpoints, Progress
from skyrl_verifiers.runs.folder import RunFolder

FORMAT_VERSION = 1
LIST, START, SUMMARY = "files.json", "run.json", "summary.json"
# Some logs have their secrets masked only when the run ends. The adapter is there for vLLM alone.
LEFT_OUT = ("logs", "exports/sampler_adapter")


@dataclass(frozen=True)
class Mirror:
    bucket: BucketPath
    """The run's `trainer.ckpt_path`."""

    def upload(self, run: RunFolder) -> None:
        there, here = self._listed(), {str(file.relative_to(run.path)): _stamp(file) for file in _files(run.path)}
        if run.status() != "finished":  # On another machine it would not be true that the run is going.
            here.pop(SUMMARY, None)
        for name in (name for name in here if here[name] != there.get(name)):
            self._copy_of(name).upload(run.path / name)
        (self.bucket / LIST).write_text(record_text(FORMAT_VERSION, {"files": here}))
        for name in there.keys() - here.keys():
            self._copy_of(name).unlink()

    def download(self, run: RunFolder) -> None:
        """The run may have gone on elsewhere since this folder was last used."""
        checkpoints = Checkpoints(self.bucket)
        checkpoints.check_owner(run.read_start()["run_id"])
        if run.status() == "finished":
            saved, last = (
                checkpoints.latest() or Progress(),
                max((row["step"] for row in run.read_metrics()), default=0),
            )
            if last >= saved.step:
                return
            (run.path / SUMMARY).unlink()  # Or its model would pass for that of the later steps.
        for name, stamp in self._listed().items():
            file = run.path / name
            if not file.is_file() or _stamp(file) != stamp:
                self._fetch(name, file)
                os.utime(file, ns=(stamp[1], stamp[1]))

    def folder_for(self, run_dir: str | None) -> RunFolder:
        """The run's folder on this machine, with at least its `run.json`. By default it is where it was."""
        if START not in self._listed():
            raise UserError(
                f"{self.bucket} holds no run that has saved a checkpoint. Give --resume the run's trainer.ckpt_path, "
                "or its folder."
            )
        start = parse_record(self._copy_of(START).read_text(), str(self._copy_of(START)), folder.FORMAT_VERSION)
        if (used := start["settings"].get("trainer.ckpt_path", "").rstrip("/")) != self.bucket.url:
            raise UserError(f"The run keeps its checkpoints in {used}, and they cannot be moved. Resume from there.")
        run = RunFolder(absolute(run_dir or start["settings"]["run_dir"]))
        with making_folder(run.path), run.held():
            if not any(run.path.iterdir()):
                self._fetch(START, run.path / START)
            elif not (run.path / START).is_file() or run.read_start()["run_id"] != start["run_id"]:
                raise UserError(f"{run.path} holds something other than this run. Add run_dir=NEW_DIR.")
        return run

    def _fetch(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as temporary:
            self._copy_of(name).download(temporary)

    def _copy_of(self, name: str) -> BucketPath:
        return self.bucket / "run" / name

    def _listed(self) -> dict[str, list[int]]:
        place = self.bucket / LIST
        files = parse_record(place.read_text(), place.url, FORMAT_VERSION)["files"] if place.is_file() else {}
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise UserError(f"{place} names a file outside the run folder, so skyvf did not write it. Restore it.")
        return files


def _files(root: Path) -> Iterator[Path]:
    """Hidden ones are still being written."""
    for parent, folders, names in root.walk():
        folders[:] = (name for name in folders if name[0] != "." and parent / name not in map(root.joinpath, LEFT_OUT))
        yield from (parent / name for name in names if name[0] != "." and (parent / name).is_file())


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
