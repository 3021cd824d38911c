"""What a confined worker sees of this machine, whatever enforces that."""

import hashlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from skyrl_verifiers.environments.access import (
    ALLOW_READ,
    ALLOW_WRITE,
    environment_folders,
    granted_paths,
    holds_home,
    pattern_folders,
    readable_paths,
)
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.store import default_root
from skyrl_verifiers.environments.variables import PATH_VARIABLES
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import making_folder

PACKAGE = Path(__file__).parents[2]
SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/etc/resolv.conf", "/sys", "/nix/store", "/gnu/store"),
    *("/System/Library", "/System/Volumes/Preboot", "/Library", "/private/var/db", "/opt/homebrew"),
)
QUOTED_PATH = r"(?:(?<=directory: ')|(?<=denied: '))[^'\n]+|(?<![\w/.~:])\.{0,2}/[^\s'\"`,:;()]+"
DOCKER_SOCKET = Path("/var/run/docker.sock")
HF_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


@dataclass(frozen=True)
class View:
    read: list[Path]
    write: list[Path]
    cache: Path
    """The environment's own, which lasts from one run to the next."""
    near_current_folder: bool
    """Whether the environment may open something of the user's by a relative path."""
    listed: list[Path]
    """Folders of which it may learn the names of the files."""

    def allows(self, path: Path, write: bool = False) -> bool:
        roots = self.write if write else [*self.read, *self.write]
        return any(path.resolve().is_relative_to(root.resolve()) for root in roots)

    def advice(self, text: str) -> str:
        """How to grant the first path that an error names, if the user has that path and the worker has not."""
        if "failed in a sandbox" in text:  # That has files of its own, which no grant changes.
            return ""
        for path in map(Path, re.findall(QUOTED_PATH, text)):
            if os.path.exists(path) and not holds_home(path) and not self.allows(path):  # noqa: PTH110 - long names
                return denial(path.resolve(), write=False)
        return ""


def denial(path: Path, write: bool) -> str:
    verb, setting = ("write to", ALLOW_WRITE) if write else ("read", ALLOW_READ)
    said = f"The environment is confined, and may not {verb} {path}. To allow that, add it to the variable {setting}"
    is_program = not write and os.path.isfile(path) and os.access(path, os.X_OK)  # noqa: PTH113 - long names
    return f"{said}, with every folder that this program needs." if is_program else f"{said}."


def view_of(environment: Environment, args: dict[str, Any]) -> View:
    for setting in (ALLOW_READ, ALLOW_WRITE):
        for path in granted_paths(setting):
            if not path.exists():
                raise UserError(f"{setting} names {path}, which does not exist. Separate paths with '{os.pathsep}'.")
    folders = environment_folders(environment)
    for folder in filter(holds_home, folders):
        raise UserError(f"The environment's folder {folder} holds all your files. Move it to a folder of its own.")
    cache = _made(cache_folder(environment))
    named = [Path(path) for name in PATH_VARIABLES for path in os.environ.get(name, "").split(os.pathsep) if path]
    users = readable_paths(args)
    read = [*system_paths(), *python_paths(environment), PACKAGE, *folders, *named, *users]
    write = [cache, *Path("/dev").glob("nvidia*"), *granted_paths(ALLOW_WRITE)]
    if environment.build:
        write.append(bytecode_folder(environment.build))
    if _chooses_docker(args):
        write.append(DOCKER_SOCKET)
    read, write = ([path.absolute() for path in dict.fromkeys(paths) if path.exists()] for paths in (read, write))
    return View(
        read, write, cache, bool(users or granted_paths(ALLOW_WRITE)) or Path.cwd() in folders, pattern_folders(args)
    )


def bytecode_folder(build: Path) -> Path:
    """The virtualenv itself is read-only, and without bytecode, imports take three times as long."""
    return _made(build / "bytecode")


def cache_variables(view: View, build: Path | None) -> dict[str, str]:
    """The user's Hugging Face cache holds their token and their models, so it is used only if they grant it."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
    given = {"HF_HOME": str(default)} | {name: os.environ[name] for name in HF_CACHES if name in os.environ}
    shared = {name: path for name, path in given.items() if view.allows(Path(path), write=True)}
    own = {"XDG_CACHE_HOME": view.cache, "HF_HOME": (home := view.cache / "huggingface")}
    # An older `datasets` cannot read what a newer one cached, and that would count against a release. A cache that is
    # already in the usual place stays in use, as it may be all that a machine without internet has.
    installed = next(build.glob("venv/lib/*/site-packages/datasets-*.dist-info"), None) if build else None
    if installed and "HF_HOME" not in shared and not os.path.lexists(home / "datasets"):
        own["HF_DATASETS_CACHE"] = home / installed.stem
    return {name: str(path) for name, path in own.items()} | shared


def confirmed(view: View, name: str, write: bool) -> str | None:
    """The message for a path or program that a worker missed, if it is only the confinement that keeps it away."""
    if (found := name if os.sep in name else shutil.which(name)) is None:
        return None
    path = Path(os.path.realpath(found))
    # A program on the PATH may be a link, and a grant of its target alone would leave it missing.
    if found != name and not (view.allows(path) and view.allows(Path(found).parent)):
        return denial(Path(found), write=False)
    if view.allows(path, write) or (os.path.isdir(path) and not write and any(map(path.is_relative_to, view.listed))):  # noqa: PTH112
        return None
    # Only what exists can be granted.
    return next((denial(one, write) for one in (path, path.parent)[: 1 + write] if os.path.exists(one)), None)  # noqa: PTH110


def cache_folder(environment: Environment) -> Path:
    source = environment.id.partition("@")[0] if environment.kind == "hub" else environment.id
    return default_root() / "caches" / f"{environment.name}-{hashlib.sha256(source.encode()).hexdigest()[:8]}"


def _made(folder: Path) -> Path:
    with making_folder(folder):
        return folder


def system_paths() -> list[Path]:
    """Containers keep a user's project in /usr/src."""
    return [path for path in (*Path("/usr").glob("*"), *map(Path, SYSTEM)) if path.exists() and path.name != "src"]


def python_paths(environment: Environment) -> list[Path]:
    """The virtualenv, and the interpreter behind it. Its prefix may be ~/.local, so that is not shown whole."""
    interpreter = environment.python.resolve()
    parts = [interpreter.parents[1] / name for name in ("bin", "lib", "lib64", "include", "ssl", "Python", "Resources")]
    link = environment.python
    while link.is_symlink():
        parts.append(link := Path(os.path.normpath(link.parent / link.readlink())))
    parts += [Path(uv) for uv in (find_uv_bin(), shutil.which("uv")) if uv]  # Verifiers runs scripts with it.
    if environment.build:
        return [*parts, environment.build]
    packages = [Path(path) for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return [*parts, *packages, *(Path(sys.prefix, name) for name in ("bin", "lib", "lib64", "share", "pyvenv.cfg"))]


def _chooses_docker(args: dict[str, Any]) -> bool:
    runtimes = [agent.get("runtime") for agent in args.values() if isinstance(agent, dict)]
    return any(isinstance(runtime, dict) and runtime.get("type") == "docker" for runtime in runtimes)
