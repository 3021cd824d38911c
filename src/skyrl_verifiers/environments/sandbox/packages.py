"""Python packages for sandboxes, which have no network. Each set is installed once, and mounted read-only.

None of their code runs here: only wheels are taken, and no Python starts that would read their `.pth` files.
"""

import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from uv import find_uv_bin

from skyrl_verifiers.environments.sandbox.bubblewrap import PYTHON, VERSION
from skyrl_verifiers.files import locked
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.wire import PLAIN_REQUIREMENT


def installed(root: Path, requirements: list[str], version: str | None) -> str:
    """The name of a folder in `root` that has them. It is a virtualenv, unless they are for another Python."""
    version = version or VERSION
    if not (all(map(PLAIN_REQUIREMENT.fullmatch, requirements)) and re.fullmatch(r"3\.\d+", version)):
        raise SandboxFailure(f"Only packages of an index can be installed for a sandbox, and not: {requirements}.")
    name = hashlib.sha256(repr((sorted(requirements), version, str(PYTHON))).encode()).hexdigest()[:16]
    if not (root / name).exists():
        root.mkdir(parents=True, exist_ok=True)
        with locked(root):
            if not (root / name).exists():
                _build_aside(root / name, requirements, version)
    return name


def _build_aside(folder: Path, requirements: list[str], version: str) -> None:
    """Not in a `TemporaryDirectory`. That is emptied as the process exits, while this thread may still rename it."""
    for abandoned in folder.parent.glob("tmp*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    scratch = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        _build(scratch / folder.name, requirements, version)
        (scratch / folder.name).rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _build(folder: Path, requirements: list[str], version: str) -> None:
    uv, site = [find_uv_bin(), "--quiet", "--color", "never"], folder / f"lib/python{version}/site-packages"
    _run(*uv, "venv", "--no-project", "--relocatable", "--python", str(PYTHON), str(folder))
    target = [] if version == VERSION else ["--python-version", version, "--target", str(site)]
    options = ["--python", str(folder / "bin/python"), "--only-binary", ":all:", "--link-mode", "copy", *target]
    if requirements:  # To compile, as the user's settings may ask, uv would start the virtualenv's Python.
        _run(*uv, "pip", "install", "--no-compile-bytecode", *options, "--", *requirements)
    if version == VERSION:  # A sandbox cannot write bytecode there, and would compile at every import.
        _run(str(PYTHON), "-I", "-S", "-m", "compileall", "-qq", "-j0", "-x", "/tests/", str(site), check=False)


def _run(*argv: str, check: bool = True) -> None:
    # Run from the root folder: uv reads the settings of any project around it.
    done = subprocess.run(
        argv, cwd="/", umask=0o022, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if check and done.returncode:
        raise SandboxFailure(f"uv says: {' '.join(done.stderr.split())[-400:]}")
