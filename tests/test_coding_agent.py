"""Verifiers' harness for mini-swe-agent, which is installed from the package index, trains in the local sandbox."""

import copy
import json

import pytest
from support.colours import END, save_babbler
from support.packages import ROOT, write_package
from support.runs import episodes, metrics

pytestmark = pytest.mark.slow

COPY, SUBMIT = (
    f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"
    for command in ("cp given out", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
)


def test_a_real_coding_agent_trains_a_step(skyvf, home, tokenizer):
    (tokenizer := copy.deepcopy(tokenizer)).add_tokens([COPY, SUBMIT])
    model = save_babbler(home / "model", tokenizer, {COPY: 0.3, SUBMIT: 0.3, END: 0.4})
    source = write_package(home / "coder", "v1-coder", (ROOT / "tests/envs/v1_coder.py").read_text())
    args = json.dumps({"agent": {"harness": {"id": "mini-swe-agent"}}})
    prepared = skyvf("prepare", source, "--num-eval", 0, "--output-dir", "data", "--env-args", args)
    assert prepared.returncode == 0, prepared.stderr
    result = skyvf(
        *("train", "run_dir=run", f"trainer.policy.model.path={model}", "trainer.max_training_steps=1"),
        *("data.train_data=[data/train.parquet]", "data.val_data=[]", "generator.n_samples_per_prompt=8"),
        *("generator.sampling_params.max_generate_length=4", "generator.max_input_length=1900", "rollout.max_turns=3"),
        *("rollout.max_concurrent=2", "rollout.max_retries=0"),
    )
    assert result.returncode == 0, result.stderr
    rows, step = episodes(home / "run"), metrics(home / "run")[-1]
    assert [row["error"] for row in rows] == [None] * 8
    assert {row["reward"] for row in rows} == {0.25, 1.0}
    assert all("cp given out" in row["messages"] + row["branches"] for row in rows if row["reward"] == 1)
    assert step["policy/grad_norm"] > 0 and step["policy/minibatch_rollout_logprobs_abs_diff_max"] < 1e-4
