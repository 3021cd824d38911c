"""Small environment packages, written into a test's own folder."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]

ECHO = """
import verifiers.v1 as vf


class Data(vf.TaskData):
    word: str


class Echo(vf.Task[Data]):
    @vf.reward
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply) / 100


class Config(vf.TasksetConfig):
    {fields}


class Echoes(vf.Taskset[Echo, Config]):
    def load(self):
        return [Echo(Data(prompt=f"Say {{word}}", word=str(word)), self.config.task) for word in {words}]


__all__ = ["Echoes"]
"""


def write_package(folder, name="echo-env", source=None, dependencies=("verifiers",), fields="pass", words="range(12)"):
    module = name.replace("-", "_")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{module}.py").write_text(source or ECHO.format(fields=fields, words=words))
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nversion = "0.3.0"\ndependencies = {list(dependencies)}\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        f'[tool.hatch.build]\ninclude = ["{module}.py"]\n'
    )
    return folder


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def copy_source(folder):
    """The files that git knows or would add."""
    names = run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def build_wheel(source):
    run(find_uv_bin(), "build", "--python", sys.executable, source, "--out-dir", source.parent / "dist")
    return next(source.parent.glob("dist/*.whl"))


def commit_all(folder):
    git = ["git", "-C", folder, "-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    run(*git, "init", "--quiet")
    run(*git, "add", "--all")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "Add the package")
    return run(*git, "rev-parse", "HEAD").stdout.strip()


def contents(folder):
    """Every path under a folder, with the bytes of those that are not in a virtualenv."""
    if not folder.exists():
        return None
    return {path: path.is_file() and "venv" not in path.parts and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(result, *phrases):
    assert result.returncode == 2, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return alive
