"""`PYTHONPATH=tests uv run python -m support.runtime_locks`: bring the GPU runtimes' locks up to date.

Only PyPI is asked. The wheels that come from elsewhere are left out, and the projects pin each of those themselves.
"""

import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from uv import find_uv_bin

from skyrl_verifiers.backends.ray import runtime
from support.packages import ROOT, run

LOCKED = ("fsdp", "pypi")
KERNELS = [f"flashinfer-jit-cache-sm{card}" for card in ("80", "89", "90a", "100a", "103a", "120f")]
NOT_ON_PYPI = ("flash-attn", "causal-conv1d", "flashinfer-cubin", "flashinfer-jit-cache", *KERNELS)


def resolved(name):
    """The text of that runtime's lock, with the versions that it has now wherever it has one."""
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(ROOT / "skyrl_train", Path(root, "skyrl_train"), ignore=shutil.ignore_patterns(".*", "uv.lock"))
        for file in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / file, root)
        folder = Path(root, runtime.PROJECTS[name])
        text = (folder / "pyproject.toml").read_text()
        by_url = [key for key, source in tomllib.loads(text)["tool"]["uv"]["sources"].items() if "url" in source]
        (folder / "pyproject.toml").write_text(_from_pypi_alone(text))
        run(find_uv_bin(), "lock", "--python", sys.executable, *runtime.pinning(folder), cwd=folder)
        packages = tomllib.loads((folder / "uv.lock").read_text())["package"]
    kept = (one for one in packages if "registry" in one["source"] and one["name"] not in (*by_url, *NOT_ON_PYPI))
    return "".join(f"{one['name']}=={one['version']}\n" for one in kept)


def _from_pypi_alone(text):
    text = re.sub(r"(?m)^[\w-]+ = \{ (url|index) = .*\n", "", text.partition("[[tool.uv.index]]")[0])
    text = re.sub(rf'(?m)^(  "({"|".join(NOT_ON_PYPI)})[=;].*|[\w-]+ = false)\n', "", text)
    absent = "".join(f"\"{name}; sys_platform == 'never'\", " for name in NOT_ON_PYPI)
    return text.replace("override-dependencies = [", f"override-dependencies = [{absent}")


if __name__ == "__main__":
    for name in LOCKED:
        text = resolved(name)
        (ROOT / runtime.PROJECTS[name] / runtime.LOCK).write_text(text)
