"""The GPU runtime: a second virtualenv, which holds this package beside SkyRL's CUDA stack."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from uv import find_uv_bin

from skyrl_verifiers.environments.store import default_root
from skyrl_verifiers.errors import RunError, UserError, require_choice
from skyrl_verifiers.files import locked, making_folder, sha256
from skyrl_verifiers.machine import has_module
from skyrl_verifiers.reporter import Reporter

PACKAGE = Path(__file__).parents[2]
PROJECTS = {"fsdp": "skyrl_train", "pypi": "skyrl_train/pypi", "megatron": "skyrl_train/megatron"}
VARIABLE = "SKYVF_RUNTIME"
LOCK = "requirements.lock"
PYTHON = "3.12"
"""SkyRL builds its CUDA wheels for no other. uv finds it, or downloads it."""


def missing_modules(strategy: str) -> list[str]:
    """What this interpreter lacks to train on GPUs. A virtualenv that the user made counts too."""
    needed = ["vllm", "flash_attn", *["megatron"] * (strategy == "megatron")]
    return [name for name in needed if not has_module(name)]


def choose(strategy: str = "fsdp", given: str | None = None) -> str:
    name = given or os.environ.get(VARIABLE)
    if name:
        require_choice("GPU runtime", name, PROJECTS)
    if strategy == "megatron":
        if name not in (None, "", "megatron"):
            raise UserError(f"trainer.strategy=megatron cannot run on the runtime '{name}'. Unset {VARIABLE}.")
        return "megatron"
    return name or next((name for name in ("fsdp", "pypi") if (_bin(name) / "skyvf").exists()), "fsdp")


def set_up(name: str, reporter: Reporter) -> Path:
    """Install the runtime, or bring it up to date, and return its Python."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError(
            "The GPU runtime is for Linux on x86-64. Use backend=local, or install skyrl[fsdp] beside this package."
        )
    project, is_new = _project(name), not (_bin(name) / "skyvf").exists()
    if is_new:
        reporter.note(f"Setting up the GPU runtime '{name}' in {project}. It takes several GB, once.")
    # The user's own UV_PROJECT_ENVIRONMENT would have uv replace the virtualenv that we are running in.
    variables = {**os.environ, "UV_PROJECT_ENVIRONMENT": str(_bin(name).parent)}
    variables.pop("VIRTUAL_ENV", None)
    python = os.path.realpath(sys.executable) if sysconfig.get_python_version() == PYTHON else PYTHON
    command = [find_uv_bin(), "sync", "--inexact", "--python", python, *pinning(project), *["--quiet"] * (not is_new)]
    if subprocess.run(command, cwd=project, env=variables, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        other = f" If it cannot reach a site other than PyPI, set {VARIABLE}=pypi." if name == "fsdp" else ""
        raise RunError(f"uv could not set up the GPU runtime '{name}', and says why above.{other}")
    return _bin(name) / "python"


def pinning(project: Path) -> list[str]:
    """Options that hold uv's own lock, which names the user's index and so is made on the spot, to our versions.

    There are none once it has them, since with any uv asks the index again, and a run may be offline.
    """
    pins = (project / LOCK).read_text().split() if (project / LOCK).exists() else []
    if (project / "uv.lock").exists():
        packages = tomllib.loads((project / "uv.lock").read_text())["package"]
        present = {f"{package['name']}=={package.get('version', '').partition('+')[0]}" for package in packages}
        if present.issuperset(pins):
            return []
    return [f"--upgrade-package={pin}" for pin in pins]


def enter(strategy: str, arguments: list[str], reporter: Reporter) -> None:
    """Unless this interpreter will do, replace this process with the runtime's `python -m *arguments`."""
    if not missing_modules(strategy):
        # vLLM runs programs of its virtualenv, such as ninja, by name.
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        return
    python = set_up(choose(strategy), reporter)
    if Path(sys.prefix).resolve() == python.parents[1].resolve():
        raise RunError(f"The GPU runtime in {python.parents[1]} is damaged. Delete that folder, and run this again.")
    sys.stdout.flush()
    os.execv(python, [str(python), "-P", "-m", *arguments])


def _bin(name: str) -> Path:
    return _root() / PROJECTS[name] / ".venv" / "bin"


def _root() -> Path:
    """The checkout, or where an installed package keeps a copy of itself in the shape of one."""
    if (PACKAGE.parents[1] / PROJECTS["fsdp"] / "pyproject.toml").is_file():
        return PACKAGE.parents[1]
    files = sorted(path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    listing = json.dumps([(str(path.relative_to(PACKAGE)), sha256(path)) for path in files])
    return default_root() / "runtimes" / hashlib.sha256(listing.encode()).hexdigest()[:12]


def _project(name: str) -> Path:
    root = _root()
    if not (root / "pyproject.toml").is_file():
        with making_folder(root), locked(root):
            _copy_package(root)
    return root / PROJECTS[name]


def _copy_package(root: Path) -> None:
    """The wheel that we came from may be gone, so the runtime installs us from what is installed."""
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, root / "src" / PACKAGE.name, ignore=skipped, dirs_exist_ok=True)
    shutil.copytree(PACKAGE / "skyrl_train", root / "skyrl_train", ignore=skipped, dirs_exist_ok=True)
    ours = distribution("skyrl-verifiers")
    scripts = ", ".join(f'{entry.name} = "{entry.value}"' for entry in ours.entry_points)
    (root / "pyproject.toml").write_text(
        f'[project]\nname = "{ours.name}"\nversion = "{ours.version}"\ndependencies = {json.dumps(ours.requires)}\n'
        f"scripts = {{ {scripts} }}\n"
        '[build-system]\nrequires = ["hatchling>=1.27"]\nbuild-backend = "hatchling.build"\n'
    )
