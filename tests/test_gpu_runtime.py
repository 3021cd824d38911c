"""The projects in `skyrl_train/`, and the way from `skyvf` into their virtualenv."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from support.gpus import fake_nvidia_smi
from support.packages import ROOT, assert_refused, run
from uv import find_uv_bin

from skyrl_verifiers.cli import scripts
from skyrl_verifiers.gpu import runtime

pytestmark = pytest.mark.usefixtures("empty_store", "home")


def project(name):
    return tomllib.loads((ROOT / runtime.PROJECTS[name] / "pyproject.toml").read_text())


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The package as a wheel lays it out, with no checkout around it."""
    package = tmp_path / "site-packages" / "skyrl_verifiers"
    skipped = shutil.ignore_patterns("__pycache__", ".venv", "uv.lock")
    shutil.copytree(runtime.PACKAGE, package, ignore=skipped)
    shutil.copytree(ROOT / "skyrl_train", package / "skyrl_train", ignore=skipped)
    monkeypatch.setattr(runtime, "PACKAGE", package)


def locked_versions(folder):
    run(find_uv_bin(), "lock", "--python", sys.executable, cwd=folder)
    return {
        package["name"]: package["version"] for package in tomllib.loads((folder / "uv.lock").read_text())["package"]
    }


def test_the_pypi_runtime_resolves(installed):
    versions = locked_versions(runtime._project("pypi"))
    pins = {"skyrl": "0.4.0", "vllm": "0.30.0", "torch": "2.13.0", "ray": "2.57.0", "verifiers": "0.4.0"}
    assert versions == versions | pins
    assert "skyrl-verifiers" in versions
    assert "flash-attn" not in versions


def test_the_default_runtime_resolves_but_for_the_wheels_that_are_not_on_pypi(installed):
    folder = runtime._project("fsdp")
    text = (folder / "pyproject.toml").read_text().partition("[[tool.uv.index]]")[0]
    text = re.sub(r"(?m)^[\w-]+ = \{ (url|index) = .*\n", "", text)
    text = re.sub(r'(flashinfer-(cubin|jit-cache))==[^"]+', r"\1; sys_platform == 'never'", text)
    absent = "".join(f"\"{name}; sys_platform == 'never'\", " for name in ("flash-attn", "causal-conv1d"))
    (folder / "pyproject.toml").write_text(
        text.replace("override-dependencies = [", f"override-dependencies = [{absent}")
    )
    versions = locked_versions(folder)
    assert versions == versions | {"vllm": "0.30.0", "tilelang": "0.1.13", "apache-tvm-ffi": "0.1.12"}


@pytest.mark.parametrize("name", ["fsdp", "megatron"])
def test_each_wheel_source_is_used_and_fits_skyrls_pin(name):
    settings = project(name)
    direct = {Requirement(line).name for line in settings["project"]["dependencies"]}
    pins = {
        pin.name: pin.specifier
        for pin in map(Requirement, requires("skyrl"))
        if pin.marker and f'extra == "{name}"' in str(pin.marker)
    }
    uv = settings["tool"]["uv"]
    assert uv["exclude-newer"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["exclude-newer"]
    for package, source in uv["sources"].items():
        assert package in direct
        if "url" in source:
            assert source["url"].rpartition("/")[2].split("-")[1].partition("%2B")[0] in pins[package]
        if "index" in source:
            assert source["index"] in [index["name"] for index in uv["index"]]
            assert uv["exclude-newer-package"][package] is False


@pytest.fixture
def fake_uv(installed, tmp_path, monkeypatch):
    """A uv that notes how it was called, and exits with the status in UV_STATUS."""
    program = tmp_path / "uv"
    program.write_text(
        f'#!/bin/sh\necho "$PWD $UV_PROJECT_ENVIRONMENT $1" >> {tmp_path}/calls\n[ -z "$UV_STATUS" ] || exit 1\n'
        'mkdir -p "$UV_PROJECT_ENVIRONMENT/bin" && touch "$UV_PROJECT_ENVIRONMENT/bin/skyvf"\n'
    )
    program.chmod(0o755)
    monkeypatch.setattr(runtime, "find_uv_bin", lambda: str(program))
    return lambda: [line.split() for line in (tmp_path / "calls").read_text().splitlines()]


class Replaced(BaseException):
    pass


def test_on_a_gpu_the_script_sets_the_runtime_up_and_goes_on_in_it(fake_uv, empty_store, tmp_path, monkeypatch):
    def execv(*arguments):
        raise Replaced(*arguments)

    monkeypatch.setattr(os, "execv", execv)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name, value in {"PATH": fake_nvidia_smi(tmp_path / "bin", 4), "NUM_GPUS": "4", "ENV_ID": "will/wordle"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Replaced) as replaced:
        scripts.run(["trainer.run_name=two words"])
    python, argv = replaced.value.args
    ((folder, virtualenv, action),) = fake_uv()
    assert (virtualenv, action, str(python)) == (f"{folder}/.venv", "sync", f"{folder}/.venv/bin/python")
    assert folder.startswith(str(empty_store)) and folder.endswith("/skyrl_train")

    again = subprocess.run([sys.executable, *argv[1:], "--dry-run"], capture_output=True, text=True)
    assert all(line in again.stdout for line in ("backend: gpu", "run_name: two words", "num_engines: 4"))


def test_setup_names_the_way_out_and_its_choice_is_remembered(fake_uv, skyvf, monkeypatch):
    assert_refused(skyvf("gpu", "setup", "--runtime", "pipy"), "Choose from: fsdp, pypi, megatron")
    monkeypatch.setenv("UV_STATUS", "1")
    failed = skyvf("gpu", "setup")
    assert (failed.returncode, "SKYVF_RUNTIME=pypi" in failed.stderr) == (1, True)
    monkeypatch.delenv("UV_STATUS")
    assert "pypi/.venv/bin/ray" in skyvf("gpu", "setup", "--runtime", "pypi").stdout
    assert (runtime.choose(), runtime.choose("megatron")) == ("pypi", "megatron")
