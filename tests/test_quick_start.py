"""The README's first command, with the real model."""

import sys
from pathlib import Path

import pytest
from support.packages import ROOT, run
from support.runs import metrics


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["trainer.seed=1"], ["trainer.seed=2"]], ids=str)
def test_the_model_learns_to_reverse_words(home, empty_store, overrides):
    output = run(Path(sys.executable).with_name("skyvf"), "train", "reverse-words", *overrides).stdout
    (folder,) = home.glob("runs/*")
    before, *_, after = (row["eval/all/avg_score"] for row in metrics(folder) if "eval/all/avg_score" in row)
    assert before < 0.3
    assert after >= 0.85
    assert f"{before:.3f} before, {after:.3f} after" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("reply", "share"),
    [("Fish, hill, ship.", 1), ("fish hill", 2 / 3), ("ship hill fish", 0), ("so fish hill ship", 0), ("", 0)],
)
def test_the_reward_pays_up_to_the_first_mistake_and_nothing_for_a_copy(monkeypatch, reply, share):
    monkeypatch.syspath_prepend(ROOT / "envs" / "reverse_words")
    from reverse_words.taskset import right_prefix, words_in

    assert right_prefix(words_in(reply), ["fish", "hill", "ship"]) == share
