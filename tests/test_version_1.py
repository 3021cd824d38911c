"""A store, a dataset and a run in the first stored formats still open. `make_version_1.py` says how they were made."""

import json
import shutil

import pytest
from support.reports import data_of
from support.runs import episodes, metrics
from support.version_1 import FILES, PLACEHOLDER, TOKEN, replace_path, update_hashes

from skyrl_verifiers.environments import virtualenv

SAME = ("policy/policy_loss", "policy/grad_norm", "reward/avg_raw_reward", "curriculum/score_mean")


@pytest.fixture
def old(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "old"
    shutil.copytree(FILES, folder)
    replace_path(folder, PLACEHOLDER, str(folder))
    update_hashes(folder)
    (build,) = folder.glob("store/builds/*")
    virtualenv.create_empty(build)
    virtualenv.sync(build)
    monkeypatch.setenv("SKYVF_HOME", str(folder / "store"))
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    return folder


def test_the_run_is_reported_on_and_resumes_to_the_step_that_its_own_release_takes(old, skyvf):
    run, before = old / "run", metrics(old / "run")
    assert "old-words" in [one["name"] for one in json.loads(skyvf("envs", "--json").stdout)]
    assert skyvf("report", run).returncode == 0
    (shown,) = data_of(run / "report.html")["runs"]
    assert (shown["status"], shown["steps"], shown["warnings"]) == ("finished", 2, [])
    assert shown["answers"][0]["reward"]["tasks"] == 4

    resumed = skyvf("train", "--resume", run, "trainer.max_training_steps=3")
    assert resumed.returncode == 0, resumed.stderr
    *earlier, last = metrics(run)
    expected = json.loads((FILES / "next_step.json").read_text())
    assert earlier == before
    assert {key: last[key] for key in SAME} == pytest.approx({key: expected[key] for key in SAME}, abs=1e-5)
    assert sorted({row["step"] for row in episodes(run)}) == [1, 2, 3]
    assert data_of(run / "report.html")["runs"][0]["steps"] == 3
    assert [build.name for build in old.glob("store/builds/*")] == [
        build.name for build in FILES.glob("store/builds/*")
    ]
