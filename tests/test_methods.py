"""Every loss, filter and curriculum in a real run of a tiny model."""

import json
import statistics
from collections import defaultdict

import pytest
from guess_number.config import GuessNumberConfig
from guess_number.game import Game
from support.packages import assert_refused
from support.runs import episodes, largest_difference, metrics, quick

from skyrl_verifiers.backends.local.dispatch import LocalDispatch

pytestmark = pytest.mark.usefixtures("scenarios")


@pytest.fixture
def train(skyvf, home, tiny_model):
    def run(arguments, folder="run", env="scenarios"):
        result = skyvf("train", env, f"run_dir={folder}", *quick(tiny_model), *arguments.split())
        assert result.returncode == 0, result.stderr
        return result

    return run


def spy(monkeypatch, method):
    """The batches that the policy is given."""
    batches, original = [], getattr(LocalDispatch, method)

    def spying(self, model, data):
        batches.extend([data] * (model == "policy"))
        return original(self, model, data)

    monkeypatch.setattr(LocalDispatch, method, spying)
    return batches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("presets", "metric"),
    [
        ("algo=vanilla filter=std_rev curriculum=random adv_estimator=reinforce", "pg_loss"),
        ("algo=ppo filter=top_p curriculum=plr trainer.algorithm.use_kl_loss=true", "kl_loss"),
        ("algo=tis algo.anchor=rollout curriculum=robust_plr", "tis_upper_clipfrac"),
        ("algo=topr filter=std curriculum=sfl advantage.whiten=true", "topr_positive_samples"),
        ("algo=cispo generator.step_wise_trajectories=true advantage.normalization=mean", "cispo_clipped_ratio"),
        ("algo=kimi15 adv_estimator=reinforce advantage.normalization=mean_std", "kimi15_kl_reg_magnitude"),
    ],
)
def test_every_preset_trains(train, home, tiny_model, presets, metric):
    train(f"{presets} env.args.size=30 trainer.eval_interval=-1")
    first, last = metrics(home / "run")
    scouted = first.get("curriculum/scouting_rollouts", 0) + last.get("curriculum/scouting_rollouts", 0)
    assert len(episodes(home / "run", "scout")) == scouted
    assert (scouted > 0) == ("sfl" in presets or "robust" in presets)
    assert last[f"policy/loss_metrics/{metric}"] != 0
    assert last["rollout/in_group_std"] > 0
    assert not [key for key in last if "summed" in key]
    assert largest_difference(home / "run/model", tiny_model) > 1e-3


def test_the_filter_takes_groups_out_before_the_model_sees_them(train, home, monkeypatch):
    scored, trained = spy(monkeypatch, "forward"), spy(monkeypatch, "forward_backward_from_staged")
    train(
        "filter=std filter.ratio=0.5 algo=topr trainer.train_batch_size=6 trainer.policy_mini_batch_size=2 "
        "trainer.recompute_old_logprobs_per_minibatch=false trainer.policy.optimizer_config.scheduler=linear "
        "trainer.max_training_steps=3 trainer.eval_interval=-1"
    )
    assert [len(batch) for batch in scored] == [9] * 3
    assert [len(batch) for batch in trained] == [6, 3] * 2 * 3

    groups = defaultdict(list)
    for row in episodes(home / "run"):
        groups[row["group"]] += [row["reward"]] * (row["step"] == 1)
    rewards = [group for group in groups.values() if group]
    first, *_, last = metrics(home / "run")
    assert first["reward/avg_raw_reward"] == pytest.approx(statistics.mean(map(statistics.mean, rewards)))
    widest = sorted(map(statistics.stdev, rewards))[3:]
    assert first["rollout/chosen_in_group_std"] == pytest.approx(statistics.mean(widest))
    assert first["policy/loss_metrics/topr_positive_samples"] == 9
    assert last["policy/policy_lr"] == pytest.approx(1e-3 * 2.5 / 12)  # The last four of twelve updates.


@pytest.mark.slow
def test_with_no_signal_updates_are_skipped_and_the_run_can_stop(train, home, tiny_model, monkeypatch):
    scored = spy(monkeypatch, "forward")
    result = train(
        "filter=top_p generator.sampling_params.top_k=1 trainer.algorithm.use_kl_in_reward=true "
        "trainer.algorithm.enable_sample_support_replay=false collapse.patience=4 collapse.stop=true "
        "trainer.max_training_steps=20"
    )
    assert result.stderr.count("its update is skipped") == 4
    assert "Rewards have hardly differed" in result.stderr
    assert "after 4 steps" in result.stdout
    assert metrics(home / "run")[-1]["trainer/stopped_early"] == 1
    assert not scored
    assert largest_difference(home / "run/model", tiny_model) == 0


@pytest.mark.slow
def test_a_games_turn_rewards_reach_the_tokens_that_earned_them(train, home, monkeypatch):
    trained = spy(monkeypatch, "forward_backward_from_staged")
    train(
        "adv_estimator=reinforce env.args.max_turns=2 env.args.num_train=8 env.args.num_eval=1 env.args.prompt=Go "
        "trainer.max_training_steps=1 trainer.eval_interval=-1 trainer.policy_mini_batch_size=4",
        env="sokoban",
    )
    (batch,), played = trained, episodes(home / "run")
    assert {row["num_turns"] for row in played} == {2}
    for returns, mask, row in zip(batch["returns"], batch["loss_mask"], played, strict=True):
        # The first reply is faulty and costs 0.1, which the second is not charged for.
        assert returns[mask > 0].tolist() == pytest.approx([row["reward"]] * 4 + [row["reward"] + 0.1] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["turn_grpo", "gigpo", "bilevel_gae"])
def test_each_turn_of_a_game_is_trained_with_its_own_advantage(skyvf, home, monkeypatch, algo):
    trained = spy(monkeypatch, "forward_backward_from_staged")
    words = "env.args.num_eval=1 trainer.max_training_steps=1 trainer.policy_mini_batch_size=32 advantage.turn_gamma=0"
    words += " trainer.update_epochs_per_batch=1"
    result = skyvf("train", "guess-number", "backend=local", "run_dir=run", f"algo={algo}", *words.split())
    assert result.returncode == 0, result.stderr
    (batch,), played, step = trained, episodes(home / "run"), metrics(home / "run")[-1]
    turns, peers = [], defaultdict(list)
    for row in played:
        said = [message["content"] for message in json.loads(row["messages"])]
        candidates = [int(word) for word in said[0].split("\n")[0].split()[-7:]]
        hinted = list(zip(said[1::2], said[2::2], strict=False))
        secrets = [one for one in candidates if replayed(candidates, one, said[1::2]).reward() == row["reward"]]
        games = (replayed(candidates, one, said[1::2]) for one in secrets)
        game = next(one for one in games if [turn.hint for turn in one.turns[:-1]] == [hint for _, hint in hinted])
        for number, reward in enumerate(game.turn_rewards()):
            name = row["group"], said[2 * number] if algo == "gigpo" else number
            peers[name].append(reward)
            turns.append((row, name, reward))
    sampled = batch["loss_mask"] > 0  # A reply is one token.
    if algo == "bilevel_gae":
        assert batch["returns"][sampled].tolist() == pytest.approx([reward for *_, reward in turns], abs=1e-5)
        assert step["critic/grad_norm"] > 0
        return
    means = {
        row["group"]: statistics.mean(one["reward"] for one in played if one["group"] == row["group"]) for row in played
    }
    expected = [
        reward - statistics.mean(peers[name]) + (algo == "gigpo") * (row["reward"] - means[row["group"]])
        for row, name, reward in turns
    ]
    assert max(expected) > 0.1
    assert (batch["advantages"][sampled] * len(turns)).tolist() == pytest.approx(expected, abs=1e-4)


def replayed(candidates, secret, replies):
    game = Game(GuessNumberConfig(format_penalty=0.5), candidates, secret)
    for reply in replies:
        game.play(reply)
    return game


@pytest.mark.slow
def test_accel_resumes_with_the_same_tasks_and_keeps_validation_out(train, skyvf, home):
    arguments = (
        "curriculum=accel curriculum.replay_prob=1 curriculum.buffer_size=12 "
        "env.args.max_turns=1 env.args.num_train=20 env.args.num_eval=4 env.args.prompt=Go"
    )
    train(f"{arguments} trainer.max_training_steps=4", "whole", "sokoban")
    train(f"{arguments} trainer.max_training_steps=2", "resumed", "sokoban")
    assert_refused(skyvf("train", "--resume", "resumed", "curriculum=plr"), "cannot switch")
    assert skyvf("train", "--resume", "resumed", "curriculum=accel", "trainer.max_training_steps=4").returncode == 0

    def tasks(run, phase):
        return [row["task_id"] for row in episodes(home / run, phase)]

    assert tasks("resumed", "train") == tasks("whole", "train")
    assert not set(tasks("whole", "train")) & set(tasks("whole", "eval"))
    rows = metrics(home / "resumed")[1:]
    assert [row["curriculum/replayed_share"] for row in rows] == [0, 1, 0, 1]
    assert rows[-1]["curriculum/num_mutants"] == 4
    assert rows[-1]["curriculum/age_max"] > 0
    saved = json.loads((home / "resumed/checkpoints/global_step_4/progress.json").read_text())
    assert len(saved["curriculum"]["entries"]) == 8


@pytest.mark.slow
def test_accel_says_so_when_the_environment_cannot_mutate(skyvf, home, tiny_model):
    result = skyvf("train", "scenarios", "run_dir=run", "curriculum=accel", *quick(tiny_model))
    assert_refused(result, "curriculum=accel", "scenarios", "curriculum=plr")
    assert not (home / "run").exists()
