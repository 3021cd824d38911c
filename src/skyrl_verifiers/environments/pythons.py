"""Which Python an environment's virtualenv gets: ours, unless a package's `requires-python` rules that out."""

import subprocess

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from skyrl_verifiers.errors import UserError

PYTHONS = ("3.12", "3.13")
"""Those that a worker runs on, oldest first."""


class NoFittingPython(UserError):
    """A package needs a Python that this machine lacks, or that a worker cannot run on."""


def allows(requires_python: str, version: str) -> bool:
    """Whether the latest patch of a version such as 3.12 would do."""
    return SpecifierSet(requires_python).contains(f"{version}.99")


def is_too_new(version: str, requires_python: str) -> bool:
    """uv does not look at upper bounds. One that is below all of `PYTHONS` is left to the trial, on the oldest."""
    return version != PYTHONS[0] and not allows(requires_python, version)


def find_python(version: str, name: str, requires_python: str) -> str:
    """The path of a Python that is installed already. `name` and `requires_python` say who needs it."""
    command = [find_uv_bin(), "python", "find", "--system", "--no-project", "--resolve-links", version]
    found = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if found.returncode:
        raise NoFittingPython(
            f"{name} needs Python {requires_python}, so put Python {version} on your PATH or run "
            f"`uv python install {version}`, and try again."
        )
    return found.stdout.strip()


def newer_python(name: str, requires_python: str) -> str:
    if not allows(requires_python, PYTHONS[-1]):
        raise NoFittingPython(
            f"{name} needs Python {requires_python}, and environments run only on {' and '.join(PYTHONS)}."
        )
    return find_python(PYTHONS[-1], name, requires_python)
