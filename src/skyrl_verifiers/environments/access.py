"""Which of the user's paths a worker may reach: those that its arguments name, and those that the user grants."""

import glob
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.secrets import named_texts

ALLOW_READ, ALLOW_WRITE = "SKYVF_ALLOW_READ", "SKYVF_ALLOW_WRITE"
LONGEST_PATH = 1024
PATH_NAME = re.compile(r"path|dir|folder|root|file", re.IGNORECASE)

# A worker has its own of each of these.
PRIVATE = re.compile(r"/(tmp|var/tmp|run|(proc|dev|sys)(/.*)?)")


def readable_paths(args: dict[str, Any]) -> list[Path]:
    """The files and folders of the user's that a worker with these arguments may read, and may not change."""
    return list(dict.fromkeys([*named_paths(args), *granted_paths(ALLOW_READ)]))


def granted_paths(variable: str) -> list[Path]:
    return [_absolute(path) for path in os.environ.get(variable, "").split(os.pathsep) if path]


def named_paths(args: dict[str, Any]) -> list[Path]:
    """No argument opens the whole home folder: only a grant does."""
    found = (path for text in _possible_paths(args) for path in _matches(text))
    return [path for path in found if not holds_home(path) and not PRIVATE.fullmatch(str(path))]


def pattern_folders(args: dict[str, Any]) -> list[Path]:
    """Those that must be listed to expand the patterns among the arguments."""
    patterns = [_absolute(text) for text in _possible_paths(args) if _is_pattern(text) and _matches(text)]
    return [next(folder for folder in pattern.parents if folder.is_dir()) for pattern in patterns]


def _possible_paths(args: dict[str, Any]) -> list[str]:
    return [
        unquote(text.removeprefix("file://")) if text.startswith("file://") else text
        for name, text in named_texts(args)
        # A separator such as "." or "*" is no path, unless the argument's name says so.
        if 0 < len(text) <= LONGEST_PATH and text.isprintable() and (re.search(r"\w", text) or PATH_NAME.search(name))
    ]


def environment_folders(environment: Environment) -> list[Path]:
    """The source folders that it runs from. The lock names them, also for a copy on another node."""
    if environment.build is None:
        return [environment.folder] if environment.folder else []
    lock = (environment.build / "requirements.lock").read_text(encoding="utf-8")
    return [Path(unquote(path)) for path in re.findall(r"(?m)^-e file://(\S+)", lock)]


def holds_home(path: Path) -> bool:
    return Path.home().resolve().is_relative_to(path.resolve())


def _matches(text: str) -> list[Path]:
    if os.path.exists(path := _absolute(text)):  # noqa: PTH110 - Path raises on a long name
        return [path]
    return sorted(map(Path, glob.glob(str(path), recursive=True))) if _is_pattern(text) else []  # noqa: PTH207


def _is_pattern(text: str) -> bool:
    """It needs a folder or an ending, so that a regular expression matches no file."""
    return bool(re.search(r"[*?]", text) and re.search(r"\w/|\.\w+$", text))


def _absolute(path: str) -> Path:
    """Links are kept, since the environment will open the path as it is written."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
