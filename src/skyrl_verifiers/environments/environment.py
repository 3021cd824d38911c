"""An installed environment, and how to tell that its source has changed."""

import hashlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skyrl_verifiers.environments.ids import Kind
from skyrl_verifiers.files import sha256
from skyrl_verifiers.names import bundled_folders

BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
NOT_SOURCE = ("__pycache__", "build", "dist", "node_modules", "outputs", "wandb")
# A folder that holds all the files of one of these is a virtualenv, a run, an export or an evaluation.
OUTPUT_MARKERS = (
    ("pyvenv.cfg",),
    ("logs/trainer.log",),
    ("manifest.json", "train.parquet"),
    ("result.json", "rollouts"),
)
LARGEST_HASHED_FILE = 4 << 20


@dataclass(frozen=True)
class Environment:
    id: str
    kind: Kind
    name: str
    version: str
    module: str
    api: str
    verifiers: str
    revision: str
    """What was built: a commit, a wheel's hash, or the hash of a folder's build files."""
    build: Path | None
    """The folder with the virtualenv and its lock. A bundled environment has none."""
    installed_at: str
    url: str | None = None
    """Where the Hub's file came from. `revision` is that file's sha256."""
    user_chose_verifiers: bool = False
    """If so, that release is kept when the environment is built again."""
    writes_beside_code: bool = False
    """If so, it runs from a writable copy of its files."""

    @property
    def python(self) -> Path:
        return self.build / "venv" / "bin" / "python" if self.build else Path(sys.executable)

    @property
    def folder(self) -> Path | None:
        """The source folder, if the environment is run straight from one."""
        if self.kind == "bundled":
            return bundled_folders()[self.id]
        return Path(self.id) if self.kind == "folder" else None

    def fingerprint(self) -> str:
        """Changes whenever the environment's code or data may have."""
        return folder_fingerprint(self.folder) if self.folder else self.revision


def build_files_hash(folder: Path) -> str:
    hashes = [sha256(folder / name) for name in BUILD_FILES if (folder / name).is_file()]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def source_folders(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names of all its files."""
    for parent, folders, names in folder.walk():
        folders[:] = sorted(name for name in folders if _holds_source(parent / name))
        yield parent, names


def source_files(folder: Path) -> Iterator[Path]:
    """An environment's code and data, in a fixed order. Hidden files and outputs are left out."""
    for parent, names in source_folders(folder):
        for path in (parent / name for name in sorted(names) if not name.startswith(".")):
            if path.is_file() and os.access(path, os.R_OK):
                yield path


def folder_fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in source_files(folder):
        status = path.stat()
        small = status.st_size <= LARGEST_HASHED_FILE
        content = sha256(path) if small else f"{status.st_size} {status.st_mtime_ns}"
        digest.update(os.fsencode(f"{path.relative_to(folder)} {content}\n"))
    return digest.hexdigest()


def _holds_source(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name.endswith(".egg-info") or folder.name in NOT_SOURCE:
        return False
    return not any(all(os.path.lexists(folder / name) for name in names) for names in OUTPUT_MARKERS)
