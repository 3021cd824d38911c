"""Settings that are fixed when a generator starts, and the life of its workers."""

import asyncio

import pytest
from skyrl.train.config import ChatTemplateConfig, GeneratorConfig
from support.engine import Say
from support.rollouts import rig_for, workers

from skyrl_verifiers.errors import UserError

MANY_TURNS = {"observations": ["Again?"] * 30, "score": 1}


async def test_turn_and_token_budgets_end_an_episode_which_is_then_scored(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios, max_turns=4, max_episode_tokens=120) as rig:
        output = await rig.generate({"a_0": MANY_TURNS, "a_1": MANY_TURNS}, {"a_1": ["ok", Say([100] * 500)]})
    rig.assert_exact(output)
    assert (output["stop_reasons"], output["rewards"]) == (["max_turns", "length"], [1, 1])
    assert sum(call.session == "a_0" for call in rig.engine.calls) == 4
    assert len(output["prompt_token_ids"][1] + output["response_ids"][1]) == 120


async def test_an_agents_own_limit_is_a_true_stop_reason(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios) as rig:
        args = {"player": {"max_turns": 4, "max_output_tokens": 20}}
        output = await rig.generate({"a_0": MANY_TURNS, "a_1": MANY_TURNS}, {"a_1": ["word " * 30]}, args=args)
    assert output["stop_reasons"] == ["max_turns", "length"]


async def test_a_custom_template_an_input_limit_an_adapter_and_the_opt_in_are_honoured(tokenizer, scenarios, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}[{{ m.role }}{{ mark }}]{{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant{{ mark }}]{% endif %}"
    )
    cfg = GeneratorConfig(
        chat_template=ChatTemplateConfig("file", str(template)), chat_template_kwargs={"mark": "!"}, max_input_length=30
    )
    end = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    lora = {"uses_lora_weight_sync": True}
    async with rig_for(tokenizer, scenarios, cfg, lora, allow_code_execution=True) as rig:
        scripts = {"a_0": [Say([*tokenizer.encode("Hi"), end])] * 2}
        output = await rig.generate({"a_0": MANY_TURNS, "b_0": {"fault": "command"}}, scripts)
    rig.assert_exact(output)
    assert rig.text(output).startswith("[user!]Hello<|endoftext|>[assistant!]Hi<|endoftext|>[user!]Again?<|endoftext|>")
    assert (output["stop_reasons"], output["rewards"]) == (["length", "stop"], [1, 1])
    assert max(len(call.prompt) for call in rig.engine.calls) <= 30
    assert all(end in call.body["sampling_params"]["stop_token_ids"] for call in rig.engine.calls)
    assert {call.body["model"] for call in rig.engine.calls} == {"skyrl-lora"}


async def test_without_append_only_the_template_may_rewrite_history(tokenizer, scenarios):
    cfg = GeneratorConfig(
        chat_template=ChatTemplateConfig("name", "qwen3_without_thinking"), step_wise_trajectories=True
    )
    async with rig_for(tokenizer, scenarios, cfg, append_only=False) as rig:
        output = await rig.generate({"a_0": {"observations": ["Next"]}}, {"a_0": ["<think>hmm</think>Yes"]})
    rig.assert_exact(output)
    assert "hmm" in rig.text(output, 0)
    assert "hmm" not in rig.text(output, 1)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            {"player": {"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}},
            "would let the policy run commands",
        ),
        ({"partner": {"model": "big-judge"}}, "names no endpoint"),
        (
            {"task": {"judges": [{"id": "reference", "base_url": "https://judge.invalid", "api_key_var": "NO_KEY"}]}},
            "Export NO_KEY",
        ),
    ],
)
async def test_unsafe_agents_are_refused_before_any_episode(tokenizer, scenarios, args, message):
    async with rig_for(tokenizer, scenarios) as rig:
        with pytest.raises(UserError, match=message):
            await rig.generate({"a_0": {}}, args=args)
    assert not rig.engine.calls


def test_workers_end_with_the_event_loop_even_without_aclose(tokenizer, scenarios):
    async def play():
        async with rig_for(tokenizer, scenarios) as rig:
            rig.generator.aclose = lambda: asyncio.sleep(0)
            output = await rig.generate({"a_0": {"score": 1}})
        assert len(workers()) == 1
        return output

    assert asyncio.run(play())["rewards"] == [1]
    assert not workers()
