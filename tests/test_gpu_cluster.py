"""The GPU backend on a Ray cluster of two nodes, each with one CPU stand-in for a GPU and a store of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import PeftModel
from support.gpus import CpuRun, in_float32, light_vllm, quiet_variables
from support.leaks import files_holding
from support.packages import ECHO, assert_refused, write_package
from support.packages import run as run_command
from support.runs import episodes, largest_difference, metrics, quick
from transformers import AutoModelForCausalLM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("home")]

GAP = "policy/minibatch_rollout_logprobs_abs_diff_max"
SECRET, HF_TOKEN, CLUSTER_TOKEN = "not-a-real-judge-key", "hf_not_a_real_token", "not-a-real-cluster-token"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    stores = tmp_path_factory.mktemp("stores")
    with quiet_variables() as variables:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": CLUSTER_TOKEN}
        on_nodes = {**variables, "PYTHONPATH": f"{variables['PYTHONPATH']}{os.pathsep}{light_vllm()}"}
        command = [sys.executable, "-m", "support.two_nodes", stores]
        with subprocess.Popen(command, env=on_nodes, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as nodes:
            address = next(line for line in nodes.stdout if line.startswith("address ")).split()[1]
            yield SimpleNamespace(variables={**variables, "RAY_ADDRESS": address}, stores=stores, pid=nodes.pid)


def wait_for_step(run, step):
    assert any(line.startswith("step") and int(line[4:].split("/")[0]) == step for line in run.process.stdout), (
        run.process.stderr.read()
    )


def test_the_self_test_learns_on_two_nodes_with_workers_that_a_node_built_for_itself(cluster, home, tiny_model):
    source = ECHO.format(fields="pass", words="range(120)")
    source = "import os\n\nprint('Loaded', __file__, 'with', os.environ.get('JUDGE_KEY'))\n" + source
    arguments = [
        *("gpu", "test", write_package(home / "my env", source=source), "run_dir=run", *quick(tiny_model)),
        *("trainer.max_training_steps=24", "trainer.train_batch_size=8", "generator.n_samples_per_prompt=8"),
        *("trainer.policy.optimizer_config.lr=2e-2", "trainer.algorithm.use_kl_loss=false", "trainer.eval_interval=24"),
        *("trainer.algorithm.policy_loss_type=rollout_is", "trainer.ckpt_interval=-1", *in_float32("policy")),
        *("trainer.placement.policy_num_nodes=2", "gpu.worker_nodes=envs", "gpu.forward_variables=[JUDGE_KEY]"),
    ]
    run = CpuRun({**cluster.variables, "JUDGE_KEY": SECRET, "HF_TOKEN": HF_TOKEN}, *arguments)
    wait_for_step(run, 3)
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith("ray::PoolActor"):
                process.kill()
    run.wait()
    assert "Learned: yes" in run.stdout
    assert "Logprobs agree: yes" in run.stdout
    assert max(row.get(GAP, 0) for row in metrics(home / "run")) < 1e-3
    assert not any(row.get("rollout/num_failed") for row in metrics(home / "run"))

    log = (home / "run/logs/environment.log").read_text()
    assert log.count(f"Loaded {cluster.stores}/other/copies/") >= 3  # The check, the run, and the lost workers' heirs.
    assert log.count("Loaded") == log.count("with <env:JUDGE_KEY>")
    assert not (cluster.stores / "head").exists()
    for folder in (home / "run", Path(cluster.variables["RAY_TMPDIR"])):
        assert not files_holding(folder, SECRET, HF_TOKEN, CLUSTER_TOKEN)
    assert "asks for no token" not in run.stderr


def test_a_run_with_a_critic_is_saved_on_ctrl_c_and_resumes_to_the_same_weights(cluster, scenarios, home, tiny_model):
    arguments = [
        *("train", "scenarios", "backend=gpu", "run_dir=run", *quick(tiny_model), *in_float32("policy", "critic")),
        *(
            "trainer.algorithm.advantage_estimator=gae",
            "trainer.algorithm.use_kl_loss=false",
            "trainer.eval_interval=1",
        ),
        *("trainer.placement.policy_num_gpus_per_node=2", "trainer.max_training_steps=1000", "trainer.ckpt_interval=3"),
        *("trainer.hf_save_interval=4", "trainer.max_ckpts_to_keep=-1"),
    ]
    run = CpuRun(cluster.variables, *arguments)
    wait_for_step(run, 4)
    os.killpg(run.process.pid, signal.SIGINT)  # While the engine samples, and so holds the GPU.
    run.wait(status=1)
    assert "To resume after step 4" in run.stderr
    assert "Traceback" not in run.stderr
    unbroken = metrics(home / "run")
    assert "critic/critic_loss" in unbroken[-1]

    shutil.move(home / "run/exports/global_step_4/policy", home / "unbroken")
    shutil.rmtree(home / "run/checkpoints/global_step_4")
    assert (
        "after step 3"
        in CpuRun(cluster.variables, "train", "--resume", "run", "trainer.max_training_steps=4").wait().stderr
    )
    resumed = metrics(home / "run")
    assert [row["step"] for row in resumed] == [0, 1, 2, 3, 4]
    assert resumed[4]["critic/critic_loss"] == pytest.approx(unbroken[4]["critic/critic_loss"], rel=1e-4)
    assert largest_difference(home / "unbroken", home / "run/model") < 1e-5


def test_the_asynchronous_trainer_trains_an_adapter_and_resumes(cluster, scenarios, home, tiny_model):
    arguments = [
        *("train", "scenarios", "env.args.size=30", "env.args.fault=sometimes", "backend=gpu", "run_dir=run"),
        *(*quick(tiny_model), *in_float32("policy", "ref"), "trainer.policy.optimizer_config.lr=1e-2"),
        *("trainer.fully_async.enabled=true", "trainer.fully_async.max_staleness_steps=1", "trainer.eval_interval=2"),
        *("algo=tis", "trainer.update_epochs_per_batch=1", "filter=top_p", "filter.mode=softmax", "filter.top_p=0.99"),
        *("trainer.policy.model.lora.rank=4", "trainer.update_ref_every_epoch=true", "trainer.max_training_steps=8"),
    ]
    first = CpuRun(cluster.variables, *arguments).wait()
    assert {request["model"] for request in first.requests()} == {"skyrl-lora"}
    CpuRun(cluster.variables, "train", "--resume", "run", "trainer.max_training_steps=12").wait()

    run = home / "run"
    rows = metrics(run)
    assert [row["step"] for row in rows] == list(range(13))
    assert all("timing/step" in row and row["rollout/num_episodes"] == 12 for row in rows[1:])
    assert max(row["async/staleness_max"] for row in rows[1:]) >= 1
    assert sorted(path.name for path in run.glob("checkpoints/global_step_*")) == ["global_step_12"]
    # 24 tasks make epochs of six steps, so the run resumed in the middle of the second.
    trained = episodes(run)
    assert len(trained) == 12 * 12
    assert len({row["task_id"] for row in trained if row["step"] > 6}) == 24
    assert len(episodes(run, "eval")) == 7 * 6
    assert rows[7]["policy/policy_kl"] < 1e-6 < rows[9]["policy/policy_kl"] < rows[6]["policy/policy_kl"]

    assert json.loads((run / "summary.json").read_text())["status"] == "finished"
    assert largest_difference(tiny_model, run / "model") > 1e-3
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), run / "exports/adapter")
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(run / "model")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0
    )


def test_too_few_gpus_are_refused_before_the_warm_start_and_leave_no_folder(cluster, home, tiny_model):
    arguments = ["frozen-lake", "backend=gpu", "run_dir=run", "trainer.placement.policy_num_gpus_per_node=4"]
    run = CpuRun(cluster.variables, "train", *arguments, "warm_start.steps=1", *quick(tiny_model)).wait(status=2)
    assert_refused(run, "Ray has 2")
    assert "Warm start" not in run.stdout + run.stderr
    assert not (home / "run").exists()


def test_the_wrong_token_is_refused_with_the_way_in(cluster, scenarios, home, tiny_model):
    variables = {**cluster.variables, "RAY_AUTH_TOKEN": "not-this-clusters-token"}
    run = CpuRun(variables, "train", "scenarios", "backend=gpu", "run_dir=run", *quick(tiny_model))
    assert_refused(run.wait(status=2), "set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN")


def test_a_lost_node_costs_no_episode_while_another_is_left_and_a_new_one_is_used(scenarios, tiny_model):
    with quiet_variables() as variables:
        output = run_command(sys.executable, "-m", "support.lost_nodes", tiny_model, env=variables).stdout
    batches = json.loads(output.splitlines()[-1])
    for name in ("one lost", "one joined"):
        assert [(one["reward"], one["cause"]) for one in batches[name]] == [(score, None) for score in range(12)]
    assert 0 < sum(one["retries"] > 0 for one in batches["one lost"]) < 12
    assert all("node" in one["cause"] for one in batches["all lost"])
    assert all("No node that fits" in one["cause"] for one in batches["none left"])
