"""The folder of an export: which of its files are ours to replace, and the exports that it held before."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skyrl_verifiers.data.manifest import EARLIER, MANIFEST_FILE, STAGING, Manifest, own_manifest
from skyrl_verifiers.data.schema import TRAIN_FILE, VALIDATION_FILE
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import locked, making_folder, sha256
from skyrl_verifiers.reporter import Reporter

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


def earlier_exports(folder: Path) -> list[Path]:
    """The folders of the exports that `folder` held before, the latest first."""
    found = [path.parent for path in (folder / EARLIER).glob(f"*/{MANIFEST_FILE}")]
    return sorted(found, key=lambda kept: kept.stat().st_mtime_ns, reverse=True)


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
