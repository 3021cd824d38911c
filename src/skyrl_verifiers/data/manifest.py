"""`manifest.json`: what an export was made from, and how."""

import os.path
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from skyrl_verifiers.data.request import ExportRequest
from skyrl_verifiers.data.schema import FORMAT_VERSION
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import read_record, write_record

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
