"""`manifest.json`: what an export was made from, and how."""

import os.path
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from skyrl_verifiers.dataset.request import ExportRequest
from skyrl_verifiers.dataset.schema import FORMAT_VERSION
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import read_record, sha256, write_record

MANIFEST_FILE = "manifest.json"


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
    """The sha256 of each file that an argument names."""

    def changed_input(self) -> str | None:
        """One that is gone does not count, since a relative path may be read from another folder now."""
        now = input_hashes(self.request.env_args)
        return next((path for path, digest in self.inputs.items() if now.get(path, digest) != digest), None)


def input_hashes(argument: Any) -> dict[str, str]:
    if isinstance(argument, dict | list):
        items = argument.values() if isinstance(argument, dict) else argument
        return {path: digest for item in items for path, digest in input_hashes(item).items()}
    # Path would raise on a long text.
    if isinstance(argument, str) and os.path.isfile(path := os.path.expanduser(argument)):  # noqa: PTH111, PTH113
        return {argument: sha256(Path(path))}
    return {}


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
        raise UserError(f"{path} is damaged. Run `skyvf prepare` again.") from error
