"""With top_k, and top_p beside it, the trainer's logprobs are those of the distribution that was sampled."""

import pytest
import torch
import yaml
from safetensors.torch import load_file
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from support.gpus import CpuRun, in_float32, quiet_variables
from support.packages import assert_refused
from support.runs import episodes, metrics

from skyrl_verifiers.rollout.output import generator_output
from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.types import Episode, Failure, Task, Trajectory, Turn

S, REPLAY = "generator.sampling_params", "trainer.algorithm.enable_sample_support_replay"
GAP = "policy/rollout_train_logprobs_abs_diff_max"


def test_a_row_has_each_turns_support_and_none_for_what_was_not_sampled():
    def turn(prompt, *rows):
        grid = torch.tensor(rows).numpy()
        ids = [row[0] for row in rows]
        return Turn.of(prompt, ids, [0.0] * len(ids), "stop", CompactSampleSupport.from_masked_rows(grid, grid >= 0))

    rows = turns_to_rows([turn([1], [2, 7], [3, -1]), turn([1, 2, 3, 4], [5, 8]), turn([9], [6, 1])])
    task = Task("game", "{}", "a", "{}")
    played = Episode(task, "game", "a", 0, [Trajectory("", 1.0, rows, "stop", 3, 4, {}, [])], None, 0)
    failed = Episode(task, "game", "a", 1, [], Failure("It broke."), 0)
    supports = generator_output([played, failed], 0, True, False, top_k=2)["rollout_sample_support"]
    found = [(one.row_lengths.tolist(), one.token_ids.tolist()) for one in supports]
    assert found == [([2, 1, 0, 2], [2, 7, 3, 5, 8]), ([2], [6, 1]), ([0], [])]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ([f"{S}.top_p=0.9"], "top_p only beside a top_k"),
        ([f"{S}.min_p=0.1"], "min_p only beside a top_k"),
        ([f"{S}.top_k=20", "trainer.teacher.model=big"], "A teacher scores the whole vocabulary"),
        ([f"{S}.top_k=20", "generator.use_conversation_multi_turn=false"], "use_conversation_multi_turn=true"),
        ([f"{S}.top_k=1"], "nothing can be learned"),
        ([f"{S}.top_k=20", f"{S}.repetition_penalty=1.1"], "repetition_penalty"),
        ([f"{S}.additional_kwargs.presence_penalty=1"], "presence_penalty"),
        ([f"{S}.top_k=20", f"{S}.additional_kwargs.ignore_eos=true"], "beside additional_kwargs"),
    ],
)
def test_what_the_trainer_cannot_follow_is_refused_unless_the_bias_is_asked_for(skyvf, home, words, phrase):
    train = ["train", "reverse-words", "backend=gpu", "--dry-run", *words]
    assert_refused(skyvf(*train), phrase, f"{REPLAY}=false")
    assert "biases the gradient" in skyvf(*train, f"{REPLAY}=false").stderr


@pytest.mark.parametrize("more", [[], ["trainer.algorithm.policy_loss_type=rollout_is"]])
def test_a_saved_config_switches_the_replay_on_and_off_with_top_k(skyvf, home, more):
    (home / "first.yaml").write_text(skyvf("train", "reverse-words", "backend=gpu", "--dry-run", *more).stdout)
    for file, top_k, expected in (("first.yaml", 20, True), ("next.yaml", -1, False)):
        result = skyvf("train", "--config", file, "--dry-run", f"{S}.top_k={top_k}")
        assert (result.returncode, "biases" in result.stderr) == (0, False), result.stderr
        algorithm = yaml.safe_load(result.stdout)["trainer"]["algorithm"]
        assert (algorithm["enable_sample_support_replay"], algorithm["enable_score_centering"]) == (expected, False)
        (home / "next.yaml").write_text(result.stdout)


def test_check_fails_what_train_would_refuse(skyvf, home):
    result = skyvf("check", "reverse-words", f"{S}.top_p=0.9")
    assert (result.returncode, "error (refused)" in result.stdout) == (1, True)


def recipe(model, folder):
    """Of two turns, with failed episodes and a reference."""
    return [
        *("train", "scenarios", "env.args.fault=sometimes", "env.args.size=60", f"env.data_dir={folder}/data"),
        *(f"trainer.policy.model.path={model}", "--config-name", "original", "trainer.train_batch_size=4"),
        *(f"{S}.top_k=20", f"{S}.top_p=0.9", f"{S}.temperature=0.7", f"{S}.max_generate_length=4"),
        *("trainer.policy_mini_batch_size=4", "trainer.policy.optimizer_config.lr=1e-3", "trainer.seed=42"),
        *("trainer.max_training_steps=1", *in_float32("policy", "ref")),
        "trainer.placement.policy_num_gpus_per_node=2",
        "trainer.eval_before_train=false",
    ]


@pytest.mark.slow
def test_a_fresh_batch_has_a_ratio_of_1_and_both_backends_make_one_update(scenarios, skyvf, tiny_model, tmp_path):
    result = skyvf(*recipe(tiny_model, tmp_path), "backend=local", f"run_dir={tmp_path}/local")
    assert result.returncode == 0, result.stderr
    with quiet_variables() as variables:
        CpuRun(variables, *recipe(tiny_model, tmp_path), f"run_dir={tmp_path}/gpu").wait()
    ours, theirs = (metrics(tmp_path / name)[-1] for name in ("local", "gpu"))
    for step in (ours, theirs):
        assert step[GAP] < 1e-4 and abs(step["policy/policy_kl"]) < 1e-6
        assert 1 < step["generate/sample_support_size_mean"] < 20
    assert any(row["num_turns"] > 1 for row in episodes(tmp_path / "gpu")) and theirs["rollout/num_failed"]
    assert ours["policy/grad_norm"] == pytest.approx(theirs["policy/grad_norm"], 1e-3)
    start, local, gpu = (
        torch.cat([weight.flatten() for _, weight in sorted(load_file(f"{folder}/model.safetensors").items())])
        for folder in (tiny_model, tmp_path / "local/model", tmp_path / "gpu/model")
    )
    assert (local - gpu).norm() < 1e-3 * (local - start).norm()
