"""`skyvf train` with SkyRL's real trainer, a real worker and a tiny model."""

import json
import shutil
import statistics

import pyarrow.parquet as pq
import pytest
import ray
import yaml
from support.packages import assert_refused, contents
from support.runs import episodes, largest_difference, metrics, quick
from transformers import AutoModelForCausalLM, AutoTokenizer

from skyrl_verifiers.trainer.batch import spans_after_removal
from skyrl_verifiers.trainer.trainer import VerifiersTrainer


@pytest.fixture(scope="module")
def data(scenarios, tmp_path_factory):
    from skyrl_verifiers.cli.main import main

    folder = tmp_path_factory.mktemp("data")
    assert main(["prepare", "scenarios", "--output-dir", str(folder)]) == 0
    return folder


@pytest.fixture
def train(skyvf, data, home, tiny_model):
    def run(*overrides, folder="run"):
        return skyvf(
            "train", "env.id=scenarios", f"run_dir={folder}", f"env.data_dir={data}", *quick(tiny_model), *overrides
        )

    return run


def test_a_run_fills_its_folder_and_ends_with_the_held_out_reward(train, home, tiny_model, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    result = train("trainer.max_training_steps=5", "trainer.logger=[console,tensorboard,wandb]")
    run = home / "run"
    assert result.returncode == 0, result.stderr
    assert not ray.is_initialized()

    rows = metrics(run)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]  # Ten tasks make only two batches an epoch.
    assert max(row["policy/rollout_train_logprobs_abs_diff_max"] for row in rows[1:]) < 1e-4
    before, after = rows[0]["eval/all/avg_score"], rows[-1]["eval/all/avg_score"]
    lines = result.stdout.splitlines()
    assert lines[-1].startswith(f"Held-out reward: {before:.3f} before, {after:.3f} after 5 steps")
    assert sum(line.startswith("step ") for line in lines) == 6
    assert "Started: 'generate'" in (run / "logs/trainer.log").read_text()
    assert "Started: 'generate'" not in result.stdout + result.stderr

    trained, evaluated = episodes(run), episodes(run, "eval")
    assert len(trained) == 5 * 4 * 3
    assert not {row["task_id"] for row in trained} & {row["task_id"] for row in evaluated}
    assert [message["role"] for message in json.loads(trained[0]["messages"])] == ["user", "assistant"] * 2
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["steps"], summary["after"]["reward"]) == ("finished", 5, after)
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["epochs"] == 3
    assert [path.name for path in run.glob("checkpoints/global_step_*")] == ["global_step_5"]
    assert AutoTokenizer.from_pretrained(run / "model").chat_template
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.hidden_size == 32
    assert largest_difference(run / "model", tiny_model) > 1e-3

    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("reward/avg_raw_reward")
    assert [event.value for event in logged] == pytest.approx([row["reward/avg_raw_reward"] for row in rows[1:]])
    (wandb_file,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"reward/avg_raw_reward" in wandb_file.read_bytes()
    assert not any(data and b"hf_not_a_real_token" in data for data in contents(run).values())

    kept = contents(run)
    assert_refused(train(), "is not empty", "--resume")
    assert_refused(train(f"trainer.ckpt_path={run}/checkpoints", folder="other"), "another run's checkpoints")
    assert contents(run) == kept


ALGORITHMS = {
    "PPO with a critic, and an adaptive KL in the reward": (
        "trainer.algorithm.advantage_estimator=gae trainer.algorithm.use_kl_in_reward=true "
        "trainer.algorithm.kl_ctrl.type=adaptive trainer.algorithm.kl_ctrl.horizon=10 trainer.policy_mini_batch_size=2",
        ["critic/critic_loss", "loss/avg_kl", "loss/kl_loss_coef"],
    ),
    "LoRA, with a KL loss to a moving reference, at another temperature": (
        "trainer.policy.model.lora.rank=4 trainer.algorithm.use_kl_loss=true trainer.update_ref_every_epoch=true "
        "generator.sampling_params.temperature=0.7",
        ["policy/policy_kl"],
    ),
}


# Step 3 is in the middle of an epoch, and step 2 ends one.
@pytest.mark.parametrize(
    ("name", "stop"), [(next(iter(ALGORITHMS)), 3), pytest.param(list(ALGORITHMS)[1], 2, marks=pytest.mark.slow)]
)
def test_a_resumed_run_is_the_same_as_an_unbroken_one(train, skyvf, home, tiny_model, name, stop):
    overrides, keys = ALGORITHMS[name][0].split(), ["reward/avg_raw_reward", *ALGORITHMS[name][1]]
    assert train(*overrides, "trainer.max_training_steps=5", folder="whole").returncode == 0
    assert train(*overrides, f"trainer.max_training_steps={stop}", folder="first").returncode == 0
    (home / "first").rename(home / "moved")
    result = skyvf("train", "--resume", "moved", "trainer.max_training_steps=5")
    assert f"Resuming after step {stop}" in result.stderr

    whole, resumed = home / "whole", home / "moved"
    assert [row["task_id"] for row in episodes(resumed)] == [row["task_id"] for row in episodes(whole)]
    assert [row["step"] for row in metrics(resumed)] == [0, 1, 2, 3, 4, 5]
    for key in keys:
        expected = [row[key] for row in metrics(whole)[1:]]
        assert any(expected)
        assert [row[key] for row in metrics(resumed)[1:]] == pytest.approx(expected, rel=1e-2, abs=1e-5), key
    assert max(row["policy/rollout_train_logprobs_abs_diff_max"] for row in metrics(whole)[1:]) < 1e-4
    assert largest_difference(whole / "model", resumed / "model") < 0.05 * largest_difference(
        whole / "model", tiny_model
    )


@pytest.mark.slow
def test_resuming_refuses_changed_data_and_takes_no_step_too_many(train, skyvf, data, home):
    shutil.copytree(data, home / "copy")
    assert train(f"env.data_dir={home}/copy").returncode == 0
    before = metrics(home / "run")
    assert skyvf("train", "--resume", "run").returncode == 0
    assert metrics(home / "run") == before

    assert_refused(skyvf("train", "--resume", "run", "trainer.seed=7"), "trainer.seed cannot change")
    warmer = skyvf("train", "--resume", "run", "--dry-run", "generator.sampling_params.temperature=0.5")
    assert yaml.safe_load(warmer.stdout)["trainer"]["algorithm"]["temperature"] == 0.5

    assert skyvf("prepare", "scenarios", "--output-dir", "copy", "--seed", 1).returncode == 0
    shutil.rmtree(home / "copy/.earlier")
    assert_refused(skyvf("train", "--resume", "run", "trainer.max_training_steps=4"), "tasks have changed")
    assert metrics(home / "run") == before


def test_failed_episodes_are_out_of_the_advantages_and_the_metrics(train, data, home, monkeypatch):
    advantages, update = [], VerifiersTrainer.train_critic_and_policy

    def noting(self, batch):
        advantages.append(batch["advantages"][:, -1].tolist())
        return update(self, batch)

    monkeypatch.setattr(VerifiersTrainer, "train_critic_and_policy", noting)
    prepared = contents(data)
    overrides = [
        "env.args.fault=sometimes",
        "env.args.size=60",
        "trainer.train_batch_size=16",
        "trainer.policy_mini_batch_size=2",
    ]
    result = train(*overrides, "trainer.max_training_steps=1")
    assert "the scorer broke" in result.stderr
    assert contents(data) == prepared  # Other arguments get their own export.

    (first, step), rows = metrics(home / "run"), episodes(home / "run")
    groups = {}
    for row in rows:
        groups.setdefault(row["group"], []).extend([] if row["error"] else [row["reward"]])
    assert {1, 2, 3} <= set(map(len, groups.values()))
    expected = [
        (reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        for group in groups.values()
        if len(group) > 1
        for reward in group
    ]
    assert advantages == [pytest.approx(expected, abs=0.2)]
    assert step["rollout/num_failed"] == sum("the scorer broke" in (row["traceback"] or "") for row in rows)
    assert step["reward/avg_raw_reward"] == pytest.approx(
        statistics.mean(row["reward"] for row in rows if not row["error"])
    )
    held_out = [row["reward"] for row in episodes(home / "run", "eval") if row["step"] == 0]
    assert first["eval/all/rollout/num_failed"] == held_out.count(None) > 0
    assert first["eval/all/avg_score"] == pytest.approx(statistics.mean(r for r in held_out if r is not None))


@pytest.mark.parametrize("evaluate_first", [True, False])
def test_a_run_in_which_everything_fails_stops_and_says_why(train, home, evaluate_first):
    result = train("env.args.fault=raise", f"trainer.eval_before_train={evaluate_first}")
    assert result.returncode == 1
    assert "the scorer broke" in result.stderr.partition("error:")[2]
    assert json.loads((home / "run/summary.json").read_text())["status"] == "failed"
    assert "in judged" in (home / "run/logs/environment.log").read_text()
    assert not any("reward/avg_raw_reward" in row for row in ([] if evaluate_first else metrics(home / "run")))
    assert not (home / "run/model").exists()


@pytest.mark.slow
def test_a_history_that_is_rewritten_trains_unless_step_wise_mode_is_turned_off(train, home):
    refused = train("env.args.fault=rewrite", "generator.step_wise_trajectories=false")
    assert_refused(refused, "generator.step_wise_trajectories=true")
    assert not (home / "run").exists()
    assert train("env.args.fault=rewrite").returncode == 0
    assert metrics(home / "run")[-1]["generate/batch_num_seq"] == 2 * 4 * 3


def test_each_agent_is_compared_only_with_the_same_agent(train, home, monkeypatch):
    advantages, update = [], VerifiersTrainer.train_critic_and_policy

    def noting(self, batch):
        advantages.extend(batch["advantages"][:, -1].tolist())
        return update(self, batch)

    monkeypatch.setattr(VerifiersTrainer, "train_critic_and_policy", noting)
    overrides = ["trainer.max_training_steps=1", "trainer.algorithm.grpo_norm_by_std=false"]
    assert train("env.args.fault=partners", *overrides).returncode == 0
    rows = episodes(home / "run")
    assert [row["seat"] for row in rows] == ["player", "partner"] * 12

    def baseline(row):
        return statistics.mean(r["reward"] for r in rows if (r["group"], r["seat"]) == (row["group"], row["seat"]))

    # The partner always gets 5, far above the player. Under one baseline its advantage would not be 0.
    assert advantages == pytest.approx([row["reward"] - baseline(row) for row in rows], abs=1e-5)
    assert any(advantages)


@pytest.mark.slow
def test_state_that_json_would_change_survives_and_a_key_is_never_stored(train, home, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-not-a-real-key")
    # The reward is the same for all, so dynamic sampling must give up rather than finish with no step taken.
    sampling = [
        "trainer.algorithm.dynamic_sampling.type=filter",
        "trainer.algorithm.dynamic_sampling.max_sample_batches=3",
    ]
    result = train("env.args.fault=literals", "env.args.judge_api_key=env:MY_KEY", *sampling)
    assert (result.returncode, metrics(home / "run")[0]["eval/all/avg_score"]) == (1, 4)
    assert "too few tasks whose rewards differ" in result.stderr
    assert "sk-not" not in str(pq.read_table(home / "run/data/train.parquet").to_pylist())
    assert not any(data and b"sk-not" in data for data in contents(home / "run").values())


@pytest.mark.slow
def test_dynamic_sampling_fills_a_batch_across_the_end_of_an_epoch(train, home):
    overrides = [
        "trainer.algorithm.dynamic_sampling.type=filter",
        "trainer.train_batch_size=10",
        "generator.n_samples_per_prompt=2",
    ]
    assert train(*overrides, "env.args.fault=coarse").returncode == 0
    _, *steps = metrics(home / "run")
    assert [step["generate/batch_num_seq"] for step in steps] == [20, 20]
    assert max(step["rollout/num_episodes"] for step in steps) > 20

    # Resampling uses up the epochs too.
    limits = ["trainer.epochs=4", "trainer.max_training_steps=4"]
    assert train(*overrides, "env.args.fault=coarse", *limits, folder="short").returncode == 0
    assert sum(step.get("rollout/num_episodes", 0) for step in metrics(home / "short")) <= 4 * 20


@pytest.mark.slow
def test_a_default_batch_shrinks_to_a_small_dataset_with_no_validation(skyvf, scenarios, home, tiny_model):
    assert skyvf("prepare", "scenarios", "--num-train", 3, "--num-eval", 0).returncode == 0
    overrides = [item for item in quick(tiny_model) if "train_batch_size" not in item]
    result = skyvf("train", "scenarios", *overrides)
    assert "trainer.train_batch_size is 3" in result.stderr
    assert "no held-out reward" in result.stdout
    (run,) = home.glob("runs/scenarios-*")
    assert len(episodes(run)) == 2 * 3 * 3


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ("trainer.policy.model.path=./no-such-model", "trainer.policy.model.path"),
        ("trainer.critic.model.path=/no/such/critic", "trainer.critic.model.path"),
        ("data.train_data=[missing.parquet]", "missing.parquet does not exist"),
        ("data.train_data={data}/manifest.json", "not a readable Parquet file"),
        (
            "data.train_data={data}/train.parquet data.val_data={data}/train.parquet",
            "the held-out reward would mislead",
        ),
        ("data.train_data={data}/train.parquet env.args.size=5", "env.args cannot change them"),
        ("env.id=reverse-words", "holds the tasks of"),
        ("env.args.sise=5", "Did you mean 'size'"),
        ("trainer.train_batch_size=64", "only 10 training tasks"),
        ("trainer.max_prompt_length=5", "Raise trainer.max_prompt_length"),
        ("generator.chat_template.name_or_path=nope", "generator.chat_template is wrong"),
        ("local.device=abacus", "local.device"),
    ],
)
def test_wrong_input_is_refused_and_leaves_no_run_folder(train, data, home, overrides, phrase):
    assert_refused(train(*overrides.format(data=data).split()), phrase)
    assert not (home / "run").exists()


def test_mini_batches_keep_their_own_rows_when_others_are_removed():
    assert spans_after_removal([(0, 4), (4, 8), (8, 12)], [0, 1, 3, 8, 11]) == [(0, 3), (3, 5)]
