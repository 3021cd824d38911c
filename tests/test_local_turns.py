"""What the local backend saves over many turns must never change a logprob or a gradient."""

import asyncio
import random
from contextlib import contextmanager

import pytest
import torch
from test_local_engine import ARCHITECTURES, CPU, LLAMA_LIKE, engine_for, plain_logprobs
from transformers import AutoModelForCausalLM, Gemma2Config, LlamaConfig, Qwen3Config

from skyrl_verifiers.backends.local.network import Compute, LanguageModel

MODELS = ARCHITECTURES | {
    "Llama": LlamaConfig(**LLAMA_LIKE),
    "Qwen": Qwen3Config(**LLAMA_LIKE, head_dim=16),
    "Gemma": Gemma2Config(**LLAMA_LIKE, head_dim=8, sliding_window=40, query_pre_attn_scalar=3),
}


def network(name="Llama", compute=CPU):
    torch.manual_seed(0)
    return LanguageModel(AutoModelForCausalLM.from_config(MODELS[name]).eval(), compute)


async def turn(engine, session, prompt, **params):
    params = {"logprobs": 0, "max_tokens": 3, "ignore_eos": True, **params}
    output = await engine.generate({"prompt_token_ids": [prompt], "sampling_params": params, "session_ids": [session]})
    return output["response_ids"][0], output["response_logprobs"][0]


def check(model, prompt, ids, logprobs):
    assert logprobs == pytest.approx(plain_logprobs(model, prompt, ids)[range(len(ids)), ids].tolist(), abs=1e-4)


@contextmanager
def counted(policy):
    counts = []
    with policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel())):
        yield counts


@pytest.mark.parametrize("cache_tokens", [300, 4096])
@pytest.mark.parametrize("name", MODELS)
async def test_every_turn_has_the_logprobs_of_a_plain_pass(name, cache_tokens, tokenizer):
    policy = network(name)
    engine, played = engine_for(policy, tokenizer, cache_tokens=cache_tokens), []

    async def episode(number):
        rng, prompt = random.Random(number // 2), [5] * (1 + number // 4)
        for _ in range(rng.randint(2, 4)):
            ids, logprobs = await turn(engine, f"e{number}", prompt, top_k=2, max_tokens=rng.randint(1, 4))
            played.append((prompt, ids, logprobs))
            prompt = prompt + ids + rng.choices(range(64), k=rng.choice([0, 1, 8, 9, 10]))
            if rng.random() < 0.2:  # A rewritten history.
                prompt[rng.randrange(len(prompt))] = 7

    await asyncio.gather(*map(episode, range(24)))
    for one in played:
        check(policy.model, *one)


async def test_a_later_turn_computes_only_what_is_new_until_its_session_ends(tokenizer):
    policy, first = network(), list(range(30))
    engine = engine_for(policy, tokenizer)
    ids, _ = await turn(engine, "one", first)
    with counted(policy) as counts:
        more, _ = await turn(engine, "one", second := [*first, *ids, 1, 2, 3, 4])
        await engine.finish_session("one")
        await turn(engine, "one", [*second, *more])
    assert counts == [5, 1, 1, 40, 1, 1]


async def test_a_turn_starts_when_every_episode_is_back_and_not_before(tokenizer, monkeypatch):
    policy = network()
    engine, prompts = engine_for(policy, tokenizer), {"a": [1], "b": [2], "c": [3]}
    replies = await asyncio.gather(*(turn(engine, name, prompt, max_tokens=1) for name, prompt in prompts.items()))
    prompts = {name: prompt + ids for (name, prompt), (ids, _) in zip(prompts.items(), replies, strict=True)}
    monkeypatch.setattr("skyrl_verifiers.backends.local.engine.PAUSE_SECONDS", 1e6)
    monkeypatch.setattr("skyrl_verifiers.backends.local.engine.LOOKS_A_PAUSE", 10**9)
    with counted(policy) as counts:
        waiting = []
        for name in "ab":
            waiting.append(asyncio.create_task(turn(engine, name, prompts[name], max_tokens=1)))
            await asyncio.sleep(0.05)
        assert counts == []
        await engine.finish_session("c")
        await asyncio.wait_for(asyncio.gather(*waiting), 60)
    assert counts == [2]


async def test_nothing_is_kept_past_the_limit_of_the_cache(tokenizer):
    policy, first = network(), list(range(30))
    engine = engine_for(policy, tokenizer, cache_tokens=100)
    replies = [(await turn(engine, name, first))[0] for name in "ab"]
    with counted(policy) as counts:
        for name, ids in zip("ab", replies, strict=True):
            await turn(engine, name, first + ids, max_tokens=1)
    assert counts == [1, 33]


async def test_a_turn_after_an_update_is_sampled_by_the_new_weights_alone(tokenizer):
    policy, first = network(), list(range(30))
    engine = engine_for(policy, tokenizer)
    ids, _ = await turn(engine, "one", first)
    with engine.changing_weights(), torch.no_grad():
        policy.model.model.layers[0].self_attn.v_proj.weight.neg_()
    check(policy.model, first + ids, *await turn(engine, "one", first + ids))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["Llama", "Qwen", "learned positions"])
def test_a_tree_of_long_branches_has_the_gradient_of_its_sequences(name, checkpointing):
    policy, rng = network(name, Compute(CPU.device, False, 2048)).train(), random.Random(0)
    for module in policy.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    policy.set_checkpointing(checkpointing)
    rows = [rng.choices(range(64), k=120) for _ in range(3)]
    rows += [rng.choice(rows)[: rng.randrange(100)] + rng.choices(range(64), k=50) for _ in range(6)]
    rows += [rows[0], rows[1][:30]]
    (tree,) = policy.trees(rows)
    assert policy.inputs_of(tree)["attention_mask"].branches
    ours = policy.score(rows, [list(range(1, len(row))) for row in rows], 1.0, False).values
    ours.mean().backward()
    gradients = [weight.grad.clone() for weight in policy.parameters()]
    policy.zero_grad()
    each = [policy.model(torch.tensor([row]), use_cache=False).logits[0].log_softmax(-1) for row in rows]
    plain = torch.cat([logprobs[range(len(row) - 1), row[1:]] for row, logprobs in zip(rows, each, strict=True)])
    plain.mean().backward()
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients, [weight.grad for weight in policy.parameters()], atol=1e-5, rtol=1e-3)
