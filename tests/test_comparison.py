"""Which runs are one arm, which arm is named the best, and how often that is wrong."""

import json
import math
import shutil
from statistics import fmean

import numpy as np
import pytest
import yaml
from scipy import stats
from support.packages import ROOT
from support.reports import data_of, log, new_run, played, swept, warm_started

from skyrl_verifiers.estimates import student_quantile
from skyrl_verifiers.report.answer import run_answers
from skyrl_verifiers.report.ranking import rank
from skyrl_verifiers.runs.summary import summarise

TASKS = 30
# How far a seed moves a run's skill, in logits.
LUCK = {
    "none": lambda rng, arm, seeds: np.zeros(seeds),
    "large": lambda rng, arm, seeds: rng.normal(0, 1, seeds),
    "one unsteady arm": lambda rng, arm, seeds: rng.normal(0, 1.5 if arm == 0 else 0.1, seeds),
    "learns or not": lambda rng, arm, seeds: rng.choice([-3, 3], seeds),
}


def winners(seeds, luck, trials, lead=0.0, noisy=True, tasks=TASKS):
    """How often each arm is named. Tasks differ in difficulty, and each arm has tasks that suit it."""
    rng, named = np.random.default_rng(0), np.zeros(len(seeds))
    for _ in range(trials):
        difficulty, arms = rng.normal(0, 1, tasks), []
        for arm, number in enumerate(seeds):
            skill = LUCK[luck](rng, arm, number)[:, None] + lead * (arm == 0)
            logits = skill - difficulty + rng.normal(0, 0.5 if noisy else 0.01, tasks)
            arms.append((1.0 * (logits > rng.logistic(size=logits.shape)) if noisy else logits).tolist())
        ranking = rank(arms, math.comb(len(seeds), 2))
        named[ranking.first] += ranking.decided
    return named / trials


@pytest.mark.parametrize("luck", LUCK)
def test_equal_arms_have_a_winner_in_at_most_one_trial_of_twenty(luck):
    for seeds in ([3, 3], [3] * 6, [1, 1], [2, 2]):
        assert winners(seeds, luck, 300).sum() <= (0.05 if min(seeds) > 2 else 0), seeds


@pytest.mark.slow
@pytest.mark.parametrize("noisy", [True, False])
@pytest.mark.parametrize("luck", LUCK)
def test_that_holds_for_two_to_six_arms_and_any_number_of_seeds(luck, noisy):
    for seeds in (*([3] * arms for arms in range(2, 7)), [5, 5], [3, 10], [10, 3], [1] * 6):
        rate = winners(seeds, luck, 2000, noisy=noisy).sum()
        print(luck, noisy, seeds, rate)
        # Where the true rate is at its limit, the trials' own chance may add two standard errors.
        assert rate <= 0.05 + (0 if noisy else 2 * math.sqrt(0.05 * 0.95 / 2000)), seeds


def test_an_arm_that_is_well_ahead_is_named_and_no_other():
    assert winners([3, 3], "none", 100, lead=2, tasks=100).tolist() == [pytest.approx(1, abs=0.05), 0]
    ahead, *others = winners([5] * 4, "large", 100, lead=6, noisy=False)
    assert (ahead > 0.9, others) == (True, [0, 0, 0])


def test_the_margin_adds_those_of_the_tasks_and_of_the_seeds():
    ahead, behind = np.random.default_rng(0).normal([[[1]], [[0]]], 1, (2, 3, TASKS))
    by_task = stats.ttest_rel(ahead.mean(0), behind.mean(0)).confidence_interval(1 - 0.05 / 6)
    by_seed = stats.ttest_ind(ahead.mean(1), behind.mean(1), equal_var=False)
    lead = rank([behind.tolist(), ahead.tolist()], comparisons=6).leads[0]
    for_seeds = stats.t.ppf(1 - 0.05 / 12, int(by_seed.df)) * lead.mean / by_seed.statistic
    assert lead.margin == pytest.approx(math.hypot(by_task.high - lead.mean, for_seeds))
    for freedom in (1, 2, 3, 50, 2000):
        assert student_quantile(freedom, 1 - 2e-6) == pytest.approx(stats.t.isf(1e-6, freedom), rel=1e-5)


def scores(level, seed, tasks=20):
    return [level + 0.01 * seed + 0.1 * ((n * (seed + 1)) % 3) for n in range(tasks)]


def sweep(folder, levels, seeds=3):
    return [
        swept(folder / f"{algo}-{seed}", algo, seed, scores(level, seed))
        for algo, level in levels.items()
        for seed in range(seeds)
    ]


@pytest.fixture
def compared(skyvf, tmp_path):
    """The comparison of all runs in the test's `sweep` folder. What the page says, the terminal must say too."""

    def read():
        result = skyvf("report", tmp_path / "sweep")
        assert result.returncode == 0, result.stderr
        found = data_of(tmp_path / "sweep/report.html")["comparison"]
        for text in (found["headline"] or "", *found["notes"], *(one["sentence"] for one in found["results"])):
            assert text in result.stdout
        return found | {"printed": result.stdout, "names": [arm["name"] for arm in found["arms"]]}

    return read


def test_a_sweep_of_two_arms_and_three_seeds_names_the_better(compared, tmp_path):
    sweep(tmp_path / "sweep", {"ppo": 0.2, "topr": 0.7})
    (tmp_path / "sweep/data").mkdir()
    found = compared()
    assert (found["headline"], found["notes"]) == ("algo=topr is the better of 2 arms.", [])
    (result,) = found["results"]
    mean = fmean(fmean(scores(0.7, seed)) for seed in range(3))
    assert (
        f"20 held-out tasks, algo=topr has a mean reward of {mean:.2f}, which is 0.50 above algo=ppo"
        in result["sentence"]
    )
    assert "unlikely to come from the choice of seeds and tasks" in result["sentence"]
    name, behind, *spread = found["printed"].splitlines()[-2].split()
    assert (name, float(behind), spread[:2]) == ("algo=ppo", pytest.approx(mean - 0.5, abs=0.0051), ["3", "seeds:"])


def test_a_lead_over_one_arm_of_two_is_no_win(compared, tmp_path):
    sweep(tmp_path / "sweep", {"ppo": 0.7, "tis": 0.1, "topr": 0.72})
    found = compared()
    assert found["headline"] == "None of 3 arms is clearly the best."
    assert [row["standing"] for row in found["results"][0]["rows"]] == ["highest mean", "could be as good", "behind"]
    assert "all 3 pairs of arms" in found["notes"][0]


def test_one_seed_an_arm_says_what_it_cannot_show(compared, tmp_path):
    sweep(tmp_path / "sweep", {"ppo": 0.2, "topr": 0.7}, seeds=1)
    found = compared()
    assert found["headline"] == "algo=topr scored highest, but there are too few seeds to call it the best."
    (result,) = found["results"]
    assert result["winner"] is None
    assert (
        "1 seed, which cannot show whether a difference comes from the settings or from the luck" in result["sentence"]
    )


def test_runs_that_cannot_stand_for_their_arm_are_named_and_not_ranked(compared, tmp_path):
    folder = tmp_path / "sweep"
    sweep(folder, {"ppo": 0.2, "topr": 0.7})
    for seed, status in enumerate(("failed", "interrupted", "running"), 5):
        swept(folder / f"x-{status}", "ppo", seed, [9.0] * 20, status=status)
    swept(folder / "x-again", "ppo", 0, [9.0] * 20)
    swept(folder / "x-broken", "ppo", 8, [9.0] * 9 + ["broken"] * 11)
    log(swept(folder / "x-later", "tis", 0, [9.0] * 20), 3, [played("c", 1.0)])
    swept(folder / "x-lost", "ppo", 9, [9.0] * 20).config.unlink()
    (folder / "x-stillborn/logs").mkdir(parents=True)
    (folder / "x-stillborn/logs/trainer.log").touch()
    found = compared()
    assert found["headline"] == "algo=topr is the better of the 2 arms that count."
    assert found["notes"] == [
        "x-again is left out, as it repeats the settings and the seed of ppo-0.",
        "x-broken is left out, as over half of its last held-out episodes of game failed.",
        "x-failed is left out, as it failed.",
        "x-interrupted is left out, as it was stopped before its end.",
        "x-later is left out, as it has no evaluation of its last step.",
        "x-lost is left out, as its settings cannot be read.",
        "x-running is left out, as it died before its end.",
        "x-stillborn is left out, as it ended before its first step.",
        "algo=tis has no run that counts, and is not ranked.",
    ]


def test_arms_on_other_tasks_are_not_ranked_but_a_failed_episode_is_no_other_task(compared, tmp_path):
    sweep(tmp_path / "sweep", {"ppo": 0.2, "topr": 0.7})
    swept(tmp_path / "sweep/topr-3", "topr", 3, ["broken", *scores(0.7, 3)[1:]])
    (result,) = compared()["results"]
    assert "same 19 held-out tasks" in result["sentence"]
    assert "leaves out 1 task" in result["sentence"]
    swept(tmp_path / "sweep/tis", "tis", 0, scores(0.9, 0, tasks=25))
    found = compared()
    assert found["headline"] == "The arms are not ranked, as they were not scored on the same tasks."
    assert found["results"][0]["rows"] == []
    assert "They all have 20 of the 25 tasks" in found["results"][0]["sentence"]


def test_each_environment_has_its_own_ranking_and_they_share_the_allowance(compared, tmp_path):
    for algo, sign in (("ppo", 1), ("topr", -1)):
        for seed in range(3):
            run = new_run(tmp_path / f"sweep/{algo}{seed}", config={"trainer": {"seed": seed}, "algo": {"name": algo}})
            sides = (("sums", sign), ("maze", -sign))
            log(run, 1, held_out=[played(n, x, env) for env, level in sides for n, x in enumerate(scores(level, seed))])
    found = compared()
    assert found["headline"] == "Which of 2 arms is best depends on the environment or the agent."
    assert [(one["about"], found["names"][one["winner"]]) for one in found["results"]] == [
        ("maze", "algo=topr"),
        ("sums", "algo=ppo"),
    ]
    assert "all 2 pairs" in found["notes"][0]


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [
        ({"config": {"note": "x" * 600 + "a"}}, {"config": {"note": "x" * 600 + "b"}}, "note="),
        ({"start": {"data": {"training": "a"}}}, {"start": {"data": {"training": "b"}}}, "training tasks="),
        ({"start": {"functions": {"f": "a"}}}, {"start": {"functions": {"f": "b"}}}, "own code="),
        ({}, {"config": {"env": {"args": {"penalty": 1}}}}, "env.args.penalty"),
    ],
)
def test_runs_that_differ_in_more_than_the_seed_are_two_arms(compared, tmp_path, ours, theirs, name):
    for seed, options in enumerate((ours, theirs)):
        swept(tmp_path / f"sweep/{seed}", "ppo", seed, scores(0, seed), **options)
    found = compared()
    assert [one.startswith(name) for one in found["names"]] == [True, True]
    assert ("need not mean a better model" in found["printed"]) == name.startswith("env.")


def test_what_fits_a_run_to_its_machine_makes_an_arm_only_if_nothing_else_differs(compared, tmp_path):
    def run(name, algo, seed, tokens):
        start = {"written": ["algo.name"], "table_files": {"rows.csv": name, "reward.py": "same"}}
        swept(
            tmp_path / "sweep" / name,
            algo,
            seed,
            scores(0, seed),
            config={"local": {"pack_tokens": tokens}},
            start=start,
        )

    for name, algo, seed, tokens in (("a", "ppo", 0, 512), ("b", "ppo", 1, 1024), ("c", "topr", 0, 2048)):
        run(name, algo, seed, tokens)
    assert [arm["runs"] for arm in compared()["arms"]] == [[0, 1], [2]]
    run("d", "topr", 0, 512)
    assert len(compared()["arms"]) == 4


def test_a_stored_run_and_its_repeat_in_a_release_with_more_keys_are_one_arm(compared, tmp_path):
    for name in ("old", "new"):
        run = shutil.copytree(ROOT / "tests/version_1/run", tmp_path / "sweep" / name)
    config, start = yaml.safe_load((run / "config.yaml").read_text()), json.loads((run / "run.json").read_text())
    config["trainer"] |= {"seed": 7, "run_name": "new", "added_since": True}
    config["data"]["train_data"] = ["/moved/train.parquet"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "run.json").write_text(json.dumps(start | {"functions": {}, "written": ["trainer.seed"]}))
    found = compared()
    assert (found["headline"], found["arms"][0]["counted"]) == (None, [0, 1])
    assert "The runs are one arm." in found["printed"]


def test_a_warm_start_is_compared_as_it_was_asked_for(compared, tmp_path):
    folder = tmp_path / "sweep"
    short, _ = (warm_started(folder / f"a{steps}", steps, [0.5] * 8) for steps in (10, 40))
    for seed in range(2):  # A teacher's luck decides how many steps make three epochs.
        warm_started(folder / f"b{seed}", 50 + seed, [0.5] * 8, seed, source="teacher", epochs=3)
    (warm_started(folder / "c", 10, [0.5] * 8).warm_start / "warm_start.json").unlink()
    found = compared()
    assert [arm["runs"] for arm in found["arms"]] == [[0], [1], [2, 3], [4]]
    assert found["names"][:2] == ["warm_start.steps=10", "warm_start.steps=40"]
    assert "c is left out, as its settings cannot be read." in found["notes"]
    assert found["printed"].startswith("All 5 runs improved after the warm start.")
    (answer,) = run_answers(short, summarise(short, "finished"))
    assert "rose from 0.10 after the warm start to 0.50 in 2 steps" in answer["sentence"]
