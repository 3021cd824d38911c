"""A warm start is costly, so the GPU checks come before it, and a refusal after it keeps its model."""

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
def test_a_gpu_run_is_checked_then_warmed_then_trained(home, tiny_model):
    arguments = [*WARMED, *SMALL, *quick(tiny_model), *in_float32("policy"), "trainer.algorithm.use_kl_loss=false"]
    with quiet_variables() as variables:
        run = CpuRun(variables, *arguments, "trainer.max_training_steps=1", gpus=1).wait()
    assert run.stderr.index("Checking the nodes") < run.stderr.index("Warm start") < run.stderr.index("Starting vLLM")
    assert [row["step"] for row in metrics(home / "run")] == [0, 1]
