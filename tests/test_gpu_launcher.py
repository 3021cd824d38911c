"""The GPU backend's real launcher, on real Ray, with two CPU ranks of SkyRL's FSDP workers."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import listeners
from support.gpus import CpuRun, in_float32, quiet_variables
from support.leaks import files_holding
from support.runs import episodes, metrics
from transformers import AutoModelForCausalLM

SECRETS = {"HF_TOKEN": "hf_not_a_real_token", "SKYRL_STORE_TOKEN": "not-a-real-store-token-1"}


def recipe(model, data):
    """The original recipe, made small. Some episodes fail, so the ranks get mini-batches of odd sizes."""
    return [
        *("scenarios", "env.args.fault=sometimes", "env.args.size=60", f"env.data_dir={data}"),
        *(f"trainer.policy.model.path={model}", "trainer.algorithm.use_kl_loss=false", "trainer.seed=42"),
        *("--config-name", "original", "trainer.train_batch_size=4", "trainer.policy_mini_batch_size=2"),
        *("generator.sampling_params.max_generate_length=4", "generator.sampling_params.temperature=0.7"),
        *("trainer.policy.optimizer_config.lr=1e-3", "trainer.placement.policy_num_gpus_per_node=2"),
        *in_float32("policy"),
    ]


@pytest.fixture(scope="module")
def trained(scenarios, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    arguments = recipe(tiny_model, folder / "data")
    with quiet_variables() as variables:
        extra = [f"run_dir={folder / 'run'}", "trainer.max_training_steps=2", "trainer.hf_save_interval=1"]
        done = CpuRun({**variables, **SECRETS}, "train", *arguments, *extra)
        with done.paused_once(folder / "run/metrics.jsonl") as processes:
            seen = listeners.look_at(processes)
        session = variables["RAY_TMPDIR"]
        yield SimpleNamespace(done=done.wait(), run=folder / "run", arguments=arguments, session=session, seen=seen)


def test_it_chooses_the_gpus_and_leaves_the_same_run_folder(trained):
    assert "Backend: gpu" in trained.done.stderr
    assert "step 2/2" in trained.done.stdout
    assert "Held-out reward" in trained.done.stdout
    assert [row["step"] for row in metrics(trained.run)] == [0, 1, 2]
    assert "finish_session" not in (trained.run / "logs/trainer.log").read_text()
    assert len(episodes(trained.run)) == 2 * 4 * 5
    assert json.loads((trained.run / "summary.json").read_text())["status"] == "finished"
    last = trained.run / "checkpoints/global_step_2"
    assert (last / "progress.json").exists()
    assert len(list(last.glob("policy/model_world_size_2_rank_*.pt"))) == 2
    AutoModelForCausalLM.from_pretrained(trained.run / "model")


def test_each_step_samples_from_the_weights_of_the_step_before_at_the_trainers_temperature(trained):
    steps = metrics(trained.run)[1:]
    assert all(row["policy/rollout_train_logprobs_abs_diff_max"] < 1e-4 for row in steps)
    # Within a step, the second mini-batch shows how far one update moves them. So stale weights would show too.
    assert all(row["policy/minibatch_rollout_logprobs_abs_diff_max"] > 1e-2 for row in steps)
    salts = {(request["syncs"], request["cache_salt"]) for request in trained.done.requests()}
    assert len(salts) == len(dict(salts)) == len({salt for _, salt in salts}) == 3


def test_every_request_has_a_seed_of_its_own(trained):
    sampled = [one["sampling_params"] for one in trained.done.requests() if one["sampling_params"]["temperature"]]
    assert len({params["seed"] for params in sampled}) == len(sampled) > 0


def test_the_update_is_the_local_backends(trained, skyvf, tiny_model, tmp_path):
    rehearsal = skyvf(
        "train", *trained.arguments, "backend=local", f"run_dir={tmp_path}", "trainer.max_training_steps=1"
    )
    assert rehearsal.returncode == 0, rehearsal.stderr
    assert rehearsal.stderr.count("trainer.placement.policy_num_gpus_per_node") == 1

    batch = [row for row in episodes(trained.run) if row["step"] == 1]
    assert [row["messages"] for row in episodes(tmp_path)] == [row["messages"] for row in batch]
    kept = [sum(row["reward"] is not None for row in batch[start : start + 5]) for start in range(0, 20, 5)]
    assert sum(count for count in kept[:2] if count > 1) % 2, "the first mini-batch must need padding"

    start, ours, theirs = (
        torch.cat([weight.flatten() for _, weight in sorted(load_file(f"{folder}/model.safetensors").items())])
        for folder in (tiny_model, tmp_path / "model", trained.run / "exports/global_step_1/policy")
    )
    assert (ours - theirs).norm() < 1e-3 * (ours - start).norm()
    assert metrics(tmp_path)[1]["policy/grad_norm"] == pytest.approx(metrics(trained.run)[1]["policy/grad_norm"], 1e-3)


def test_every_process_of_the_run_listens_on_loopback_alone(trained):
    assert {address for _, address, _ in trained.seen.listeners} == {"127.0.0.1"}
    ports = Counter(name for name, _, _ in trained.seen.listeners)
    assert ports["gcs_server"] and ports["raylet"]
    assert ports["vllm::router"] == 2  # With its metrics.
    # Ray's own and gloo's on each rank, and torch's store on the first.
    assert sum(count for name, count in ports.items() if "Policy" in name) >= 5


def test_its_ray_serves_no_client_without_the_runs_token(trained):
    assert trained.seen.answers == {"no token": "UNAUTHENTICATED", "another": "UNAUTHENTICATED", "its own": "OK"}


def test_no_key_is_logged_and_no_process_stays(trained):
    seen, done = trained.seen, trained.done
    keys = [*SECRETS.values(), seen.variables["RAY_AUTH_TOKEN"], seen.variables["SKYVF_ENGINE_KEY"]]
    assert list(Path(trained.session).rglob("raylet.out"))
    assert not files_holding(trained.run, *keys)
    assert not files_holding(Path(trained.session), *keys)  # That is the run's home folder too.
    assert not [key for key in keys if key in done.stdout + done.stderr + seen.commands]
    commands = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if trained.session in command]


@pytest.mark.slow
def test_a_loss_a_filter_and_a_curriculum_give_the_same_update_on_both_backends(scenarios, skyvf, tiny_model, tmp_path):
    arguments = [
        *recipe(tiny_model, tmp_path / "data"),
        *("algo=kimi15", "algo.kimi15_tau=5", "filter=std", "filter.ratio=0.75", "curriculum=sfl"),
        *("curriculum.scout_size=12", "trainer.max_training_steps=1", "trainer.eval_interval=-1"),
        "trainer.max_tokens_per_microbatch=150",
    ]
    with quiet_variables() as variables:
        CpuRun(variables, "train", *arguments, f"run_dir={tmp_path / 'gpu'}").wait()
    assert skyvf("train", *arguments, "backend=local", f"run_dir={tmp_path / 'local'}").returncode == 0

    (ours,), (theirs,) = metrics(tmp_path / "local"), metrics(tmp_path / "gpu")
    assert ours["policy/loss_metrics/kimi15_kl_reg_magnitude"] > 1e-3
    for key in ("grad_norm", "loss_metrics/pg_loss", "loss_metrics/kimi15_kl_reg_magnitude"):
        assert ours[f"policy/{key}"] == pytest.approx(theirs[f"policy/{key}"], rel=1e-2), key
    assert theirs["curriculum/scouting_rollouts"] == 12 * 5
    assert theirs["filter/num_kept"] == 3
