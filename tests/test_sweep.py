"""`skyvf train --multirun`: which runs it makes, what they share, and how it goes on."""

import json
from pathlib import Path

import pytest
import yaml
from conftest import MODEL
from support.colours import save_babbler
from support.packages import assert_refused
from support.runs import episodes, metrics, quick

from skyrl_verifiers import train
from skyrl_verifiers.commands.sweep import runs as sweep_runs
from skyrl_verifiers.config.layers import parse_overrides
from skyrl_verifiers.config.sweep import combinations
from skyrl_verifiers.errors import RunError, Stopped, UserError


def values_of(word):
    return [parse_overrides(one.overrides).values[word.partition("=")[0]] for one in combinations([word], 50)]


def test_the_last_key_changes_fastest_and_each_run_has_a_name():
    found = combinations(["algo=ppo,topr", "trainer.epochs=2", "trainer.seed=1,2"], 50)
    assert [one.name for one in found] == [
        *("0_algo-ppo_seed-1", "1_algo-ppo_seed-2", "2_algo-topr_seed-1", "3_algo-topr_seed-2")
    ]
    assert found[2].overrides == ["algo=topr", "trainer.epochs=2", "trainer.seed=1"]
    assert found[2].swept == ["algo=topr", "trainer.seed=1"]
    assert [one.name for one in combinations(["trainer.policy.model.path=../a,/b/c"], 50)] == [
        "0_path-..-a",
        "1_path-b-c",
    ]


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("trainer.seed=range(1,4)", [1, 2, 3]),
        ("trainer.seed=choice(7, 5)", [7, 5]),
        ("trainer.policy.optimizer_config.lr=1e-5,3.0e-4,0", [1e-5, 3e-4, 0]),
        ("trainer.bf16=true,false", [True, False]),
        ("trainer.max_training_steps=null,3", [None, 3]),
        ("trainer.policy.optimizer_config.adam_betas=[0.9,0.95],[0.8,0.9]", [[0.9, 0.95], [0.8, 0.9]]),
        ("trainer.policy.optimizer_config.adam_betas=[0.9,0.95]", [[0.9, 0.95]]),
        ("generator.sampling_params.stop=[</a>,</b>]", [["</a>", "</b>"]]),
        ("generator.sampling_params.stop=['</a>'],['</b>','1']", [["</a>"], ["</b>", "1"]]),
        ("trainer.run_name='Hi, you!','it is #1: \"é\"'", ["Hi, you!", 'it is #1: "é"']),
        ('trainer.run_name="a \\"b\\", c\\nd"', ['a "b", c\nd']),
        ("trainer.run_name=\"a\\nb\",'c\\nd'", ["a\nb", "c\\nd"]),
        ("trainer.run_name=1.10", ["1.10"]),
        ("trainer.run_name=what (now)!", ["what (now)!"]),
    ],
)
def test_values_are_listed_as_hydra_lists_them(word, values):
    assert values_of(word) == values


def test_a_glob_takes_the_options_of_a_group():
    assert [one.swept for one in combinations(["filter=glob(std*)"], 50)] == [
        ["filter=std"],
        ["filter=std_half"],
        ["filter=std_rev"],
    ]


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("trainer.seed=1,2,", "cannot be listed"),
        ("trainer.seed=range(1", "cannot be listed"),
        ("trainer.seed=range(1,5,0)", "cannot be listed"),
        ("trainer.seed=interval(0,1)", "cannot be listed"),
        ("trainer.run_name=Hi, you!", "put text in quotes"),
        ("generator.sampling_params.stop=[</a>],[</b>]", "put text in quotes"),
        ("trainer.seed=range(3,3)", "gives no value"),
        ("trainer.seed=glob(*)", "only for a group"),
        ("trainer.seed=range(1000000000000)", "at most 50 runs"),
    ],
)
def test_what_cannot_be_listed_is_refused(word, phrase):
    with pytest.raises(UserError, match=phrase):
        combinations([word], 50)


def test_a_dry_run_prints_each_config_with_folders_of_its_own(skyvf, home):
    words = ["algo=ppo,topr", "run_dir=sweep", "trainer.ckpt_path=big/"]
    result = skyvf("train", "reverse-words", "-m", "--dry-run", *words)
    assert result.returncode == 0, result.stderr
    configs, names = list(yaml.safe_load_all(result.stdout)), ["0_algo-ppo", "1_algo-topr"]
    assert [config["algo"]["name"] for config in configs] == ["ppo", "topr"]
    assert [config["run_dir"] for config in configs] == [str(home / "sweep" / name) for name in names]
    assert [config["trainer"]["ckpt_path"] for config in configs] == [str(home / "big" / name) for name in names]
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (["algo=ppo,topx"], ["With algo=topx", "Did you mean 'topr'"]),
        (["generator.n_samples_per_prompt=2,1"], ["With generator.n_samples_per_prompt=1", "nothing to compare"]),
        (["trainer.seed=1,1"], ["same run"]),
        (["trainer.seed=1,2", "trainer.seed=3"], ["same run"]),
        (["run_dir=a,b"], ["whole sweep"]),
        (["env.id=sokoban,./missing"], ["With env.id=./missing"]),
        (["env.id=sokoban", "trainer.policy.model.path=scratch,./missing"], ["With trainer.policy.model.path=./miss"]),
        (["sokoban", "backend=gpu", "gpu.memory_gib=80,0.01", f"trainer.policy.model.path={MODEL}"], ["cannot fit"]),
        (["--resume", "."], ["not a sweep's folder"]),
    ],
)
def test_a_wrong_combination_is_refused_before_the_first_run(skyvf, home, words, phrases):
    assert_refused(skyvf("train", "-m", *words), *phrases)
    assert list(home.iterdir()) == []


@pytest.mark.slow
def test_later_runs_get_the_first_runs_tasks_and_settings_whatever_changes(skyvf, home, tiny_model, monkeypatch):
    """The children are dry runs here, and the second is stopped."""
    configs = []

    def child(words):
        if len(configs) == 1 and Path("sweep").exists():
            raise Stopped("")
        result = skyvf(*words, "--dry-run")
        assert result.returncode == 0, result.stderr
        configs.append(yaml.safe_load(result.stdout))
        Path(configs[-1]["run_dir"], "logs").mkdir(parents=True)
        raise RunError("It broke.")

    monkeypatch.setattr(sweep_runs, "run_in_child", child)
    assert skyvf("prepare", "reverse-words", "--num-train", 8, "--num-eval", 4).returncode == 0
    first = (home / "data/reverse-words/validation.parquet").read_bytes()
    (home / "mine.yaml").write_text("trainer:\n  eval_interval: 7\n")
    words = ["reverse-words", "-m", "--config", "mine.yaml", "trainer.seed=1,2", "run_dir=sweep", *quick(tiny_model)]
    stopped = skyvf("train", *words)
    assert stopped.returncode == 1
    assert stopped.stderr.endswith(f"train --resume {home / 'sweep'}\n")
    assert_refused(skyvf("train", *words), "not empty", "--resume")
    assert_refused(skyvf("train", "--resume", "sweep", "trainer.epochs=2"), "goes on as it began")

    (home / "mine.yaml").write_text("trainer:\n  eval_interval: 9\n")
    assert skyvf("prepare", "reverse-words", "--num-train", 8, "--num-eval", 6).returncode == 0
    (home / "sweep").rename(home / "moved")
    assert "2 of 2 runs failed" in skyvf("train", "--resume", "moved").stderr
    assert [config["trainer"]["seed"] for config in configs] == [1, 1, 2]
    assert configs[2]["run_dir"] == str(home / "moved/1_seed-2")
    assert configs[2]["trainer"]["eval_interval"] == 7
    held_out = Path(*configs[2]["data"]["val_data"])
    assert held_out.read_bytes() == first
    assert len(list(home.glob("moved/failed/0_seed-1-*/logs"))) == 1

    held_out.unlink()
    assert "changed since the sweep began" in skyvf("train", "--resume", "moved").stderr
    assert len(configs) == 3


@pytest.mark.slow
def test_two_arms_and_three_seeds_name_the_better_arm(skyvf, home, tokenizer):
    """The task is to say a digit, whatever is asked. One run fails half-way, and is finished by resuming the sweep."""
    (home / "rows.csv").write_text("prompt,answer\n" + "".join(f"row {number},w\n" for number in range(60)))
    (home / "score.py").write_text("def reward(completion):\n    return float(completion.isdigit())\n")
    (home / "out").mkdir()
    (blocker := home / "out/4_lr-0.02_seed-2").write_text("A file, where this run's exports should go.")
    model = [f"trainer.policy.model.path={save_babbler(home / 'model', tokenizer, {'a': 0.6, '7': 0.4})}"]
    sizes = ["trainer.max_training_steps=8", "trainer.train_batch_size=4", "generator.n_samples_per_prompt=16"]
    saving = ["trainer.export_path=out", "trainer.ckpt_interval=2", "trainer.hf_save_interval=6"]
    short = ["generator.sampling_params.max_generate_length=1", "rollout.num_workers=1"]
    swept = ["trainer.policy.optimizer_config.lr=1e-9,2e-2", "trainer.seed=1,2,3"]
    first = skyvf(
        "train", "rows.csv", "--reward", "score.py", "-m", *swept, "run_dir=sweep", *model, *sizes, *saving, *short
    )
    assert first.returncode == 1, first.stderr
    assert f"1 of 6 runs failed, and no result counts them: {blocker.name}." in first.stderr

    assert f"{blocker.name} is left out, as it failed." in (home / "sweep/report.html").read_text()
    with pytest.raises(UserError, match="is a sweep"):
        train(resume="sweep")
    blocker.unlink()
    second = skyvf("train", "--resume", "sweep")
    assert second.returncode == 0, second.stderr
    assert second.stderr.count("has already finished") == 5
    assert "Resuming after step" in second.stderr

    runs = sorted(file.parent for file in home.glob("sweep/*/run.json"))
    assert [metrics(run)[-1]["step"] for run in runs] == [8] * 6
    assert len({frozenset(row["task_id"] for row in episodes(run, "eval")) for run in runs}) == 1
    assert len({tuple(json.loads((run / "run.json").read_text())["data_files"]) for run in runs}) == 1
    assert list(home.glob("sweep/**/validation.parquet")) == [home / "sweep/data/0/validation.parquet"]
    scores = [metrics(run)[-1]["eval/all/avg_score"] for run in runs]
    assert max(scores[:3]) < min(scores[3:])
    assert (home / "sweep/report.html").is_file()
    assert "lr=0.02 is the better of 2 arms." in second.stdout
