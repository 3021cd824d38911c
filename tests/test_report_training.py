"""The page of a real run, however the run ends, and the manual's account of that run's metrics."""

import re

import pytest
from support.packages import ROOT
from support.reports import data_of
from support.runs import episodes, metrics, quick

from skyrl_verifiers.report import live
from skyrl_verifiers.trainer.trainer import VerifiersTrainer

MIX = "env.mix=[{id: scenarios, name: duel, args: {fault: partners}}, {id: scenarios, name: solo, args: {size: 30}}]"


@pytest.fixture
def train(skyvf, scenarios, home, tiny_model):
    return lambda *overrides: skyvf("train", "run_dir=run", *quick(tiny_model), *overrides)


def undocumented(keys):
    """In the manual, `<name>` stands for any name, `*` for any ending, and `{a,b}` for either."""
    patterns = []
    for key in re.findall(r"`([^`\s]+)`", (ROOT / "docs/metrics.md").read_text()):
        pattern = re.sub(r"\{(.*?)\}", lambda found: f"({found[1].replace(',', '|')})", key)
        patterns += [re.sub(r"<\w+>|\*", "[^/]+", pattern)] if re.fullmatch(r"[\w/{},<>*]+", key) else []
    names = {re.sub(r"^(eval|train)/[^/]+/", "", key) for key in keys}
    return sorted(name for name in names if not any(re.fullmatch(pattern, name) for pattern in patterns))


@pytest.mark.slow
def test_the_page_follows_a_run_through_a_crash_a_stop_and_its_end(train, skyvf, home, monkeypatch):
    page, seen, stops = home / "run/report.html", [], [KeyboardInterrupt(), ZeroDivisionError()]
    generate = VerifiersTrainer.generate

    async def watched(self, batch):
        (shown,) = data_of(page)["runs"]
        seen.append((shown["status"], shown["steps"]))
        if self.global_step == 2 and stops:
            raise stops.pop()
        return await generate(self, batch)

    monkeypatch.setattr(VerifiersTrainer, "generate", watched)
    with pytest.raises(ZeroDivisionError):
        train(MIX, "generator.step_wise_trajectories=true", "trainer.eval_interval=1", "trainer.ckpt_interval=1")
    assert data_of(page)["runs"][0]["status"] == "failed"
    assert skyvf("train", "--resume", "run").returncode == 1
    assert data_of(page)["runs"][0]["status"] == "interrupted"
    result = skyvf("train", "--resume", "run")
    assert f"Report: {page}" in result.stdout
    assert seen == [("running", 0), ("running", 1), ("running", 1), ("running", 1)]

    (shown,) = data_of(page)["runs"]
    assert (shown["status"], shown["steps"], shown["warnings"]) == ("finished", 2, [])
    assert len(shown["episodes"]) == len(episodes(home / "run")) + len(episodes(home / "run", "eval"))
    *duel, solo = shown["answers"]
    assert [(one["environment"], one["agent"]) for one in duel] == [("duel", "partner"), ("duel", "player")]
    rows = metrics(home / "run")
    gain = rows[-1]["eval/verifiers_solo/avg_score"] - rows[0]["eval/verifiers_solo/avg_score"]
    assert solo["reward"]["range"][1] == pytest.approx(gain, abs=1e-5)
    assert undocumented({key for row in rows for key in row}) == []


@pytest.mark.slow
def test_a_page_that_cannot_be_written_costs_a_run_only_a_warning(train, home, monkeypatch):
    def broken(*arguments):
        raise MemoryError

    monkeypatch.setattr(live, "write_page", broken)
    with_a_critic = ["trainer.algorithm.advantage_estimator=gae", "trainer.algorithm.use_kl_in_reward=true"]
    result = train("scenarios", "trainer.eval_interval=1", "trainer.algorithm.use_kl_loss=false", *with_a_critic)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("report.html could not be written. MemoryError") == 2  # While it trains, and at its end.
    assert (home / "run/model").is_dir()
    assert undocumented({key for row in metrics(home / "run") for key in row}) == []
