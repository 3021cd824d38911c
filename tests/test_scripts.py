"""The scripts in `integrations/verifiers`, run from outside the checkout."""

import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import yaml
from support.packages import ROOT, assert_refused, write_package
from support.runs import episodes, quick

SCRIPTS = ROOT / "integrations" / "verifiers"

pytestmark = pytest.mark.usefixtures("empty_store", "home")


def script(name, *arguments, **variables):
    # UV_NO_SYNC, so that a test never changes the virtualenv that it runs in.
    variables = {**os.environ, "UV_NO_SYNC": "1", **variables}
    return subprocess.run(["bash", SCRIPTS / name, *arguments], env=variables, capture_output=True, text=True)


def test_the_three_scripts_train_an_environment_in_a_folder(home, tiny_model):
    folder = write_package(home / "my env")
    assert script("install_environment.sh", "./my env").returncode == 0
    prepared = script("prepare_dataset.sh", "--num_train", "-1", "--num_eval", "3")
    assert "echo-env" in prepared.stderr
    assert pq.read_metadata(home / "data/echo-env/validation.parquet").num_rows == 3

    # An edit takes effect on the next run, in the tasks as well as in the reward.
    source = (folder / "echo_env.py").read_text()
    (folder / "echo_env.py").write_text(source.replace("Say ", "Shout ").replace("return len(", "return 50 + len("))
    trained = script("run_verifiers.sh", "run_dir=run", *quick(tiny_model))
    assert trained.returncode == 0, trained.stderr
    assert "Held-out reward" in trained.stdout
    assert all(row["reward"] >= 50 and "Shout" in row["messages"] for row in episodes(home / "run"))
    assert len(episodes(home / "run", "eval")) == 2 * 3


def test_arguments_and_variables_reach_the_config_unchanged(home):
    overrides = ["trainer.run_name=two  words *", "generator.sampling_params.stop=[</answer>, 'a b']", "--dry-run"]
    variables = {"ENV_ID": "reverse-words", "DATA_DIR": "my data", "NUM_GPUS": "4", "LOGGER": "tensorboard"}
    config = yaml.safe_load(script("run_verifiers.sh", *overrides, **variables).stdout)
    assert config["trainer"]["run_name"] == "two  words *"
    assert config["generator"]["sampling_params"]["stop"] == ["</answer>", "a b"]
    assert config["data"]["train_data"] == [f"{home}/my data/train.parquet"]
    assert (config["trainer"]["logger"], config["trainer"]["placement"]["policy_num_gpus_per_node"]) == (
        "tensorboard",
        4,
    )


@pytest.mark.slow
def test_the_runs_status_is_the_scripts():
    assert_refused(script("run_verifiers.sh", "trainer.epoch=1", ENV_ID="reverse-words"), "trainer.epochs")


@pytest.mark.parametrize("name", ["install_environment.sh", "prepare_dataset.sh", "run_verifiers.sh"])
def test_with_no_environment_a_script_says_so(name):
    assert_refused(script(name), "no environment is installed")


@pytest.mark.parametrize("python", [sys.executable, os.path.realpath(sys.executable)], ids=["project", "other"])
def test_verifiers_dataset_runs_directly_with_any_python(home, python):
    flags = ["--env_id", "reverse-words", "--output_dir", "out", "--num_train", "7", "--num-eval", "2"]
    subprocess.run(
        [python, SCRIPTS / "verifiers_dataset.py", *flags], env={**os.environ, "UV_NO_SYNC": "1"}, check=True
    )
    assert [pq.read_metadata(home / f"out/{name}.parquet").num_rows for name in ("train", "validation")] == [7, 2]
