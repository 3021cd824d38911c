"""Notice an edit to any file that an environment could have read as it made its tasks."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from stat import S_ISREG
from typing import Any

from skyrl_verifiers.dataset.manifest import EARLIER, MANIFEST_FILE, STAGING, Manifest, own_manifest
from skyrl_verifiers.files import absolute, sha256
from skyrl_verifiers.store.access import readable_paths
from skyrl_verifiers.store.environment import LARGEST_HASHED_FILE, Environment, source_files

# What tools keep for themselves, and change as the user works.
OF_TOOLS = re.compile(r"\.(git|hg|svn|idea|vscode|DS_Store|(mypy|pytest|ruff)_cache)|__pycache__|.*\.egg-info|wandb")
# A folder that holds all the files of one of these is a virtualenv, a run or an evaluation.
NOT_DATA = (("pyvenv.cfg",), ("logs/trainer.log",), ("result.json", "environment.log"))
# A folder with more entries is not watched, so tasks that may come from it are never taken for current.
MOST_ENTRIES, UNWATCHED = 100_000, "too many files"
# Past this much of one folder, files are known by their sizes and times.
MOST_HASHED_BYTES = 64 << 20


class _TooManyFiles(Exception):
    pass


def input_digests(environment: Environment, args: dict[str, Any], more: Iterable[Path] = ()) -> dict[str, str]:
    """A worker reads only its own folder, the paths that its arguments name and those that the user grants."""
    digests = {str(path): _digest(path, environment) for path in dict.fromkeys([*readable_paths(args), *more])}
    own = environment.folder
    if own and environment.kind == "folder":  # The fingerprint has the source. This is for hidden files and the like.
        digests.setdefault(str(own), _digest(own, environment, frozenset(source_files(own))))
    return {path: digest for path, digest in digests.items() if digest}


def stale_input(manifest: Manifest, environment: Environment) -> str | None:
    """Why the export may not match the files that it was made from, if it may not."""
    # The first release recorded a file as its argument spelled it, which may mean nothing from this folder.
    before = {
        str(absolute(path)): digest
        for path, digest in manifest.inputs.items()
        if Path(path).is_absolute() or absolute(path).exists()
    }
    recorded = [Path(path) for path in manifest.inputs if Path(path).is_absolute() and Path(path) != environment.folder]
    found = input_digests(environment, manifest.request.env_args, recorded)
    now = {str(absolute(path)): digest for path, digest in found.items()}
    for path in before | now:
        if now.get(path) == UNWATCHED:
            return f"{path} holds too many files to watch, and may have changed"
        if now.get(path) != before.get(path):
            return f"{path} has changed"
    return None


def _digest(path: Path, environment: Environment, known: frozenset[Path] = frozenset()) -> str | None:
    """None if there is nothing to read."""
    if not os.access(path, os.R_OK):
        return None
    if not path.is_dir():
        return _file_digest(path, path.stat().st_size <= MOST_HASHED_BYTES)
    lines, room = [], MOST_HASHED_BYTES
    try:
        files = [file for file in _files(path, environment) if file not in known]
    except _TooManyFiles:
        return UNWATCHED
    for file in files:
        try:
            size = file.stat().st_size
            hashed = size <= min(room, LARGEST_HASHED_FILE)
            room -= size * hashed
            lines.append(f"{file.relative_to(path)} {_file_digest(file, hashed)}")
        except OSError:  # A broken link, or a file that the environment could not read either.
            continue
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest() if lines else None


def _file_digest(path: Path, hashed: bool) -> str | None:
    status = path.stat()
    if not S_ISREG(status.st_mode):  # Reading a pipe or a device may never end.
        return None
    # A copy can keep the time of modification, but not that of the change.
    return sha256(path) if hashed else f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _files(root: Path, environment: Environment) -> Iterator[Path]:
    """In a fixed order, through links, and without what we write ourselves while this environment is used."""
    visited, entries = set(), 0
    for parent, folders, names in root.walk(follow_symlinks=True):
        entries += len(folders) + len(names)
        if entries > MOST_ENTRIES:
            raise _TooManyFiles
        if (place := parent.resolve()) in visited or (parent != root and _is_output(parent)):
            folders.clear()
            continue
        visited.add(place)
        manifest = own_manifest(parent) if MANIFEST_FILE in names else None
        # Another environment's export may well be what this one reads.
        ours = {MANIFEST_FILE, *manifest.files} if manifest and manifest.environment["id"] == environment.id else ()
        folders[:] = sorted(name for name in folders if name not in (STAGING, EARLIER) and not OF_TOOLS.fullmatch(name))
        yield from (parent / name for name in sorted(names) if name not in ours and not OF_TOOLS.fullmatch(name))


def _is_output(folder: Path) -> bool:
    return any(all(os.path.lexists(folder / name) for name in names) for names in NOT_DATA)
