"""Installing from the Hub, against a local server. The real Hub is never contacted."""

import hashlib
import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.hub import KEY, archive_of, local_hub, wheel
from support.packages import ECHO, assert_refused, contents, write_package

from skyrl_verifiers.store.hub import Hub
from skyrl_verifiers.store.releases import CLASSIC, V1, candidates
from skyrl_verifiers.store.store import Store


@pytest.fixture
def hub(monkeypatch, home, empty_store):
    for name in ("PRIME_API_KEY", "PRIME_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with local_hub() as server:
        monkeypatch.setenv("PRIME_API_BASE_URL", f"{server.url}/api/v1")
        yield server


def echo(words):
    return ECHO.format(fields="pass", words=words)


def test_the_named_wheel_is_installed_with_its_url_dependencies_and_then_works_offline(hub, skyvf, home):
    hub.files["/extra/word_list-1.0-py3-none-any.whl"] = wheel("word_list", "1.0", "WORDS = 'abcde'", ())
    dependency = f"word_list @ {hub.url}/extra/word_list-1.0-py3-none-any.whl"
    path = hub.publish("will/wordle", echo("__import__('word_list').WORDS"), url_dependencies=[dependency])
    assert skyvf("install", "will/wordle@latest").returncode == 0
    (environment,) = Store().environments()
    assert (environment.id, environment.url) == ("will/wordle@0.1.0", hub.url + path)
    assert environment.revision == hashlib.sha256(hub.files[path]).hexdigest()

    hub.requests.clear()
    assert skyvf("prepare", "will/wordle").returncode == 0
    assert pq.read_metadata(home / "data/will/wordle/train.parquet").num_rows == 4
    assert not hub.requests

    # @latest asks the Hub, and builds nothing if the answer is what is installed.
    assert "Trying" not in skyvf("prepare", "will/wordle@latest").stderr
    assert hub.requests
    assert list(environment.build.parent.iterdir()) == [Store().environments()[0].build] == [environment.build]


@pytest.mark.slow
def test_installs_at_once_leave_a_whole_store(hub, skyvf, empty_store):
    hub.publish("will/wordle", echo("'abc'"))
    command = [Path(sys.executable).with_name("skyvf"), "install"]
    installs = [subprocess.Popen([*command, name]) for name in ("will/wordle", "will/wordle", "reverse-words")]
    assert [process.wait() for process in installs] == [0, 0, 0]
    (wordle,) = (environment for environment in Store().environments() if environment.kind == "hub")
    assert len(Store().environments()) == 2
    assert "3 tasks" in skyvf("prepare", "will/wordle", "--num-eval", 0).stdout
    Store().delete_unused_builds()
    assert list((empty_store / "builds").iterdir()) == [wordle.build]


@pytest.mark.slow
def test_a_v1_environment_pinned_to_an_early_release_is_refused_until_overruled(hub, skyvf, home):
    folder = write_package(home / "early", dependencies=["verifiers==0.3.1"])
    result = skyvf("install", folder)
    assert_refused(result, "v1 environment that asks for verifiers==0.3.1", "--verifiers 0.4.0")
    assert "Trying" not in result.stderr
    assert "overrules it" in skyvf("install", folder, "--verifiers", "0.4.0").stderr

    write_package(folder, dependencies=["verifiers==0.3.1", "iniconfig"])
    result = skyvf("prepare", folder)
    assert (result.returncode, "Installing it again" in result.stderr) == (0, True)


@pytest.mark.slow
def test_owners_versions_and_a_private_environment_live_side_by_side(hub, skyvf, home, monkeypatch):
    hub.publish("will/anagram", echo("'ab'"), "0.1.0")
    hub.publish("will/anagram", echo("'abc'"), "0.2.0")
    folder = write_package(home / "private", "anagram", words="'abcd'")
    hub.files["/source.tar.gz"] = archive_of({file.name: file.read_bytes() for file in folder.iterdir()})
    hub.publish_private("ann/anagram", f"{hub.url}/source.tar.gz")
    monkeypatch.setenv("PRIME_API_KEY", KEY)
    for count, env_id in enumerate(["will/anagram@0.1.0", "will/anagram@0.2.0", "ann/anagram"], 2):
        assert f"{count} tasks" in skyvf("prepare", env_id, "--num-eval", 0).stdout
    ids = [row["id"] for row in json.loads(skyvf("envs", "--json").stdout) if row["kind"] == "hub"]
    assert ids == ["will/anagram@0.1.0", "will/anagram@0.2.0", "ann/anagram@0.3.0"]
    assert_refused(skyvf("prepare", "anagram"), "Several installed environments")


def test_the_key_from_the_prime_config_goes_to_the_hubs_own_origin_only(hub, home, monkeypatch):
    monkeypatch.delenv("PRIME_API_BASE_URL")
    (home / ".prime").mkdir()
    (home / ".prime/config.json").write_text(json.dumps({"base_url": hub.url, "api_key": KEY}))
    with local_hub() as storage:
        storage.files["/file.tar.gz"] = archive_of({"pyproject.toml": b"[project]"})
        hub.files["/download"] = f"{storage.url}/file.tar.gz"
        for url in (f"{hub.url}/download", f"{storage.url}/file.tar.gz"):
            hub.publish_private("ann/secret", url)
            assert (Hub().download("ann/secret", home).path / "pyproject.toml").exists()
    assert {key for _, key in hub.requests} == {f"Bearer {KEY}"}
    assert [key for _, key in storage.requests] == [None, None]


def test_each_wrong_answer_is_explained_and_leaves_no_store(hub, skyvf, empty_store, tmp_path, monkeypatch):
    hub.files[hub.publish("will/wordle", echo("'ab'"))] += b"changed"
    hub.publish("will/clash", echo("'ab'"), requires=["verifiers", "pydantic<2"])
    hub.files["/escape.tar.gz"] = archive_of({"../../../../../escaped": b"out"})
    hub.publish_private("ann/escape", f"{hub.url}/escape.tar.gz")
    assert_refused(skyvf("install", "wil/wordle"), "has no environment wil/wordle")
    assert_refused(skyvf("install", "will/wordle"), "sha256")
    assert_refused(skyvf("install", "will/clash"), "pydantic")
    assert_refused(skyvf("install", "ann/escape"), "PRIME_API_KEY")
    monkeypatch.setenv("PRIME_API_KEY", "wrong")
    assert_refused(skyvf("install", "ann/escape"), "refused the key")
    monkeypatch.setenv("PRIME_API_KEY", KEY)
    assert_refused(skyvf("install", "ann/escape"), "damaged or unsafe")
    hub.shutdown()
    hub.server_close()
    assert_refused(skyvf("install", "will/wordle"), "Cannot reach")
    assert contents(empty_store) is None
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("requirement", "known", "preferred", "expected"),
    [
        ("verifiers", CLASSIC, None, CLASSIC),
        ("verifiers>=0.1.9,<0.1.12", CLASSIC, None, ["0.1.11", "0.1.9.post3"]),
        ("verifiers>=0.1.14", CLASSIC, "0.1.14", ["0.1.14", "0.3.1"]),
        ("verifiers>=0.1.3", V1, "0.3.1", ["0.4.0"]),
    ],
)
def test_an_environments_own_pins_bound_the_releases_that_are_tried(requirement, known, preferred, expected):
    assert candidates([requirement], known, preferred) == [f"verifiers=={version}" for version in expected]


def test_the_release_of_an_environments_own_day_comes_second():
    order = candidates(["verifiers"], CLASSIC, published=date(2025, 12, 1))
    assert order[:3] == ["verifiers==0.3.1", "verifiers==0.1.8.post2", "verifiers==0.1.14"]
    assert len(order) == len(CLASSIC)


def test_a_pin_on_a_release_that_we_do_not_list_is_left_to_choose():
    assert candidates(["verifiers==0.2.0"], CLASSIC) == ["verifiers"]
