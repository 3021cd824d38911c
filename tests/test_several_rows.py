"""Forks, rewritten history and several agents, which SkyRL's step-wise mode trains by default."""

import statistics
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch
from support.packages import assert_refused
from support.reports import played
from support.runs import episodes, largest_difference, metrics, quick

from skyrl_verifiers.backends.local.batches import unpadded
from skyrl_verifiers.backends.local.dispatch import LocalDispatch
from skyrl_verifiers.backends.local.engine import LocalEngine
from skyrl_verifiers.commands.inputs.resume import stored_settings
from skyrl_verifiers.config.resolve import as_yaml, resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.output import generator_output
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.trainer import several_rows
from skyrl_verifiers.trainer.trainer import VerifiersTrainer

A, MODE = "trainer.algorithm", "generator.step_wise_trajectories"
# The template then tokenises a random model's reply again, which changes the tokens of some episodes and not of others.
SOME_FORK = "rollout.append_only=false generator.sampling_params.max_generate_length=16"


def settings_of(*words, file=None):
    return compose_settings("any", None, file, [], list(words))


def forked(episode):
    return replace(episode, trajectories=[replace(one, rows=one.rows * 2) for one in episode.trajectories])


@pytest.mark.parametrize(
    "words",
    [
        "backend=local",
        "backend=gpu",
        "backend=gpu trainer.fully_async.enabled=true",
        f"{A}.advantage_estimator=gae",
        f"{A}.advantage_estimator=reinforce++",
        f"{A}.dynamic_sampling.type=filter",
        f"{A}.loss_reduction=token_mean_legacy trainer.micro_train_batch_size_per_gpu=1",
    ],
)
def test_the_mode_is_on_whatever_the_algorithm(home, words):
    assert resolve(settings_of(*words.split())).generator.step_wise_trajectories


def test_a_written_false_stays_and_a_run_that_never_named_the_key_gets_the_mode(home):
    off = settings_of(f"{MODE}=false")
    (home / "saved.yaml").write_text(off.heading() + as_yaml(resolve(off)))
    written, unnamed = (
        stored_settings(RunFolder(home), {"settings": one.values | {"run_dir": "/old"}, "chosen": one.chosen})
        for one in (off, settings_of())
    )
    found = [resolve(one).generator.step_wise_trajectories for one in (off, settings_of(file="saved.yaml"), written)]
    assert found == [False] * 3
    assert resolve(unnamed).generator.step_wise_trajectories


@pytest.mark.parametrize("estimator", ["gae", "reinforce++"])
def test_an_estimator_that_follows_the_tokens_takes_several_agents_but_no_fork(home, estimator):
    cfg, both = resolve(settings_of(f"{A}.advantage_estimator={estimator}")), played(0, {"one": 1.0, "two": 0.0})
    several_rows.check_forks([both, played(1, "broke")], cfg)
    several_rows.check_forks([forked(both)], resolve(settings_of()))
    with pytest.raises(UserError, match=r"verifiers/game .* forked it.*advantage_estimator to grpo"):
        several_rows.check_forks([both, forked(both)], cfg)


def test_dynamic_sampling_takes_no_difference_between_agents_for_signal():
    rewards = {"flat": [{"one": 1.0, "two": -1.0}] * 2, "won": [{"one": 1.0, "two": -1.0}, {"one": -1.0, "two": 1.0}]}
    group = [played(task, one, sample=n) for task, both in rewards.items() for n, one in enumerate(both)]
    uids = [name.instance_id for name in generator_output(group, 0, True, False)["trajectory_ids"]]
    assert several_rows.rows_to_sample_from(group, uids) == [4, 5, 6, 7]


def test_a_table_of_samples_pairs_each_row_with_its_own_prompt_and_counts_turns():
    tables = []
    tracker = SimpleNamespace(backend="wandb", log_samples_to_table=lambda samples, **_: tables.append(samples))
    tokenizer = SimpleNamespace(decode=lambda ids, **_: "reply", batch_decode=lambda rows: list(map(str, rows)))
    output = {"prompt_token_ids": [[7], [8]], "response_ids": [[1] * 3] * 2, "loss_masks": [[1, 0, 1]] * 2}
    others = {"tracker": tracker, "tokenizer": tokenizer, "num_samples": 2, "global_step": 1, "wandb_key": "key"}
    for prompts in (["first"], ["first", "second"]):
        log = several_rows.RowLogger().log
        log(prompts=prompts, generator_output=output | {"rewards": [0, 1]}, num_turns_list=[1, 1], **others)
    shown = [[(turns, text.split()[1]) for *_, turns, text in table] for table in tables]
    assert shown == [[(2, "[7]"), (2, "[8]")], [(2, "first"), (2, "second")]]


@pytest.fixture
def train(skyvf, scenarios, home, tiny_model):
    def run(words, folder="run", refused=()):
        result = skyvf("train", "scenarios", f"run_dir={folder}", *quick(tiny_model), *words.split())
        if refused:
            assert_refused(result, *refused)
        else:
            assert result.returncode == 0, result.stderr
        return result

    return run


def noting(monkeypatch, kind, method):
    """Copies of the batches that the method is given."""
    batches, original = [], getattr(kind, method)

    def noted(self, *arguments):
        batch = arguments[-1]
        batches.append(batch.select(list(batch.keys()), list(batch.metadata)))
        return original(self, *arguments)

    monkeypatch.setattr(kind, method, noted)
    return batches


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "env.args.fault=sometimes trainer.policy_mini_batch_size=2 trainer.eval_before_train=false",
        f"env.args.fault=coarse {A}.dynamic_sampling.type=filter {A}.use_kl_in_reward=true algo=topr",
        f"{A}.advantage_estimator=gae",
    ],
)
def test_the_mode_changes_no_bit_of_a_run_whose_episodes_are_one_row(train, home, words):
    words += " generator.inference_engine.max_num_seqs=1"  # So that the episodes' timing cannot change a sample.
    assert "several rows" not in train(words, "with").stderr
    train(f"{words} {MODE}=false", "without")

    def figures(run):
        timed = ("timing/", "per_second", "rollout_train_logprobs", "rollout_logprobs")
        return [{key: row[key] for key in row if not any(part in key for part in timed)} for row in metrics(home / run)]

    assert figures("with") == figures("without")
    assert all(row["policy/grad_norm"] > 0 for row in figures("with")[-2:])
    assert largest_difference(home / "with/model", home / "without/model") == 0


@pytest.mark.slow
def test_each_sampled_token_of_a_fork_is_trained_once_with_its_episodes_advantage(train, home, monkeypatch):
    calls, generate = [], LocalEngine.generate

    async def sampling(self, batch, model=None):
        output = await generate(self, batch, model)
        calls.extend(zip(batch["session_ids"], batch["prompt_token_ids"], output["response_ids"], strict=True))
        return output

    monkeypatch.setattr(LocalEngine, "generate", sampling)
    monkeypatch.setattr(LocalDispatch, "get_lcm_dp_size", lambda self: 12)  # SkyRL pads the batch, as for GPUs.
    mini_batches = noting(monkeypatch, LocalDispatch, "forward_backward_from_staged")
    result = train(f"{SOME_FORK} trainer.policy_mini_batch_size=2 trainer.eval_interval=-1")
    assert result.stderr.count("trained as several rows") == 1
    assert all(1 < row["rollout/avg_rows"] < 2 for row in metrics(home / "run"))

    advantages = {}
    for group, rows in groupby(episodes(home / "run"), lambda row: row["group"]):
        rewards = [row["reward"] for row in rows]
        mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
        advantages |= {f"{group}_{n}": (reward - mean) / (deviation + 1e-6) for n, reward in enumerate(rewards)}
    sampled = sorted(
        (prompt + reply[: index + 1], advantages[session])
        for session, prompt, reply in calls
        for index in range(len(reply))
    )
    trained = sorted(
        (ids[: len(ids) - len(mask) + place + 1], (scaled[place] * batch["loss_mask"].sum()).item())
        for batch in mini_batches
        for ids, mask, scaled in zip(unpadded(batch), batch["loss_mask"], batch["advantages"], strict=True)
        for place in mask.nonzero()[:, 0].tolist()
    )
    assert len(mini_batches) == 4
    assert [ids for ids, _ in trained] == [ids for ids, _ in sampled]
    assert [value for _, value in trained] == pytest.approx([value for _, value in sampled], abs=1e-4)


@pytest.mark.slow
def test_dynamic_sampling_keeps_whole_groups_and_a_fork_pays_the_kl_of_all_its_rows(train, home, monkeypatch):
    batches = noting(monkeypatch, VerifiersTrainer, "train_critic_and_policy")
    before = noting(monkeypatch, VerifiersTrainer, "apply_reward_kl_penalty")
    penalty = f"{A}.use_kl_in_reward=true {A}.kl_loss_coef=1 {A}.kl_estimator_type=k1 {A}.grpo_norm_by_std=false"
    train(f"{SOME_FORK} env.args.fault=coarse {A}.dynamic_sampling.type=filter {penalty}")
    assert max(row["rollout/num_episodes"] for row in metrics(home / "run")[1:]) > 12

    data, last = before[-1], torch.tensor(before[-1].metadata["is_last_step"])
    assert len(last) > last.sum() == 12
    owner = last.cumsum(0) - last.long()
    kl = ((data["action_log_probs"] - data["base_action_log_probs"]) * data["loss_mask"]).sum(-1)
    assert kl[~last].abs().max() > 0.01
    rewards = (data["rewards"].sum(-1)[last] - torch.zeros(12).index_add(0, owner, kl)).reshape(4, 3)
    expected = (rewards - rewards.mean(-1, keepdim=True)).flatten()[owner]
    assert batches[-1]["advantages"][:, -1].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_under_gae_each_agent_is_credited_with_its_own_reward(train, home, monkeypatch):
    batches = noting(monkeypatch, VerifiersTrainer, "train_critic_and_policy")
    result = train(f"env.args.fault=partners {A}.advantage_estimator=gae trainer.max_training_steps=1")
    assert "several trainable agents (player, partner)" in result.stderr
    (batch,) = batches
    for returns, mask, row in zip(batch["returns"], batch["loss_mask"], episodes(home / "run"), strict=True):
        assert returns[mask > 0].tolist() == pytest.approx([row["reward"]] * row["num_tokens"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "fix"), [(f"{MODE}=false", f"{MODE}=true"), (f"{A}.advantage_estimator=gae", "to grpo or rloo")]
)
def test_training_check_and_the_gpu_preflight_refuse_the_same_forks(train, skyvf, home, tiny_model, words, fix):
    from skyrl_verifiers.backends.ray.preflight import play_scripted
    from skyrl_verifiers.commands.new_run import new_run_inputs
    from skyrl_verifiers.reporter import Reporter
    from skyrl_verifiers.rollout.pool import WorkerPlacement

    train(f"env.args.fault=rewrite {words}", refused=["forked it", fix])
    given = [*quick(tiny_model), "env.args.fault=rewrite"]
    checked = skyvf("check", "scenarios", "--json", "--tasks", 2, *given, words)
    assert checked.returncode == 1
    assert '"several_rows"' in checked.stdout
    assert fix in checked.stdout

    def preflight(*more):
        settings = compose_settings("scenarios", None, None, [], ["backend=gpu", *given, *more])
        with (home / "log").open("w") as log:
            run = RunFolder(home / f"gpu{len(more)}")
            play_scripted(new_run_inputs(settings, run, Reporter()), log, WorkerPlacement())

    preflight()
    with pytest.raises(UserError, match=fix):
        preflight(words)
