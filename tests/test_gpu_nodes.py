"""What happens on a node before training, without Ray: its copy of an environment, and the scripted rollout."""

import shutil
from dataclasses import replace

import aiohttp
import pytest
from support.packages import write_package

from skyrl_verifiers.backends.ray import preflight
from skyrl_verifiers.commands.new_run import new_run_inputs
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.environments import copies
from skyrl_verifiers.environments.install import bundled, install
from skyrl_verifiers.environments.process import inspecting
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.environments.virtualenv import build_wheel
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.gateway import Gateway
from skyrl_verifiers.rollout.pool import WorkerPlacement
from skyrl_verifiers.runs.folder import RunFolder


@pytest.mark.slow
def test_a_node_builds_an_environment_from_its_lock_with_no_shared_disk(tmp_path):
    wheel = build_wheel(write_package(tmp_path / "here" / "my env"))
    here, there = Store(tmp_path / "here" / "store"), Store(tmp_path / "there")
    environment = install(here, str(wheel), Reporter())
    parcel = copies.pack(environment)
    assert copies.find_copy(here, environment, parcel.identity) == environment
    assert copies.find_copy(there, environment, parcel.identity) is None

    shutil.rmtree(tmp_path / "here")
    with pytest.raises(UserError, match="cannot be built from its lock"):
        copies.build_copy(there, replace(parcel, files=dict.fromkeys(parcel.files, (420, b"torn"))))
    assert copies.find_copy(there, environment, parcel.identity) is None
    copy = copies.build_copy(there, parcel)
    with inspecting(copy) as worker:
        assert worker.description.verifiers == environment.verifiers
    assert copies.find_copy(there, environment, parcel.identity) == copy
    assert there.environments() == []


def test_a_folder_travels_without_its_hidden_files_and_a_bundled_environment_must_match(scenarios, tmp_path):
    folder = write_package(tmp_path / "my env")
    (folder / ".env").write_text("MY_KEY=secret")
    (tmp_path / "requirements.lock").write_text(f"-e {folder.as_uri()}\n    # via nothing\n")
    environment = replace(scenarios, id=str(folder), build=tmp_path)
    before = copies.pack(environment)
    assert sorted(before.files) == ["0/my env/echo_env.py", "0/my env/pyproject.toml"]
    (folder / "echo_env.py").write_text("edited = True")
    assert copies.identity(environment) != before.identity

    words = bundled("reverse-words")
    assert copies.find_copy(Store(), words, copies.identity(words)) == words
    assert copies.find_copy(Store(), words, "another release") is None


def test_a_copy_needs_the_python_that_its_lock_was_made_for(tmp_path):
    (tmp_path / "venv/lib/python3.40").mkdir(parents=True)
    (tmp_path / "requirements.lock").touch()
    parcel = copies.pack(replace(bundled("reverse-words"), kind="wheel", build=tmp_path))
    with pytest.raises(UserError, match=r"uv python install 3\.40"):
        copies.build_copy(Store(tmp_path / "there"), parcel)


async def test_the_gateway_listens_on_the_address_that_it_is_given_and_no_other():
    gateway = Gateway("127.0.0.2")
    async with gateway.serving(), aiohttp.ClientSession() as http:
        assert (await http.get(f"{gateway.base_url}/models")).status == 401
        with pytest.raises(aiohttp.ClientConnectionError):
            await http.get(gateway.base_url.replace("127.0.0.2", "127.0.0.1"))


@pytest.mark.slow
def test_an_environment_that_cannot_play_is_found_by_the_scripted_rollout(scenarios, tiny_model, home):
    overrides = ["backend=gpu", f"trainer.policy.model.path={tiny_model}", "env.args.fault=raise"]
    run = RunFolder(home / "run")
    with run.created(), (home / "log").open("w") as log:
        plan = new_run_inputs(compose_settings("scenarios", None, None, [], overrides), run, Reporter())
        with pytest.raises(UserError, match=r"failed on this machine.*the scorer broke\n.*gpu\.scripted_rollout=false"):
            preflight.play_scripted(plan, log, WorkerPlacement())
