"""A writable copy of an environment's own files, for one that keeps downloads or a database beside its code.

The originals must not change. A source folder is the user's, and uv links a virtualenv's files to a shared cache.

    builds/<random>/writable/<fingerprint>/  a numbered folder for each place that the environment has files in

A worker may write only inside the folder of the fingerprint, and we never write there once it has been made.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path

from skyrl_verifiers.environments.access import environment_folders
from skyrl_verifiers.environments.environment import Environment, folder_fingerprint, source_files, source_folders
from skyrl_verifiers.files import locked, making_folder

# A child process, such as `git clone`, is refused without a report. Its command or its error then has the path.
OF_A_WRITE = r"(may not write to |Read-only file system: '|Command '.*)"
# Compiled code, such as a database, does not even name the path.
OF_SOME_WRITE = r"Read-only file system(?!: )"


def was_refused_beside_code(environment: Environment, cause: str) -> bool:
    places = "|".join(re.escape(str(one)) for place in _places(environment) for one in (place, place.resolve()))
    pattern = rf"{OF_A_WRITE}({places})(?![\w-])|{OF_SOME_WRITE}"
    return bool(places and re.search(pattern, cause.rpartition(" (/")[0] or cause))


@contextmanager
def writable_copy(environment: Environment) -> Iterator[tuple[Path, dict[str, str]]]:
    """Its folder, and where in that each original place is. Copies of an earlier source go once nothing uses them."""
    assert environment.build is not None
    places, parent = _places(environment), environment.build / "writable"
    fingerprints = " ".join(map(folder_fingerprint, environment_folders(environment)))
    copy = parent / hashlib.sha256(fingerprints.encode()).hexdigest()[:16]
    with ExitStack() as stack:
        with making_folder(parent), locked(parent) as alone:
            if not copy.exists():
                _make(copy, {place: _own_files(environment, place) for place in places})
            stack.enter_context(locked(copy, shared=True))
            for earlier in set(parent.iterdir()) - {copy}:
                with suppress(OSError), locked(earlier, wait=False) as unused:
                    if alone and unused:
                        shutil.rmtree(earlier)
        yield copy, {str(place): str(copy / str(number)) for number, place in enumerate(places)}


def _places(environment: Environment) -> list[Path]:
    packages = environment.build.glob("venv/lib/*/site-packages") if environment.build else ()
    return [*packages, *environment_folders(environment)]


def _own_files(environment: Environment, place: Path) -> Iterable[Path]:
    if place in environment_folders(environment):
        # An empty folder may be the very one that it writes to.
        return [*(folder for folder, _ in source_folders(place)), *source_files(place)]
    listed = (file for one in distributions(name=environment.name, path=[str(place)]) for file in one.files or ())
    return [place / file for file in listed if not (file.is_absolute() or ".." in file.parts)]


def _make(copy: Path, files: dict[Path, Iterable[Path]]) -> None:
    unfinished = Path(tempfile.mkdtemp(dir=copy.parent))
    for number, (place, own) in enumerate(files.items()):
        for file in own:
            target = unfinished / str(number) / file.relative_to(place)
            if file.is_dir():
                target.mkdir(parents=True, exist_ok=True)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, target, follow_symlinks=False)  # A link may lead to a file that is withheld.
    try:
        unfinished.rename(copy)
    except OSError:  # Where folders cannot be locked, another command may have been quicker.
        shutil.rmtree(unfinished)
