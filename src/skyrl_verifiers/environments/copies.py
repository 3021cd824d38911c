"""Build an environment on another machine, from its lock and whatever local files the lock names.

    copies/<identity>/  in that machine's store: `venv`, the lock, `files/`, and `copy.json` once it is whole

A copy has no record, so it is never taken for an environment that was installed there.
"""

import hashlib
import os
import re
import secrets
import shutil
import sys
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from skyrl_verifiers.environments import virtualenv
from skyrl_verifiers.environments.environment import Environment, source_files
from skyrl_verifiers.environments.pythons import find_python
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import locked, making_folder, read_text, write_record
from skyrl_verifiers.names import bundled_folders

FORMAT_VERSION = 1
MARKER = "copy.json"
LARGEST_PACKED = 1 << 30
OUR_PYTHON = sysconfig.get_python_version()
LOCAL_REQUIREMENT = re.compile(r"(?m)^(-e |[\w.\[\],-]+ @ )(file://\S+)")


@dataclass(frozen=True)
class PackedEnvironment:
    environment: Environment
    identity: str
    lock: str
    places: dict[str, str]
    """Where under `files/` each of the lock's local URLs leads."""
    files: dict[str, tuple[int, bytes]]
    """The mode and the content of each."""
    python: str = OUR_PYTHON
    """The version that the lock was made for."""


def identity(environment: Environment) -> str:
    """Equal on two machines only if they would run the same code."""
    lock = read_text(environment.build / virtualenv.LOCK_FILE) if environment.build else environment.verifiers
    return hashlib.sha256(f"{environment.id}\0{environment.fingerprint()}\0{lock}".encode()).hexdigest()[:16]


def pack(environment: Environment) -> PackedEnvironment:
    if environment.build is None:
        raise UserError(
            f"Its bundled {environment.name} is not the trainer's. Install the same skyrl-verifiers on every node."
        )
    lock = read_text(environment.build / virtualenv.LOCK_FILE)
    places, sources = {}, {}
    for number, (_, url) in enumerate(LOCAL_REQUIREMENT.findall(lock)):
        path = Path(unquote(urlsplit(url).path))
        places[url] = f"{number}/{path.name}"
        for file in source_files(path) if path.is_dir() else [path]:
            sources[f"{number}/{file.relative_to(path.parent)}"] = file
    if sum(file.stat().st_size for file in sources.values()) > LARGEST_PACKED:
        raise UserError(
            f"{environment.id} holds over 1 GiB, too much to send to another node. Move its data out of the folder, or "
            "put the folder and SKYVF_HOME on a disk that the nodes share."
        )
    files = {name: (file.stat().st_mode & 0o777, file.read_bytes()) for name, file in sources.items()}
    pythons = (folder.name.removeprefix("python") for folder in environment.build.glob("venv/lib/python*"))
    return PackedEnvironment(environment, identity(environment), lock, places, files, next(pythons, OUR_PYTHON))


def find_copy(store: Store, environment: Environment, wanted: str) -> Environment | None:
    """The environment as this machine can run it, if it need not be built."""
    if environment.build is None:
        return environment if environment.id in bundled_folders() and identity(environment) == wanted else None
    shared = environment.build.is_relative_to(store.root) and os.access(environment.python, os.X_OK)
    if shared and identity(environment) == wanted:
        return environment
    markers = sorted((store.root / "copies").glob(f"{wanted}*/{MARKER}"))
    copies = (replace(environment, build=marker.parent) for marker in markers)
    return next((copy for copy in copies if copy.python.exists()), None)


def build_copy(store: Store, packed: PackedEnvironment) -> Environment:
    build = store.root / "copies" / packed.identity
    with making_folder(build.parent), locked(build.parent) as alone:
        if copy := find_copy(store, packed.environment, packed.identity):  # Another run has just built it.
            return copy
        if alone:
            shutil.rmtree(build, ignore_errors=True)
        else:  # Another run may be building there.
            build = build.with_name(f"{build.name}-{secrets.token_hex(4)}")
        build.mkdir()
        try:
            _build(build, packed)
        except BaseException:
            shutil.rmtree(build, ignore_errors=True)
            raise
    return replace(packed.environment, build=build)


def _build(build: Path, packed: PackedEnvironment) -> None:
    for name, (mode, content) in packed.files.items():
        file = build / "files" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        file.chmod(mode)
    lock = LOCAL_REQUIREMENT.sub(lambda at: at[1] + (build / "files" / packed.places[at[2]]).as_uri(), packed.lock)
    (build / virtualenv.LOCK_FILE).write_text(lock, encoding="utf-8")
    version = packed.python
    python = sys.executable if version == OUR_PYTHON else find_python(version, packed.environment.id, version)
    try:
        virtualenv.create_empty(build, python)
        virtualenv.sync(build)
    except virtualenv.UvError as error:
        raise UserError(
            f"{packed.environment.id} cannot be built from its lock. uv says:\n{error}\nGive that machine access to "
            "the same package index, or put SKYVF_HOME on a disk that the nodes share."
        ) from error
    write_record(build / MARKER, FORMAT_VERSION, {"id": packed.environment.id})
