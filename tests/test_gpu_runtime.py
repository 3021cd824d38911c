"""The projects in `skyrl_train/`, and the way from `skyvf` into their virtualenv."""

import os
import re
import runpy
import shutil
import sys
import sysconfig
import tomllib
from importlib.metadata import requires, version
from urllib.parse import unquote

import pytest
from packaging.requirements import Requirement
from support import runtime_locks
from support.gpus import fake_nvidia_smi
from support.packages import ROOT, assert_refused, run
from uv import find_uv_bin

from skyrl_verifiers.backends.ray import runtime
from skyrl_verifiers.cli import scripts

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


def locked(name):
    return (ROOT / runtime.PROJECTS[name] / runtime.LOCK).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", runtime_locks.LOCKED)
def test_the_lock_resolves_and_leaves_no_package_free(name):
    assert runtime_locks.resolved(name) == locked(name), runtime_locks.__doc__


@pytest.mark.parametrize("name", runtime.PROJECTS)
def test_a_runtime_pins_the_skyrl_and_torch_that_the_package_does(name):
    ours = set(re.findall(r"(?m)^(?:skyrl|torch)==\S+", (ROOT / "requirements.lock").read_text()))
    assert len(ours) == 2 and ours <= set(locked("fsdp" if name == "megatron" else name).split())
    assert {str(pin.specifier) for pin in map(Requirement, requires("skyrl")) if pin.name == "torch"} >= {
        line.removeprefix("torch") for line in ours if line.startswith("torch")
    }
    assert Requirement(project(name)["project"]["dependencies"][1]).specifier == f"=={version('skyrl')}"


@pytest.mark.parametrize("name", runtime.PROJECTS)
def test_the_cuda_compiler_is_that_of_the_cuda_runtime(name):
    versions = dict(line.split("==") for line in locked("fsdp" if name == "megatron" else name).split())
    release = versions["nvidia-cuda-runtime"].rpartition(".")[0]
    for part in ("cuda-cccl", "cuda-crt", "cuda-nvcc", "nvjitlink", "nvvm"):
        assert f"nvidia-{part}=={release}.*" in project(name)["tool"]["uv"]["constraint-dependencies"]
        assert versions[f"nvidia-{part}"].startswith(f"{release}.")


@pytest.mark.slow
def test_an_installed_copy_resolves_to_the_lock_and_then_needs_no_index(installed):
    folder = runtime._project("pypi")
    lock = [find_uv_bin(), "lock", "--python", sys.executable]
    run(*lock, "--upgrade-package=einops==0.8.1", cwd=folder)
    assert "--upgrade-package=vllm==0.33.0" in runtime.pinning(folder)
    run(*lock, *runtime.pinning(folder), cwd=folder)
    assert runtime.pinning(folder) == []
    run(*lock, "--check", "--offline", cwd=folder)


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
            assert unquote(source["url"]).rpartition("/")[2].split("-")[1] in pins[package]
        if "index" in source:
            assert source["index"] in [index["name"] for index in uv["index"]]
            assert uv["exclude-newer-package"][package] is False


@pytest.fixture
def fake_uv(installed, tmp_path, monkeypatch):
    """A uv that notes how it was called, and exits with the status in UV_STATUS."""
    program = tmp_path / "uv"
    program.write_text(
        f'#!/bin/sh\necho "$PWD $UV_PROJECT_ENVIRONMENT $*" >> {tmp_path}/calls\n[ -z "$UV_STATUS" ] || exit 1\n'
        'mkdir -p "$UV_PROJECT_ENVIRONMENT/bin" && touch "$UV_PROJECT_ENVIRONMENT/bin/skyvf"\n'
    )
    program.chmod(0o755)
    monkeypatch.setattr(runtime, "find_uv_bin", lambda: str(program))
    return lambda: [line.split() for line in (tmp_path / "calls").read_text().splitlines()]


class Replaced(BaseException):
    pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_on_a_gpu_the_script_sets_the_runtime_up_and_goes_on_in_it(fake_uv, empty_store, tmp_path, monkeypatch, capfd):
    def execv(*arguments):
        raise Replaced(*arguments)

    monkeypatch.setattr(os, "execv", execv)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name, value in {"PATH": fake_nvidia_smi(tmp_path / "bin", 4), "NUM_GPUS": "4", "ENV_ID": "wordle"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Replaced) as replaced:
        scripts.run(["trainer.run_name=two words"])
    python, argv = replaced.value.args
    ((folder, virtualenv, action, *_),) = fake_uv()
    assert (virtualenv, action, str(python)) == (f"{folder}/.venv", "sync", f"{folder}/.venv/bin/python")
    assert folder.startswith(str(empty_store)) and folder.endswith("/skyrl_train")

    assert argv[1:3] == ["-P", "-m"]
    monkeypatch.setattr(sys, "argv", [*argv[3:], "--dry-run"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(argv[3], run_name="__main__")
    printed = capfd.readouterr().out
    assert all(line in printed for line in ("backend: gpu", "run_name: two words", "num_engines: 4"))


def test_setup_names_the_way_out_and_its_choice_is_remembered(fake_uv, skyvf, monkeypatch):
    assert_refused(skyvf("gpu", "setup", "--runtime", "pipy"), "Choose from: fsdp, pypi, megatron")
    monkeypatch.setenv("UV_STATUS", "1")
    failed = skyvf("gpu", "setup")
    assert (failed.returncode, "SKYVF_RUNTIME=pypi" in failed.stderr) == (1, True)
    monkeypatch.delenv("UV_STATUS")
    assert "pypi/.venv/bin/ray" in skyvf("gpu", "setup", "--runtime", "pypi").stdout
    assert (runtime.choose(), runtime.choose("megatron")) == ("pypi", "megatron")


def test_under_another_python_the_runtime_gets_the_one_that_its_wheels_are_for(fake_uv, skyvf, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_python_version", lambda: "3.13")
    assert skyvf("gpu", "setup").returncode == 0
    (words,) = fake_uv()
    assert words[words.index("--python") + 1] == "3.12"
    assert {project(name)["project"]["requires-python"] for name in runtime.PROJECTS} == {">=3.12,<3.13"}


@pytest.fixture
def gpu_host(fake_uv, tmp_path, monkeypatch):
    """Gives the machine one GPU, and no program but `nvidia-smi` unless it is to have its tools."""

    def give(tools=True, **gpu):
        path = fake_nvidia_smi(tmp_path / "bin", 1, **gpu)
        monkeypatch.setenv("PATH", path if tools else str(tmp_path / "bin"))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("CC", raising=False)
    return give


def cuda_library(folder, version):
    """A stand-in for the driver's library, which only tells its version."""
    (folder / "cuda.c").write_text(f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}")
    run("gcc", "-shared", "-fPIC", "cuda.c", "-o", "libcuda.so.1", cwd=folder)
    return str(folder)


@pytest.mark.parametrize("command", ["gpu setup", "train reverse-words"])
@pytest.mark.parametrize(
    ("host", "compiler", "phrase"),
    [
        ({"driver": "535.104.05"}, None, "driver is 535.104.05, and CUDA 13 needs 580"),
        ({"tools": False}, None, "neither gcc nor clang is on PATH"),
        ({}, "no-such-compiler", "CC=no-such-compiler is no program"),
        ({}, "false", f"python{sysconfig.get_python_version()}-dev"),
    ],
)
def test_an_unfit_machine_is_refused_before_anything_is_installed(
    gpu_host, skyvf, tmp_path, monkeypatch, command, host, compiler, phrase
):
    monkeypatch.setenv("LD_LIBRARY_PATH", cuda_library(tmp_path, 12020), prepend=os.pathsep)
    gpu_host(**host)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    assert_refused(skyvf(*command.split()), phrase)
    assert not (tmp_path / "calls").exists()


def test_a_card_without_bfloat16_is_sent_to_the_local_backend(gpu_host, skyvf, tmp_path):
    gpu_host(capability="7.5")
    assert_refused(skyvf("train", "reverse-words"), "Use backend=local")
    assert not (tmp_path / "calls").exists()


def test_an_old_driver_will_do_with_the_forward_compatibility_library(gpu_host, skyvf, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", cuda_library(tmp_path, 13000), prepend=os.pathsep)
    gpu_host(driver="535.104.05")
    assert "is ready" in skyvf("gpu", "setup").stdout
    assert "--upgrade-package=nvidia-cuda-nvcc==13.0." in (tmp_path / "calls").read_text()
