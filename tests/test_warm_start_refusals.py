"""A warm start is costly, so the GPU checks come before it, and a refusal after it keeps its model."""

import json

import pytest
from support.gpus import CpuRun, in_float32, quiet_variables
from support.packages import assert_refused
from support.runs import largest_difference, metrics, quick

WARMED = ["train", "frozen-lake", "run_dir=run", "warm_start.steps=1", "warm_start.batch_size=1"]
SMALL = ["env.args.num_train=8", "env.args.num_eval=2"]


@pytest.mark.slow
def test_a_refusal_after_the_warm_start_keeps_the_model_and_says_how_to_use_it(skyvf, home, tiny_model):
    too_long = "generator.inference_engine.engine_init_kwargs.max_model_len=100000"
    refused = skyvf(*WARMED, *SMALL, *quick(tiny_model), too_long)
    assert_refused(refused, f"trainer.policy.model.path={home}/run/warm_start")
    assert largest_difference(tiny_model, home / "run/warm_start") > 0


@pytest.mark.slow
def test_a_gpu_run_is_checked_then_warmed_on_its_ranks_as_on_one_device_then_trained(skyvf, home, tiny_model):
    # Three rows leave one of two ranks short, and RL's temperature must not reach the warm start.
    warm = ["warm_start.steps=3", "warm_start.batch_size=3", "warm_start.lr=1e-3"]
    arguments = [*WARMED, *SMALL, *quick(tiny_model), *warm, "generator.sampling_params.temperature=0.5"]
    arguments += [*in_float32("policy"), "trainer.algorithm.use_kl_loss=false"]
    with quiet_variables() as variables:
        ranks = "trainer.placement.policy_num_gpus_per_node=2"
        run = CpuRun(variables, *arguments, ranks, "trainer.max_training_steps=1").wait()
    assert run.stderr.index("Checking the nodes") < run.stderr.index("Warm start") < run.stderr.index("Starting vLLM")
    assert [row["step"] for row in metrics(home / "run")] == [0, 1]

    assert skyvf(*arguments, "trainer.max_training_steps=0", "run_dir=local").returncode == 0
    on_ranks, local = (home / name / "warm_start" for name in ("run", "local"))
    losses = [json.loads((folder / "warm_start.json").read_text())["losses"] for folder in (on_ranks, local)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert largest_difference(on_ranks, local) < largest_difference(tiny_model, local) / 10
