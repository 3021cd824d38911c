"""Notice a change to any file or variable that an environment could have read as it made its tasks."""

import hashlib
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_ISREG
from typing import Any

from skyrl_verifiers.data.folder import EARLIER, MANIFEST_FILE, STAGING, Manifest, own_manifest
from skyrl_verifiers.environments.access import ALLOW_WRITE, environment_folders, granted_paths, readable_paths
from skyrl_verifiers.environments.confinement.view import HF_CACHES
from skyrl_verifiers.environments.environment import LARGEST_HASHED_FILE, Environment, source_files
from skyrl_verifiers.environments.variables import NEEDED, passed_variables
from skyrl_verifiers.files import sha256
from skyrl_verifiers.secrets import embedded_secrets, is_secret, is_secret_variable, map_texts
from skyrl_verifiers.worker.keys import key_variables, variable_of

# What tools keep for themselves, and change as the user works.
OF_TOOLS = re.compile(r"\.(git|hg|svn|idea|vscode|DS_Store|(mypy|pytest|ruff)_cache)|__pycache__|.*\.egg-info|wandb")
# A folder that holds all the files of one of these is a virtualenv, a run or an evaluation.
NOT_DATA = (("pyvenv.cfg",), ("logs/trainer.log",), ("result.json", "environment.log"))
# A folder with more entries is not watched, so tasks that may come from it are never taken for current.
MOST_ENTRIES, UNWATCHED = 100_000, "too many files"
# Past this much of one folder, files are known by their sizes and times.
MOST_HASHED_BYTES = 64 << 20
# These say how and where a worker runs, and not which tasks it makes.
OF_THE_MACHINE = (*NEEDED, "HOME", "PWD", "SHELL", "TMPDIR", "XDG_*", "SKYVF_*", "PYTHON*", "VIRTUAL_ENV")


def input_digests(environment: Environment, args: dict[str, Any], more: Iterable[Path] = ()) -> dict[str, str]:
    """A worker reads only its own folder, the paths that its arguments name and those that the user grants."""
    digests = {str(path): _digest(path, environment) for path in dict.fromkeys([*readable_paths(args), *more])}
    if environment.kind != "bundled":
        for folder in environment_folders(environment):  # The fingerprint has the source, but no hidden file.
            known = frozenset(source_files(folder) if folder == environment.folder else ())
            digests.setdefault(str(folder), _digest(folder, environment, known))
        caches = _shared_caches()
        for path in granted_paths(ALLOW_WRITE):
            if str(path) not in digests and not any(map(path.resolve().is_relative_to, caches)):
                digests[str(path)] = _digest(path, environment)
    digests |= _variable_digests(environment, args)
    return {name: digest for name, digest in digests.items() if digest}


def stale_input(manifest: Manifest, environment: Environment) -> str | None:
    """Why the export may not match what it was made from, if it may not."""
    before = {}
    for name, digest in manifest.inputs.items():
        if name.startswith(("/", "$")):
            before[name] = digest
        elif (path := Path(name).expanduser().absolute()).exists():  # An earlier release kept an argument's spelling.
            before[os.path.normpath(path)] = digest
    # A relative argument may name nothing from the current folder, and its file is watched all the same.
    recorded = {Path(name) for name in before if name.startswith("/")} - set(environment_folders(environment))
    now = input_digests(environment, manifest.request.env_args, sorted(recorded))
    for name in before | now:
        if now.get(name) == UNWATCHED:
            return f"{name} holds too many files to watch, and may have changed"
        if now.get(name) != before.get(name):
            return f"{name} has changed"
    return None


def _variable_digests(environment: Environment, args: dict[str, Any]) -> dict[str, str]:
    """Not even the hash of a secret is stored."""
    settings, keys = _argument_variables(args)
    passed = {} if environment.kind == "bundled" else passed_variables(environment, args)
    watched = {name for name in passed if not any(fnmatchcase(name, pattern) for pattern in OF_THE_MACHINE)} | settings
    return {
        f"${name}": hashlib.sha256(os.fsencode(value)).hexdigest()
        for name, value in sorted(os.environ.items())
        if name in watched and not (name in keys or is_secret_variable(name, value) or embedded_secrets(value))
    }


def _argument_variables(args: dict[str, Any]) -> tuple[set[str], set[str]]:
    """The variables that stand for ordinary arguments, and those that stand for keys."""
    settings: set[str] = set()

    def without_settings(name: str, text: str) -> str:
        variable = variable_of(name, text)
        if variable is None or is_secret(name, os.environ.get(variable, "")):
            return text
        settings.add(variable)
        return ""

    keys = set(key_variables(map_texts(args, without_settings)))
    return settings, keys


def _shared_caches() -> list[Path]:
    """The Hugging Face caches that a worker may write to. They hold downloads, and change with every model fetched."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
    caches = [Path(path).resolve() for path in (default, *map(os.environ.get, HF_CACHES)) if path]
    grants = [path.resolve() for path in granted_paths(ALLOW_WRITE)]
    return [cache for cache in caches if any(cache.is_relative_to(one) or one.is_relative_to(cache) for one in grants)]


def _digest(path: Path, environment: Environment, known: frozenset[Path] = frozenset()) -> str | None:
    """None if there is nothing to read."""
    if not os.access(path, os.R_OK):
        return None
    if not path.is_dir():
        return _file_digest(path, path.stat().st_size <= MOST_HASHED_BYTES)
    if (files := _files(path, environment)) is None:
        return UNWATCHED
    lines, room = [], MOST_HASHED_BYTES
    for file in (file for file in files if file not in known):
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


def _files(root: Path, environment: Environment) -> list[Path] | None:
    """In a fixed order, through links, and without what we write for this environment. None if there are too many."""
    files: list[Path] = []
    visited, entries, caches = set(), 0, _shared_caches()
    for parent, folders, names in root.walk(follow_symlinks=True):
        entries += len(folders) + len(names)
        if entries > MOST_ENTRIES:
            return None
        if (place := parent.resolve()) in visited or (parent != root and (place in caches or _is_output(parent))):
            folders.clear()
            continue
        visited.add(place)
        manifest = own_manifest(parent) if MANIFEST_FILE in names else None
        # Another environment's export may well be what this one reads.
        ours = {MANIFEST_FILE, *manifest.files} if manifest and manifest.environment["id"] == environment.id else ()
        folders[:] = sorted(
            name for name in folders if not (name.startswith((STAGING, EARLIER)) or OF_TOOLS.fullmatch(name))
        )
        files += [parent / name for name in sorted(names) if name not in ours and not OF_TOOLS.fullmatch(name)]
    return files


def _is_output(folder: Path) -> bool:
    return any(all(os.path.lexists(folder / name) for name in names) for names in NOT_DATA)
