"""Build an environment's virtualenv and its lock with uv."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import PathDistribution
from pathlib import Path

from uv import find_uv_bin

from skyrl_verifiers.environments.environment import build_files_hash
from skyrl_verifiers.environments.ids import EnvSource
from skyrl_verifiers.environments.process import kill_group
from skyrl_verifiers.environments.pythons import PYTHONS, find_python, is_too_new, newer_python
from skyrl_verifiers.environments.releases import companions
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import sha256
from skyrl_verifiers.names import normal_name

LOCK_FILE = "requirements.lock"
NEEDS_NEWER_PYTHON = re.compile(r"does\s+not\s+satisfy\s+Python([<>=!~].*?)\s+and\s", re.DOTALL)


class UvError(UserError):
    """uv could not resolve, build or fetch something."""


@dataclass(frozen=True)
class Package:
    """The environment's own distribution."""

    name: str
    version: str
    revision: str
    requirement: str
    """A line of a requirements file that installs exactly this revision."""
    modules: list[str]
    """What to try importing, likeliest first."""
    requires: list[str]
    sources: list[Path]
    """Its Python files."""
    url_dependencies: list[str] = field(default_factory=list)
    """Requirements that the Hub keeps apart from a wheel's own."""
    held_back: tuple[str, ...] = ()
    """Requirements on libraries whose newest versions have failed it."""
    override: str | None = None
    """The user's choice of Verifiers, if it must take the place of what any package requires."""


def create_empty(build: Path, python: str = sys.executable) -> None:
    _uv("venv", "--quiet", "--clear", "--no-project", "--python", python, str(build / "venv"))


def _moved_to_older_python(build: Path, files: str) -> bool:
    """Empty the virtualenv and give it an older Python, if the installed package with these files asks for one."""
    for path in build.glob(f"venv/lib/*/site-packages/{files}"):
        metadata = PathDistribution(path).metadata
        needs = metadata.get("Requires-Python", "")
        if is_too_new(path.parents[1].name.removeprefix("python"), needs):
            create_empty(build, find_python(PYTHONS[0], f"{metadata['Name']} {metadata['Version']}", needs))
            return True
    return False


def create(build: Path, source: EnvSource) -> Package:
    """Make the virtualenv with the environment alone in it, which is how we learn its name and version."""
    create_empty(build)
    if source.kind == "folder":
        requirement, revision = f"-e {Path(source.id).as_uri()}", build_files_hash(Path(source.id))
    elif source.kind == "wheel":
        wheel = Path(shutil.copy(source.id, build))  # So that the lock outlives the user's file.
        requirement, revision = wheel.as_uri(), sha256(wheel)
    else:
        requirement, revision = source.id, ""
    # --refresh, since uv would otherwise reuse what it knew of a branch or of a folder's metadata.
    install = partial(_uv, "pip", "install", "--no-deps", "--refresh", "-r", "-", *_target(build), stdin=requirement)
    try:
        install()
    except UvError as error:
        if not (needs := NEEDS_NEWER_PYTHON.search(str(error))):
            raise
        create_empty(build, newer_python(source.id, "".join(needs[1].split())))
        install()
    if _moved_to_older_python(build, "*.dist-info"):
        install()
    (distribution,) = (PathDistribution(path) for path in build.glob("venv/lib/*/site-packages/*.dist-info"))
    if source.kind == "git":
        origin = json.loads(distribution.read_text("direct_url.json") or "")
        revision = origin["vcs_info"]["commit_id"]
        subdirectory = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
        requirement = f"{distribution.name} @ git+{origin['url']}@{revision}{subdirectory}"
    folder = Path(source.id) if source.kind == "folder" else None
    modules = _modules(distribution, folder)
    roots = [folder, folder / "src"] if folder else list(build.glob("venv/lib/*/site-packages"))
    sources = [
        file for root in roots for name in modules for file in (*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py"))
    ]
    name = normal_name(distribution.name)
    return Package(name, distribution.version, revision, requirement, modules, distribution.requires or [], sources)


def build_wheel(folder: Path) -> Path:
    _uv("build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", str(folder / ".wheel"), str(folder))
    return next((folder / ".wheel").glob("*.whl"))


def complete(build: Path, package: Package, verifiers: str) -> None:
    """Lock and install all that the package needs, with this requirement on Verifiers."""
    requirements = [
        package.requirement,
        *package.url_dependencies,
        *package.held_back,
        verifiers,
        *companions(verifiers),
    ]
    (build / LOCK_FILE).unlink(missing_ok=True)  # uv would prefer the versions of an earlier attempt.
    options = ["--quiet", "--no-header", "--generate-hashes", "--output-file", str(build / LOCK_FILE)]
    if package.override:
        (build / "overrides.txt").write_text(package.override)
        options += ["--overrides", (build / "overrides.txt").as_uri()]  # uv splits a path at its spaces.
    _uv("pip", "compile", "-", *options, *_target(build), stdin="\n".join(requirements))
    sync(build)
    if _moved_to_older_python(build, "verifiers-*.dist-info"):
        complete(build, package, verifiers)


def sync(build: Path) -> None:
    """A lock has a solution. An index that denies it has failed, which must not be held against a release."""
    for options in ([], ["--refresh"]):
        try:
            return _uv("pip", "sync", "--quiet", *options, str(build / LOCK_FILE), *_target(build))
        except UvError as error:
            if "there is no version of" not in " ".join((said := str(error)).split()):
                raise
    raise UserError(f"The package index no longer lists a locked version. uv says:\n{said}\nTry again later.")


def _target(build: Path) -> list[str]:
    return ["--python", str(build / "venv" / "bin" / "python")]


def _modules(distribution: PathDistribution, folder: Path | None) -> list[str]:
    """By convention the module is named after the package. Failing that, try what the package holds."""
    if folder:
        found = [file.parent.name for root in (folder, folder / "src") for file in root.glob("*/__init__.py")]
        found += [file.stem for file in folder.glob("*.py")]
    else:
        found = [file.parts[0].removesuffix(".py") for file in distribution.files or [] if file.suffix == ".py"]
    others = sorted({name for name in found if name.isidentifier()} - {"setup", "tests", "conftest"})
    return [normal_name(distribution.name).replace("-", "_"), *others]


def _uv(*arguments: str, stdin: str = "") -> None:
    # Run from the root folder: uv reads the settings of any project around it, such as a cut-off date.
    with subprocess.Popen(
        [find_uv_bin(), "--color", "never", *arguments],
        cwd="/",
        env={"GIT_TERMINAL_PROMPT": "0", **os.environ},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            _, output = process.communicate(stdin + "\n")
        finally:
            kill_group(process.pid)
    if process.returncode:
        raise UvError(_without_tracebacks(output))


def _without_tracebacks(output: str) -> str:
    """uv's report, less the stack frames of a failed build. The error that ends them is kept."""
    kept: list[str] = []
    depth = None
    for line in output.splitlines():
        indent = len(line) - len(line.lstrip())
        if "Traceback (most recent call last)" in line:
            depth = indent
        elif line.strip() and not line.startswith("Using Python") and (depth is None or indent <= depth):
            depth = None
            kept.append(line)
    return "\n".join(kept[-30:])
