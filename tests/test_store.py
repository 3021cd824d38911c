import json
import subprocess
import sys
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from support.packages import assert_refused, commit_all, contents, run, write_package
from uv import find_uv_bin

from skyrl_verifiers.environments.command import in_use
from skyrl_verifiers.environments.install import bundled
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.names import likely_name

pytestmark = pytest.mark.usefixtures("empty_store", "home")


def first_prompt(folder):
    return pq.read_table(folder / "train.parquet")["prompt"][0].as_py()[0]["content"]


@pytest.mark.slow
def test_a_folder_is_installed_listed_and_follows_its_edits(skyvf, home, empty_store):
    folder = write_package(home / "my envs" / "echo")
    # The settings of a project around the user must not reach the environment's install.
    (home / "uv.toml").write_text('exclude-newer = "2020-01-01T00:00:00Z"\n')
    assert skyvf("install", "my envs/echo").returncode == 0
    listed = {row["name"]: row for row in json.loads(skyvf("envs", "--json").stdout)}
    assert listed["echo-env"].items() >= {"version": "0.3.0", "kind": "folder", "id": str(folder)}.items()
    assert listed["reverse-words"]["kind"] == "bundled"
    (first,) = Store().environments()
    assert "verifiers==0.4.0" in (first.build / "requirements.lock").read_text()
    assert subprocess.run([first.python, "-c", "import torch"], capture_output=True).returncode == 1

    write_package(folder, words="'abcdef'")
    assert skyvf("prepare", "echo-env", "--num-eval", 0).returncode == 0
    assert first_prompt(home / "data" / "echo-env") == "Say a"
    assert Store().environments()[0].build == first.build

    write_package(folder, dependencies=["verifiers", "iniconfig"], words="[__import__('iniconfig').__name__]")
    with in_use(first):
        assert skyvf("prepare", folder, "--num-eval", 0).returncode == 0
        assert first.python.exists()
    assert first_prompt(home / "data" / "echo-env") == "Say iniconfig"

    before = contents(empty_store)
    write_package(folder, source="import a_module_that_is_missing")
    assert_refused(skyvf("install", folder), "a_module_that_is_missing", "echo_env.py, line 1")
    assert contents(empty_store) == before

    assert skyvf("install", "reverse-words").returncode == 0
    assert not first.build.exists()


@pytest.mark.slow
def test_a_wheel_outlives_its_file(skyvf, home):
    run(find_uv_bin(), "build", "--wheel", "--python", sys.executable, write_package(home / "echo"), "-o", home)
    (wheel,) = home.glob("*.whl")
    assert skyvf("install", wheel.name).returncode == 0
    wheel.unlink()
    assert skyvf("prepare", "echo_env").returncode == 0
    assert pq.read_table(home / "data/echo-env/train.parquet")["verifiers"][0]["environment"].as_py() == str(wheel)


@pytest.mark.slow
def test_a_git_url_is_locked_to_its_commit(skyvf, home):
    write_package(home / "repo" / "environments" / "echo")
    commit = commit_all(home / "repo")
    url = f"git+{(home / 'repo').as_uri()}#subdirectory=environments/echo"
    assert skyvf("prepare", url).returncode == 0
    (environment,) = Store().environments()
    assert (environment.id, environment.revision) == (url, commit)
    assert commit in (environment.build / "requirements.lock").read_text()


@pytest.mark.parametrize(
    ("env_id", "phrase"),
    [
        ("reverse-wrods", "Did you mean 'reverse-words'"),
        ("./missing", "is not a folder"),
        ("~", "has no pyproject.toml"),
        ("missing.whl", "There is no wheel"),
        ("https://example.invalid/repo", "needs the prefix git+"),
        ("git+https://me:hunter2@example.invalid/repo", "credential helper"),
        ("git+file:///no/such/repository", "Cannot install"),
        ("", "is not an environment id"),
        ("x" * 300, "There is no environment"),
    ],
)
def test_a_wrong_id_is_refused_and_stores_nothing(skyvf, empty_store, env_id, phrase):
    result = skyvf("install", env_id)
    assert_refused(result, phrase)
    assert "hunter2" not in result.stderr
    assert contents(empty_store) is None


def test_a_package_that_cannot_be_built_or_resolved_is_refused(skyvf, home, empty_store):
    folder = write_package(home / "echo", dependencies=["verifiers", "pydantic<2"])
    assert_refused(skyvf("install", folder), "pydantic")
    (folder / "pyproject.toml").write_text(
        (folder / "pyproject.toml").read_text().replace("0.3.0", '0.3.0"\nreadme = "gone.md')
    )
    assert_refused(skyvf("install", folder), "gone.md")
    assert contents(empty_store) is None


def test_a_folder_is_not_mistaken_for_the_bundled_environment_of_its_name(skyvf, home):
    write_package(home / "reverse_words")
    assert_refused(skyvf("install", "reverse_words"), "./reverse_words")


def test_a_folders_fingerprint_follows_its_data_but_not_our_output(home):
    environment = replace(bundled("reverse-words"), kind="folder", id=str(write_package(home / "echo")))
    prints = [environment.fingerprint()]
    for name in ("runs/one/logs/trainer.log", "data/train.parquet"):
        (home / "echo" / name).parent.mkdir(parents=True)
        (home / "echo" / name).write_text("new")
        prints.append(environment.fingerprint())
    assert prints[0] == prints[1] != prints[2]


def test_a_record_from_a_later_release_is_not_misread(skyvf, empty_store):
    Store().add(bundled("reverse-words"))
    (record,) = empty_store.glob("records/*.json")
    record.write_text(json.dumps({"format_version": 99}))
    assert_refused(skyvf("envs"), "later release")


@pytest.mark.parametrize(
    "env_id",
    [
        "my_env",
        "./a/My_Env/",
        "dist/my_env-1.0-py3-none-any.whl",
        "git+https://host/o/my-env.git@v1",
        "git+ssh://git@host/o/r#subdirectory=envs/my_env",
    ],
)
def test_a_name_is_guessed_from_any_kind_of_id(env_id):
    assert likely_name(env_id) == "my-env"


def test_only_train_imports_torch(home):
    script = (
        "import sys; from skyrl_verifiers.cli.main import main\n"
        "statuses = [main(['install', 'reverse-words']), main(['envs']), main(['prepare', 'reverse-words'])]\n"
        "assert statuses == [0, 0, 0] and not {'torch', 'verifiers', 'skyrl'} & set(sys.modules)"
    )
    assert "512 tasks" in run(sys.executable, "-c", script).stdout
