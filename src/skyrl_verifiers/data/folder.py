"""The folder of an export: its manifest, the files that are ours to replace, and the exports before it."""

import hashlib
import os
import os.path
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.export import ExportRequest
from skyrl_verifiers.data.schema import FORMAT_VERSION
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import locked, making_folder, read_record, sha256, write_record
from skyrl_verifiers.names import TRAIN_FILE, VALIDATION_FILE
from skyrl_verifiers.reporter import Reporter

MANIFEST_FILE = "manifest.json"
# Folders beside it: for an export that is being written, and for those that were replaced.
STAGING, EARLIER = ".skyvf-export", ".earlier"


@dataclass(frozen=True)
class Manifest:
    environment: dict[str, str]
    """Its id, name, version, API, Verifiers release and fingerprint."""
    request: ExportRequest
    splits: dict[str, Any]
    """The method (`hold_out`, `separate` or `train_only`), the splits' names, and the overlap that was removed."""
    files: dict[str, dict[str, Any]]
    """The rows and the sha256 of each file."""
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each file, folder and variable that the environment could read, beside its source."""
    single_turn: bool | None = None
    """Whether the model sees nothing but a training task's prompt. None if that was not recorded."""

    def about_splits(self) -> str | None:
        if not self.splits.get("evaluation_only"):
            return None
        part = "all of them" if self.splits["method"] == "train_only" else "a part of them, and validation the rest"
        return (
            f"{self.environment['name']} offers only evaluation tasks ('{self.splits['train']}'), so training takes "
            f"{part}. A trained model's score on the whole of that benchmark would mislead. If it has a training "
            f"split, name that with `skyvf prepare --train-split NAME`.{self.splits.get('tried', '')}"
        )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_record(folder / MANIFEST_FILE, FORMAT_VERSION, asdict(manifest))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return None
    record = read_record(path, FORMAT_VERSION)
    try:
        return Manifest(**{**record, "request": ExportRequest(**record["request"])})
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or skyvf did not write it. Restore it or move it away.") from error


def own_manifest(folder: Path) -> Manifest | None:
    """For a folder that may be the user's, where a `manifest.json` may be any program's."""
    try:
        return None if os.path.islink(folder / MANIFEST_FILE) else read_manifest(folder)  # noqa: PTH114 - never raises
    except (UserError, OSError):
        return None


DATA_FILES = (TRAIN_FILE, VALIDATION_FILE)


@contextmanager
def replacing_export(folder: Path, reporter: Reporter) -> Iterator[Path]:
    """Yield an empty folder, whose export takes the place of the one in `folder` if the block succeeds."""
    with making_folder(folder), locked(folder) as alone:
        replaceable(folder)
        # Without a lock, another export may be at work in the usual place.
        staging = folder / (STAGING if alone else f"{STAGING}-{secrets.token_hex(4)}")
        shutil.rmtree(staging, ignore_errors=True)  # Left by an export that was killed.
        staging.mkdir()
        try:
            yield staging
            old, new = replaceable(folder), own_manifest(staging)  # An export may take hours.
            if old and new and old.files != new.files:
                kept = _set_aside(folder, old)
                reporter.note(f"The earlier tasks are kept in {kept}, for the runs that began on them.")
            # In this order, no file ever stands beside a manifest that does not list it.
            for name in (MANIFEST_FILE, *DATA_FILES):
                if (staging / name).exists():
                    (staging / name).replace(folder / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def replaceable(folder: Path) -> Manifest | None:
    """The export in `folder`, if it has one. Refuses if a file that an export writes is there and is not ours."""
    manifest = own_manifest(folder)
    foreign = [name for name in DATA_FILES if os.path.lexists(folder / name) and not _is_ours(folder / name, manifest)]
    if manifest is None and os.path.lexists(folder / MANIFEST_FILE):
        foreign.append(MANIFEST_FILE)
    if foreign:
        raise UserError(
            f"{folder} holds {' and '.join(foreign)}, which skyvf did not write, or which changed since. Nothing was "
            "touched. Choose another --output-dir, or move what is there away."
        )
    return manifest


def export_of(path: Path) -> Manifest | None:
    """The manifest of a data file, if it is still as it was exported."""
    manifest = own_manifest(path.parent)
    return manifest if _is_ours(path, manifest) else None


def _is_ours(path: Path, manifest: Manifest | None) -> bool:
    entry = manifest.files.get(path.name) if manifest else None
    return entry is not None and not path.is_symlink() and path.is_file() and sha256(path) == entry["sha256"]


def _set_aside(folder: Path, manifest: Manifest) -> Path:
    """Named by its content, so that going back and forth between two requests keeps two exports."""
    digests = " ".join(f"{name} {entry['sha256']}" for name, entry in sorted(manifest.files.items()))
    kept = folder / EARLIER / hashlib.sha256(digests.encode()).hexdigest()[:12]
    with making_folder(kept):
        shutil.copyfile(folder / MANIFEST_FILE, kept / MANIFEST_FILE)
    for name in DATA_FILES:
        if (folder / name).exists():
            (folder / name).replace(kept / name)
    return kept


def with_earlier(path: Path) -> list[Path]:
    """A data file, and those that stood in its place, the latest first."""
    kept = sorted((path.parent / EARLIER).glob(f"*/{MANIFEST_FILE}"), key=lambda file: -file.parent.stat().st_mtime_ns)
    return [path, *filter(Path.is_file, (file.with_name(path.name) for file in kept))]


def files_at_start(paths: list[str], digests: list[str], fit: Callable[[list[str]], bool]) -> list[str]:
    """The files that a run began on, wherever a later export has put them.

    If the run did not record their `digests`, only the tasks in them can tell, so `fit` is asked about each choice.
    """
    files = list(map(Path, paths))
    folders = list(dict.fromkeys(file.parent for file in files))
    places = [_places(folder, [file.name for file in files if file.parent == folder], digests) for folder in folders]
    choices = [[str(choice[folders.index(file.parent)] / file.name) for file in files] for choice in product(*places)]
    for choice in choices if len(choices) > 1 else []:
        with suppress(UserError):  # Not every export of the folder would do for this run.
            if fit(choice):
                return choice
    return choices[0]


def _places(folder: Path, names: list[str], digests: list[str]) -> list[Path]:
    earlier = (file.parent for file in with_earlier(folder / names[0])[1:])
    whole = [place for place in earlier if all((place / name).is_file() for name in names)]
    if not digests:
        return [folder, *whole]
    for place in whole:
        manifest = own_manifest(place)
        if manifest and all(manifest.files.get(name, {}).get("sha256") in digests for name in names):
            return [place]
    return [folder]
