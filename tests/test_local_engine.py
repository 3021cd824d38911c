import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skyrl.train.config import ModelConfig, PolicyConfig
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM, BloomConfig, GPT2Config, Lfm2Config, MistralConfig

from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.network import Compute, LanguageModel, has_bfloat16, load_language_model
from skyrl_verifiers.backends.local.prefix_tree import pack
from skyrl_verifiers.backends.local.sampling import Stream, draw
from skyrl_verifiers.config.sampling import SamplingParams

CPU = Compute(torch.device("cpu"), bf16=False, pack_tokens=64)
PROMPTS = [[5, 6, 7, 8, 9, 10]] * 3 + [[5, 6, 7, 20], [30], [5, 6]]


def engine_for(policy, tokenizer, **changes):
    settings = {"max_model_len": 64, "max_num_seqs": 64, "cache_tokens": 4096, "processed_logprobs": False, "seed": 0}
    return LocalEngine(policy, tokenizer, EngineSettings("tiny", **settings | changes))


@pytest.fixture(scope="module")
def policy(tiny_model):
    return load_language_model(PolicyConfig(model=ModelConfig(path=tiny_model)), CPU)


async def sample(engine, prompts, **params):
    """A call for each prompt, all at once, as the gateway makes them."""
    requests = [
        {
            "prompt_token_ids": [prompt],
            "sampling_params": {"logprobs": 0, "max_tokens": 6, **params},
            "session_ids": [index],
        }
        for index, prompt in enumerate(prompts)
    ]
    outputs = await asyncio.gather(*map(engine.generate, requests))
    return [(out["response_ids"][0], out["response_logprobs"][0], out["stop_reasons"][0]) for out in outputs]


@torch.no_grad()
def plain_logprobs(model, prompt, ids, temperature=1.0):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8), st.integers(1, 30))
def test_in_a_tree_each_token_sees_exactly_its_own_prefix(sequences, budget):
    seen = []
    for tree in pack(sequences, budget, None):
        mask = tree.model_inputs(torch.device("cpu"), torch.float32).get("attention_mask")
        visible = torch.ones(len(tree), len(tree)).tril().bool() if mask is None else mask[0, 0] == 0
        for path in tree.paths:
            seen.append([tree.tokens[node] for node in path])
            assert [tree.positions[node] for node in path] == list(range(len(path)))
            assert all(visible[node].nonzero()[:, 0].tolist() == path[: depth + 1] for depth, node in enumerate(path))
    assert seen == sequences


@pytest.mark.parametrize(("processed", "divisor"), [(False, 1.0), (True, 0.5)])
async def test_logprobs_are_those_of_a_plain_forward_pass(policy, tokenizer, tiny_model, processed, divisor):
    stock = AutoModelForCausalLM.from_pretrained(tiny_model)
    results = await sample(engine_for(policy, tokenizer, processed_logprobs=processed), PROMPTS, temperature=0.5)
    for prompt, (ids, logprobs, reason) in zip(PROMPTS, results, strict=True):
        assert (len(ids), reason) == (6, "length")
        assert logprobs == pytest.approx(plain_logprobs(stock, prompt, ids, divisor)[range(6), ids].tolist(), abs=1e-4)
    assert len({tuple(ids) for ids, _, _ in results[:3]}) == 3


SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
LLAMA_LIKE = {**SMALL, "intermediate_size": 32, "num_key_value_heads": 2}
ARCHITECTURES = {
    "learned positions": GPT2Config(**SMALL),
    "a sliding window": MistralConfig(**LLAMA_LIKE, sliding_window=4),
    "ALiBi": BloomConfig(**SMALL),
    "convolutions": Lfm2Config(**LLAMA_LIKE, layer_types=["conv", "full_attention"]),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_other_architectures_are_sampled_and_scored_exactly(name, tokenizer):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(ARCHITECTURES[name]).eval()
    network = LanguageModel(model, CPU)
    results = await sample(engine_for(network, tokenizer), PROMPTS, ignore_eos=True)
    sequences = [prompt + ids for prompt, (ids, _, _) in zip(PROMPTS, results, strict=True)]
    wanted = [list(range(len(sequence) - 6, len(sequence))) for sequence in sequences]
    scored = network.score(sequences, wanted, 1.0, False).values.view(-1, 6)
    for prompt, (ids, logprobs, _), row in zip(PROMPTS, results, scored, strict=True):
        expected = plain_logprobs(model, prompt, ids)[range(6), ids].tolist()
        assert logprobs == pytest.approx(expected, abs=1e-4)
        assert row.tolist() == pytest.approx(expected, abs=1e-4)


async def test_concurrent_requests_share_one_batch_one_prefill_and_a_cache(policy, tokenizer):
    shapes = []
    hook = policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: shapes.append(inputs[0].shape)
    )
    await sample(engine_for(policy, tokenizer), [list(range(10, 30))] * 8, max_tokens=3)
    await sample(engine_for(policy, tokenizer), [[5, 6]] * 4 + [[5, 7]] * 4, max_tokens=3, temperature=0)
    hook.remove()
    assert shapes == [(1, 20), (8, 1), (8, 1), (1, 3), (2, 1), (2, 1)]


async def test_replies_that_part_ways_late_keep_their_own_logprobs(policy, tokenizer, tiny_model):
    model, prompts = AutoModelForCausalLM.from_pretrained(tiny_model), [[5, 6, 7]] * 12 + [[8]] * 12
    replies = await sample(engine_for(policy, tokenizer), prompts, top_k=2)
    assert len({tuple(ids[:2]) for ids, _, _ in replies}) < len({tuple(ids) for ids, _, _ in replies})
    for prompt, (ids, logprobs, _) in zip(prompts, replies, strict=True):
        assert logprobs == pytest.approx(plain_logprobs(model, prompt, ids)[range(6), ids].tolist(), abs=1e-4)


async def test_a_reply_does_not_depend_on_its_batch(policy, tokenizer):
    together = await sample(engine_for(policy, tokenizer), PROMPTS)
    apart = await sample(engine_for(policy, tokenizer, cache_tokens=1), PROMPTS)
    reseeded = await sample(engine_for(policy, tokenizer, seed=1), PROMPTS)
    assert [ids for ids, _, _ in together] == [ids for ids, _, _ in apart] != [ids for ids, _, _ in reseeded]


async def test_replies_end_as_they_do_in_vllm(policy, tokenizer):
    engine = engine_for(policy, tokenizer)

    async def greedy(prompt=PROMPTS[0], **params):
        ((ids, _, reason),) = await sample(engine, [prompt], temperature=0, **params)
        return ids, reason

    ids, _ = await greedy()
    assert await greedy(stop_token_ids=[ids[2]], max_tokens=3) == (ids[:3], "stop")
    assert await greedy(stop=[tokenizer.decode(ids[1:3])[1:-1]]) == (ids[:3], "stop")
    assert (await greedy(stop_token_ids=[ids[0]], min_tokens=1))[0][0] != ids[0]
    cut, reason = await greedy([5] * 62, max_tokens=None)
    assert (len(cut), reason) == (2, "length")
    with pytest.raises(ValueError, match="maximum model length"):
        await greedy([5] * 64)


async def test_rows_that_finish_early_do_not_disturb_the_rest(policy, tokenizer):
    free = await sample(engine_for(policy, tokenizer), PROMPTS)
    stopped = await sample(engine_for(policy, tokenizer), PROMPTS, stop_token_ids=[free[0][0][0], free[3][0][2]])
    assert [ids for ids, _, _ in stopped] == [
        ids[:length] for (ids, _, _), length in zip(free, [1, 6, 6, 3, 6, 6], strict=True)
    ]


@pytest.mark.parametrize("max_tokens", [1, 6])
async def test_a_cancelled_request_leaves_its_batch_and_the_rest_go_on(policy, tokenizer, max_tokens):
    engine, loop, rows = engine_for(policy, tokenizer), asyncio.get_running_loop(), []
    alone = await sample(engine_for(policy, tokenizer), [[5, 6]])

    async def cancel():
        dropped.cancel()
        await asyncio.wait([dropped])

    def on_forward(module, inputs, output):
        rows.append(len(inputs[0]))
        asyncio.run_coroutine_threadsafe(cancel(), loop).result()

    dropped = asyncio.create_task(sample(engine, [[30]], max_tokens=max_tokens))
    with policy.model.get_input_embeddings().register_forward_hook(on_forward):
        kept = await sample(engine, [[5, 6]])
    assert kept[0][0] == alone[0][0]
    assert rows == [1] * 6


async def test_an_error_in_a_batch_reaches_its_requests_and_the_engine_goes_on(policy, tokenizer):
    engine = engine_for(policy, tokenizer)
    with policy.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output * torch.nan):
        errors = await asyncio.gather(*(sample(engine, [prompt]) for prompt in PROMPTS), return_exceptions=True)
    assert {type(error) for error in errors} == {FloatingPointError}
    assert [reason for _, _, reason in await sample(engine, PROMPTS)] == ["length"] * len(PROMPTS)


@pytest.mark.parametrize("params", [{"top_k": 4}, {"min_p": 0.5}, {"top_p": 0.004}])
async def test_tokens_are_drawn_with_the_probabilities_that_are_reported(policy, tokenizer, params):
    engine = engine_for(policy, tokenizer, processed_logprobs=True, max_num_seqs=512)
    results = await sample(engine, [PROMPTS[0]] * 400, max_tokens=1, **params)
    reported = {ids[0]: torch.tensor(logprobs[0]).exp().item() for ids, logprobs, _ in results}
    assert len(reported) > 1
    assert sum(reported.values()) == pytest.approx(1, abs=0.02)
    for token, probability in reported.items():
        assert sum(ids == [token] for ids, _, _ in results) / 400 == pytest.approx(probability, abs=0.07)


@pytest.mark.parametrize(
    "params",
    [{}, {"temperature": 0}, {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}],
)
def test_tokens_are_drawn_on_the_device_of_their_logits(params):
    """Fake tensors have a device but no values. They refuse to meet another device's, or to be read."""
    stream = Stream([1, 2], SamplingParams(min_tokens=1, **params), frozenset({3}), 4, torch.Generator())
    with FakeTensorMode(allow_non_fake_inputs=True):
        results = draw(torch.empty(2, 16, device="meta"), [stream, stream], True)
    assert [(result.device.type, result.shape) for result in results] == [("meta", (2,)), ("meta", (2,)), ("meta", ())]


@pytest.mark.parametrize(("capability", "native"), [((7, 0), False), ((7, 5), False), ((8, 0), True), ((10, 0), True)])
def test_bfloat16_is_used_only_on_a_card_that_has_it(monkeypatch, capability, native):
    monkeypatch.setattr(torch.cuda, "get_device_capability", {torch.device("cuda:1"): capability}.get)
    assert has_bfloat16(torch.device("cuda:1")) == native
    assert not has_bfloat16(torch.device("cpu"))


async def test_under_autocast_the_sampler_and_the_trainer_still_agree(tiny_model, tokenizer):
    policy = load_language_model(PolicyConfig(model=ModelConfig(path=tiny_model)), Compute(CPU.device, True, 64))
    results = await sample(engine_for(policy, tokenizer), PROMPTS)
    sequences = [prompt + ids for prompt, (ids, _, _) in zip(PROMPTS, results, strict=True)]
    scored = policy.score(sequences, [list(range(len(ids) - 6, len(ids))) for ids in sequences], 1.0, False)
    assert scored.values.tolist() == pytest.approx([x for _, logprobs, _ in results for x in logprobs], abs=0.1)
