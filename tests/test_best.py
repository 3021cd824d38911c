"""Which step is the best, what is said of it, and which weights are kept."""

import pytest
from support.reports import data_of, log, new_run, played

from skyrl_verifiers.errors import StorageError
from skyrl_verifiers.runs.best import best_folders
from skyrl_verifiers.runs.summary import summarise
from skyrl_verifiers.trainer.best_keeper import BestKeeper


def evaluate(run, step, **environments):
    episodes = [played(task, x, env) for env, rewards in environments.items() for task, x in enumerate(rewards)]
    log(run, step, held_out=episodes)


@pytest.mark.parametrize(
    ("evaluations", "best"),
    [
        ([[0, 0], [1, 1], [1, 0]], 1),
        ([[0, 0], [1, 0], [0, 1]], 2),
        ([[1, 1], [1, 0], [0, 0]], 0),
        # The mean of the rest is higher only because the hard task failed.
        ([[0, 0, 0], [1, 1, 0], [1, 0.9, "down"]], 1),
        ([[0, 0, 0], [1, 0.9, "down"], [1, 1, 0]], 2),
        ([[0, 0, 0], [0.5, 0, 0], [1, "down", "down"]], 1),
        ([[0, 0], [1, 0], ["down", "down"]], 1),
    ],
)
def test_the_best_is_judged_on_the_tasks_that_both_steps_scored(tmp_path, evaluations, best):
    run = new_run(tmp_path / "run")
    for step, rewards in enumerate(evaluations):
        evaluate(run, step, game=rewards)
    assert summarise(run, "finished").best.step == best


def test_a_mix_does_not_win_by_losing_its_hard_environment(tmp_path):
    run = new_run(tmp_path / "run")
    evaluate(run, 0, easy=[0] * 4, hard=[0])
    assert summarise(run, "running").best is None
    evaluate(run, 1, easy=[0.5] * 4, hard=[0.5])
    evaluate(run, 2, easy=[0.6] * 4, hard=["down"])
    assert summarise(run, "finished").best.step == 1


def test_the_report_names_the_best_and_judges_the_last(tmp_path, skyvf):
    run = new_run(tmp_path / "run")
    for step, reward in enumerate([0.5, 1.0, 0.0]):
        evaluate(run, step, game=[reward] * 8)
    printed = skyvf("report", run.path).stdout
    assert printed.startswith("The model got worse")
    assert "Step 1 is the best of 3 evaluations, with 1.000. It was picked by that score" in printed
    assert data_of(run.report)["runs"][0]["best"] in printed


def test_the_best_before_the_checkpoint_is_kept_until_no_resume_can_go_back_to_it(tmp_path):
    run, saved = new_run(tmp_path / "run"), []

    def take(keeper, step, reward, committed):
        evaluate(run, step, game=[reward])
        keeper.step_logged(step, run.read_metrics()[-1])
        keeper.keep(step, committed)
        return best_folders(run).steps()

    def save(folder):
        folder.mkdir()
        saved.append(run.read_metrics()[-1]["step"])

    keeper = BestKeeper(run, 0, save)
    assert [take(keeper, *one) for one in [(0, 1, 0), (1, 2, 0), (2, 0, 2), (3, 3, 2)]] == [[], [1], [1], [1, 3]]
    run.rewind(2)
    keeper = BestKeeper(run, 2, save)
    assert best_folders(run).steps() == [1]
    assert [take(keeper, *one) for one in [(3, 0, 2), (4, 5, 4)]] == [[1], [4]]
    assert saved == [1, 3, 4]

    def fail(folder):
        folder.mkdir()
        raise OSError("No space left on device")

    with pytest.raises(StorageError, match="No space left"):
        take(BestKeeper(run, 4, fail), 5, 6, 5)
    assert best_folders(run).steps() == [4]
    assert not run.unfinished.exists()
