"""Installing from the Hub, against a local server. The real Hub is never contacted."""

import hashlib
import json
import re
import subprocess
import sys
from dataclasses import fields
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from support.hub import KEY, archive_of, local_hub, wheel
from support.packages import ECHO, assert_refused, contents, write_package

from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.hub import Hub, is_of_hub
from skyrl_verifiers.environments.releases import CLASSIC, V1, candidates
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import RunError, UserError
from skyrl_verifiers.names import data_name


@pytest.fixture
def hub(monkeypatch, home, empty_store):
    for name in ("PRIME_API_KEY", "PRIME_BASE_URL", "PRIME_CONTEXT"):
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
def test_a_release_that_overrules_an_environments_pin_is_kept(hub, skyvf, home):
    folder = write_package(home / "early", dependencies=["verifiers==0.3.1"])
    assert "overrules it" in skyvf("install", folder, "--verifiers", "0.4.0").stderr

    write_package(folder, dependencies=["verifiers==0.3.1", "iniconfig"])
    result = skyvf("prepare", folder)
    assert (result.returncode, "Installing it again" in result.stderr) == (0, True)
    assert [environment.verifiers for environment in Store().environments()] == ["0.4.0"]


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


def test_a_prime_context_gives_the_address_and_the_key(hub, home, monkeypatch):
    monkeypatch.delenv("PRIME_API_BASE_URL")
    (home / ".prime/environments").mkdir(parents=True)
    (home / ".prime/config.json").write_text(json.dumps({"base_url": f"{hub.url}/usual", "api_key": "the usual key"}))
    (home / ".prime/environments/team.json").write_text(json.dumps({"base_url": hub.url, "api_key": KEY}))
    hub.publish("will/wordle", "")
    monkeypatch.setenv("PRIME_CONTEXT", "team")
    Hub().download("will/wordle", home)
    assert {key for _, key in hub.requests} == {f"Bearer {KEY}"}
    monkeypatch.setenv("PRIME_CONTEXT", "teem")
    with pytest.raises(UserError, match="PRIME_CONTEXT is 'teem'"):
        Hub()


def test_the_latest_is_the_highest_release_on_the_index_with_its_own_dependencies(hub, home):
    highest = hub.publish("will/word-game", "", "0.10.0", url_dependencies=["new @ https://new.invalid/new.whl"])
    for version in ("0.11.0rc1", "0.12.0", "0.9.0"):
        hub.publish("will/word-game", "", version)
    page = "/will/word-game/install/simple/word-game/"
    hub.files[page] = re.sub(rb"(>word_game-0\.12)", rb" data-yanked\1", hub.files[page])
    download = Hub().download("will/word-game", home)
    assert (download.url, download.url_dependencies) == (hub.url + highest, ["new @ https://new.invalid/new.whl"])
    assert "-0.9.0-" in Hub().download("will/word-game@0.9.0", home).url

    del hub.files["/api/v1/environmentshub/will/word-game/@0.10.0"]
    assert Hub().download("will/word-game", home).url == hub.url + highest


def test_the_tracked_url_gets_the_key_which_no_redirect_takes_along_and_the_plain_one_is_the_fallback(
    hub, home, monkeypatch
):
    monkeypatch.setenv("PRIME_API_KEY", KEY)
    with local_hub() as tracker, local_hub() as storage:
        storage.files |= {f"/{name}": archive_of({"pyproject.toml": name.encode()}) for name in ("tracked", "plain")}
        tracker.files["/count"] = f"{storage.url}/tracked"
        for path, expected in (("/count", "tracked"), ("/gone", "plain")):
            hub.publish_private("ann/secret", f"{storage.url}/plain", tracked=tracker.url + path)
            assert (Hub().download("ann/secret", home).path / "pyproject.toml").read_text() == expected
    assert [key for _, key in tracker.requests] == [f"Bearer {KEY}"] * 2
    assert [key for _, key in storage.requests] == [None, None]


@pytest.mark.parametrize(
    ("url", "api", "expected"),
    [
        ("https://hub.example.test/file", "https://api.example.test", True),
        ("https://example.test/file", "https://api.example.test", True),
        ("http://hub.example.test/file", "https://api.example.test", False),
        ("https://notexample.test/file", "https://api.example.test", False),
        ("https://api.example.test.other.test/file", "https://api.example.test", False),
        ("https://api.example.test@other.test/file", "https://api.example.test", False),
        ("https://theirs.hosting.test/file", "https://ours.hosting.test", False),
        ("https://other.test/file", "https://api.test", False),
    ],
)
def test_a_tracked_url_gets_the_key_only_on_a_host_of_the_hubs(url, api, expected):
    assert is_of_hub(url, api) == expected


def test_a_busy_or_broken_hub_is_asked_again_after_longer_and_longer_pauses(hub, home, monkeypatch):
    monkeypatch.setattr("skyrl_verifiers.environments.hub.time", SimpleNamespace(sleep=(pauses := []).append))
    path, index = hub.publish("will/wordle", ""), "/will/wordle/install/simple/wordle/"
    hub.troubles = {"/api/v1/environmentshub/will/wordle/@latest": [429, 500, 503], path: [502]}
    assert Hub().download("will/wordle", home).url == hub.url + path
    assert pauses == [1, 2, 4, 1]

    hub.troubles = {index: [503] * 10}  # Without the index, the highest version is unknown.
    with pytest.raises(UserError, match="status 503"):
        Hub().download("will/wordle", home)
    assert Hub().download("will/wordle@0.1.0", home).url == hub.url + path


async def test_a_signed_address_is_asked_for_as_it_is_and_gets_no_login_from_netrc(hub, home):
    (home / ".netrc").write_text("default login me password mine\n")
    signed = "/a%7Eb/source.tar.gz?credential=me%2Ftoday&signature=%3Dx"
    hub.publish("will/wordle", "")
    hub.files |= {signed: archive_of({"pyproject.toml": b""}), "/moved": hub.url + signed}
    for path in (signed, "/moved"):
        hub.files["/api/v1/environmentshub/will/wordle/@latest"] = json.dumps({"package_url": path}).encode()
        assert (Hub().download("will/wordle", home).path / "pyproject.toml").exists()
    assert {key for _, key in hub.requests} == {None}


def test_an_encrypted_proxy_is_never_passed_by(hub, home, monkeypatch):
    with local_hub() as proxy:  # It speaks no TLS, so the connection fails.
        for name, value in {"http_proxy": proxy.url.replace("http:", "https:"), "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises((UserError, RunError)):
            Hub().download("will/wordle", home)
    assert hub.requests == []


def test_the_users_proxy_is_used(hub, home, monkeypatch):
    with local_hub() as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UserError, match="has no environment"):
            Hub().download("will/wordle", home)
    assert (proxy.requests, hub.requests) == ([(f"{hub.url}/api/v1/environmentshub/will/wordle/@latest", None)], [])


def test_an_id_means_the_same_in_any_case(hub, home):
    path, store = hub.publish("will/wordle", ""), Store()
    assert store.resolve("Will/WORDLE@1.0RC1").id == "will/wordle@1.0RC1"
    assert data_name("Will/Wordle@0.1.0", "wordle") == "will/wordle"

    # Datasets and runs name an environment as its record does.
    blank = {field.name: None for field in fields(Environment)}
    store.add(Environment(**blank | {"id": "Will/Wordle@0.1.0", "kind": "hub", "installed_at": ""}))
    for typed in ("Will/Wordle@0.1.0", "will/wordle@0.1.0", "WILL/wordle"):
        assert store.get(store.resolve(typed)).id == "Will/Wordle@0.1.0"
    assert Hub().download(store.resolve("will/wordle").id, home).url == hub.url + path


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
        ("verifiers>=0.1.3", V1, "0.3.1", V1),
        ("verifiers>=0.2.1,<0.4", V1, "0.2.1", ["0.3.1", "0.3.0", "0.2.1"]),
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
