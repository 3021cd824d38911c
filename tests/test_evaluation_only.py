"""An environment that has only evaluation tasks trains on a part of them, and says so."""

import pyarrow.parquet as pq
import pytest
from support.classic import game_for
from support.packages import write_package
from support.runs import episodes, quick

SAID = "offers only evaluation tasks"


@pytest.mark.slow
@pytest.mark.parametrize("api", ["classic", "v1"])
def test_prepare_train_and_check_split_it_and_each_says_so_once(skyvf, home, tiny_model, api):
    if api == "classic":
        env, flags = game_for("0.3.1").id, ["--env-args", '{"train": 0, "evaluation": 10}']
    else:
        env, flags = write_package(home / "exam", "exam", fields='split: str = "test"', words="range(10)"), []
    given = [*quick(tiny_model), f"env.data_dir={home}/tasks"]
    prepared = skyvf("prepare", env, "--output-dir", "tasks", *flags)
    trained = skyvf("train", env, "run_dir=run", *given)
    checked = skyvf("check", env, "--tasks", 2, *given)
    assert (prepared.returncode, trained.returncode) == (0, 0), prepared.stderr + trained.stderr
    assert "Verdict" in checked.stdout
    assert [result.stderr.count(SAID) for result in (prepared, trained, checked)] == [1, 1, 1]

    assert pq.read_metadata(home / "tasks/train.parquet").num_rows == 8
    seen, held_out = ({row["task_id"] for row in episodes(home / "run", phase)} for phase in ("train", "eval"))
    assert (len(seen), len(held_out), seen & held_out) == (8, 2, set())
