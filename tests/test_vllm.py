"""Our requests and our recipe, put to vLLM's own classes and to SkyRL's checks."""

import asyncio
import json
import sys

import pytest
from skyrl.train.config import GeneratorConfig, SamplingParams
from support.gpus import light_vllm, quiet_variables
from support.packages import ROOT, run
from support.rollouts import rig_for

from skyrl_verifiers.backends.ray.engine_key import MEDIA_FIELDS

ENGINE = "generator.inference_engine"
GPUS = "trainer.placement.policy_num_gpus_per_node"
RECIPES = {
    **{f"{count} GPUs": [f"{GPUS}={count}"] for count in (1, 2, 4, 8)},
    "two nodes": [f"{GPUS}=8", "trainer.placement.policy_num_nodes=2"],
    "tuned": [
        *(f"{GPUS}=4", "generator.inference_engine_tensor_parallel_size=2", "generator.gpu_memory_utilization=0.6"),
        *("generator.sampling_params.temperature=0.7", "trainer.policy.model.lora.rank=4"),
    ],
    "asynchronous": [f"{GPUS}=2", "trainer.fully_async.enabled=true"],
    "megatron": [f"{GPUS}=2", "trainer.strategy=megatron"],
}
PREFLIGHT = {
    f"{ENGINE}.engine_init_kwargs.max_model_len=256 {ENGINE}.router_init_kwargs.request_timeout_secs=9": None,
    f"{ENGINE}.engine_init_kwargs.max_model_length=256": "Did you mean 'max_model_len'",
    f"{ENGINE}.router_init_kwargs.polcy=random": "Did you mean 'policy'",
    f"{GPUS}=3 {ENGINE}.tensor_parallel_size=3": "a divisor of 4",
}


async def bodies(tokenizer, scenarios):
    """What reaches the server in training and evaluation, with every setting that we let through."""
    extra = {"seed": 1, "presence_penalty": 0.5, "frequency_penalty": 0.5, "bad_words": ["x"], "ignore_eos": False}
    extra |= {"logit_bias": {"5": 1.0}, "allowed_token_ids": [1, 2], "spaces_between_special_tokens": False}
    shaped = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "stop": ["</a>"]}
    cfg, found = GeneratorConfig(), []
    async with rig_for(tokenizer, scenarios, cfg, {"uses_lora_weight_sync": True}) as rig:
        for params in (SamplingParams(), SamplingParams(**shaped, logprobs=None, additional_kwargs=extra)):
            cfg.sampling_params = params
            for phase in ("train", "eval"):
                await rig.generate({"a_0": {"observations": ["Again?"]}}, phase=phase)
                found += [call.body for call in rig.engine.calls]
    return found


@pytest.fixture(scope="module")
def results(tokenizer, scenarios, tiny_model, tmp_path_factory):
    sent = asyncio.run(bodies(tokenizer, scenarios))
    wrong = [{**sent[0], "sampling_params": params} for params in ({"max_tokens": 0}, {"max_completion_tokens": 1})]
    cases = {
        "requests": [*sent, *wrong],
        "recipes": list(RECIPES.values()),
        "preflight": [[f"trainer.policy.model.path={tiny_model}", *case.split()] for case in PREFLIGHT],
    }
    file = tmp_path_factory.mktemp("vllm") / "results.json"
    # Offline, vLLM replaces a model's name with its folder in the cache. It reads nothing there.
    cached = file.parent / "models--Qwen--Qwen2.5-1.5B-Instruct"
    for folder in ("refs", f"snapshots/{'0' * 40}"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("0" * 40)
    with quiet_variables() as variables:
        variables["HF_HUB_CACHE"] = str(file.parent)
        variables["PYTHONPATH"] = str(ROOT / "tests")  # Without flash-attn's stand-in, which changes the recipe.
        run(sys.executable, "-m", "support.vllm_checks", light_vllm(), file, input=json.dumps(cases), env=variables)
    return json.loads(file.read_text())


@pytest.mark.slow
def test_every_request_passes_vllms_own_classes(results):
    *ours, no_room, misspelt = results["requests"]
    assert ours == [None] * 8
    assert "max_tokens" in no_room
    assert "max_completion_tokens" in misspelt


@pytest.mark.slow
def test_every_field_of_a_request_is_known_to_be_harmless_or_needs_the_key(results):
    """After an upgrade, read whether vLLM unpickles or fetches what a new one holds."""
    harmless = {"request_id", "token_ids", "token_offsets", "sampling_params", "model", "cache_salt", "priority"}
    harmless |= {"stream", "stream_options", "return_token_ids", "output_mode", "parse_context", "reasoning_ended"}
    harmless |= {"reasoning_parser_kwargs", "kv_transfer_params"}
    assert set(results["fields"]) == harmless | set(MEDIA_FIELDS)


@pytest.mark.slow
def test_the_recipe_passes_skyrls_checks_and_reaches_vllm(results):
    arguments = dict(zip(RECIPES, results["recipes"], strict=True))
    assert all("/models--Qwen--Qwen2.5-1.5B-Instruct/" in own.pop("model") for own in arguments.values())
    plain = {
        "tensor_parallel_size": 1,
        "gpu_memory_utilization": 0.8,
        "logprobs_mode": "processed_logprobs",
        "enable_lora": False,
        "enable_sleep_mode": True,
    }
    tuned = {"tensor_parallel_size": 2, "gpu_memory_utilization": 0.6, "enable_lora": True}
    assert arguments.pop("tuned") == plain | tuned
    assert arguments.pop("asynchronous") == plain | {"enable_sleep_mode": False}
    assert arguments == dict.fromkeys(arguments, plain)


@pytest.mark.slow
def test_an_argument_that_vllm_would_ignore_or_fail_on_is_refused_first(results):
    for phrase, result in zip(PREFLIGHT.values(), results["preflight"], strict=True):
        assert result is None if phrase is None else result.startswith("UserError") and phrase in result
