"""The package as users install it, away from the checkout."""

import os
import re
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support.packages import ROOT, assert_refused, build_wheel, commit_all, copy_source, run, write_package
from support.runs import metrics
from uv import find_uv_bin

from skyrl_verifiers.environments.pythons import PYTHONS, NoFittingPython, allows, find_python, is_too_new
from skyrl_verifiers.environments.store import Store

# Quick tests of what differs in the small install: torch, the standard library, and how processes start.
ON_THE_SMALL_INSTALL = ("test_cpu_linear.py", "test_losses.py", "test_advantages.py", "test_rows.py", "test_secrets.py")


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


def test_environments_and_recipes_ship_in_the_wheel(source):
    names = set(zipfile.ZipFile(build_wheel(source)).namelist())
    shipped = {f"skyrl_verifiers/bundled/{path.relative_to(source / 'envs')}" for path in source.glob("envs/**/*.*")}
    shipped |= {str(path.relative_to(source / "src")) for path in source.glob("src/**/*.yaml")}
    shipped |= {f"skyrl_verifiers/{path.relative_to(source)}" for path in source.glob("skyrl_train/**/*.*")}
    assert "skyrl_verifiers/config/conf/recipe/reverse_words.yaml" in shipped
    assert shipped <= names


@pytest.mark.slow
def test_a_copy_from_a_git_url_trains(source, home, empty_store, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    commit_all(source)
    run(find_uv_bin(), "venv", "--python", sys.executable, "venv")
    run(find_uv_bin(), "pip", "install", "--python", "venv/bin/python", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    run(home / "venv/bin/skyvf", "train", "reverse-words", "run_dir=run", "trainer.max_training_steps=2")
    assert [row["step"] for row in metrics(home / "run")] == [0, 1, 2]


def package_for(folder, requires_python):
    project = write_package(folder, folder.name) / "pyproject.toml"
    project.write_text(project.read_text().replace("version =", f'requires-python = "{requires_python}"\nversion ='))
    return folder


def test_workers_run_on_the_pythons_that_the_package_allows():
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert tuple(version for minor in range(8, 20) if allows(allowed, version := f"3.{minor}")) == PYTHONS


def test_an_upper_bound_moves_an_environment_only_to_a_python_that_workers_run_on():
    assert [is_too_new("3.13", bound) for bound in (">=3.11,<3.13", "==3.11.*", "<3.14", "")] == [1, 1, 0, 0]
    assert not is_too_new("3.12", "==3.11.*")


def test_a_python_that_cannot_be_had_is_named_in_one_sentence(skyvf, home, empty_store):
    refused = skyvf("install", package_for(home / "future", ">=3.40,<4"))
    assert_refused(refused, "needs Python >=3.40,<4, and environments run only on 3.12 and 3.13.")
    with pytest.raises(NoFittingPython, match=r"^old needs Python <3.41, so .* `uv python install 3.40`"):
        find_python("3.40", "old", "<3.41")


@pytest.mark.slow
def test_the_small_install_is_under_2_gb_and_works_on_python_3_13(source, request, empty_store, monkeypatch):
    monkeypatch.setenv(
        "MAMBA_ROOT_PREFIX", os.environ.get("MAMBA_ROOT_PREFIX", str(Path.home() / ".local/share/mamba"))
    )
    home = request.getfixturevalue("home")
    ours = Path(sys.executable).resolve().parent
    monkeypatch.setenv("PATH", os.pathsep.join([str(ours), str(Path(find_uv_bin()).parent), os.environ["PATH"]]))
    for name in ("PYTHONPATH", "PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"):
        monkeypatch.delenv(name, raising=False)
    page = (ROOT / "docs/install.md").read_text().partition("## Without a GPU")[2]
    install, train = re.findall(r"(?s)```bash\n(.*?)```", page)[:2]
    run("bash", "-e", "-c", install, cwd=source)
    shutil.rmtree(source / "src")
    shutil.rmtree(source / "envs")
    python, skyvf = home / "skyvf/bin/python", home / "skyvf/bin/skyvf"
    assert run(python, "--version").stdout.startswith("Python 3.13.")

    run("bash", "-c", f"{train.strip()} run_dir=run trainer.max_training_steps=2 trainer.ckpt_interval=-1")
    rows = metrics(home / "run")
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert all(row["policy/grad_norm"] > 0 and row["rollout/num_failed"] == 0 for row in rows[1:])
    assert (home / "run/report.html").exists()
    # After a run, so with the bytecode that it has written.
    size = int(run("du", "-sk", home / "skyvf").stdout.split()[0]) * 1024
    print(f"The install takes {size / 1e9:.3f} GB.")
    assert size < 2e9

    for name, allowed in (("plain", ">=3.11"), ("capped", ">=3.11,<3.13")):
        assert "did not go well" not in run(skyvf, "install", package_for(home / name, allowed)).stderr
    built = {one.name: run(one.python, "--version").stdout[:11] for one in Store().environments() if one.build}
    assert built == {"plain": "Python 3.13", "capped": "Python 3.12"}

    run(find_uv_bin(), "pip", "install", "--python", python, "pytest", "pytest-asyncio", "hypothesis")
    run(python, "-m", "pytest", "-q", *(source / "tests" / name for name in ON_THE_SMALL_INSTALL))
