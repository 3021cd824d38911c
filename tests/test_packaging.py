"""The package as users install it, away from the checkout."""

import shutil
import sys
import zipfile

import pytest
from support.packages import ROOT, commit_all, run
from support.runs import metrics
from uv import find_uv_bin


@pytest.fixture
def source(tmp_path):
    """A copy of the files that git knows or would add."""
    names = run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def build_wheel(source):
    run(find_uv_bin(), "build", "--python", sys.executable, source, "--out-dir", source.parent / "dist")
    return next(source.parent.glob("dist/*.whl"))


def test_environments_and_recipes_ship_in_the_wheel(source):
    names = set(zipfile.ZipFile(build_wheel(source)).namelist())
    shipped = {f"skyrl_verifiers/bundled/{path.relative_to(source / 'envs')}" for path in source.glob("envs/**/*.*")}
    shipped |= {str(path.relative_to(source / "src")) for path in source.glob("src/**/*.yaml")}
    shipped |= {f"skyrl_verifiers/{path.relative_to(source)}" for path in source.glob("skyrl_train/**/*.*")}
    assert "skyrl_verifiers/config/conf/recipe/reverse_words.yaml" in shipped
    assert shipped <= names


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_trains(source, home, empty_store, kind):
    commit_all(source)
    requirement = build_wheel(source) if kind == "wheel" else f"git+{source.as_uri()}"
    run(find_uv_bin(), "venv", "--python", sys.executable, "venv")
    run(find_uv_bin(), "pip", "install", "--python", "venv/bin/python", requirement)
    shutil.rmtree(source)
    run(home / "venv/bin/skyvf", "train", "reverse-words", "run_dir=run", "trainer.max_training_steps=2")
    assert [row["step"] for row in metrics(home / "run")] == [0, 1, 2]
