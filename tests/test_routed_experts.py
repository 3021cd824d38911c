"""The experts that each token went to, from the engine as far as the batch that SkyRL would give Megatron."""

import pytest
from skyrl.train.config import GeneratorConfig
from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
from skyrl.train.generators.utils import concatenate_generator_outputs
from skyrl.train.utils.trainer_utils import validate_generator_output
from support.engine import ScriptedEngine
from support.line import HELLO, line_for

from skyrl_verifiers import RolloutOptions
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.output import ROUTES, generator_output, lend_routes
from skyrl_verifiers.types import Episode, Failure, Task, Trajectory

TASK = Task("game", "{}", "a", "{}")


def failed(group):
    return Episode(TASK, "game", group, 1, [], Failure("It broke."), 0)


async def test_routes_are_joined_across_turns_and_each_token_keeps_those_of_the_call_that_computed_it(tokenizer):
    scripted, cfg = ScriptedEngine(tokenizer, 1000), GeneratorConfig(max_input_length=500)
    cfg.inference_engine.enable_return_routed_experts = True
    async with scripted.client(enable_return_routed_experts=True) as client:
        engine = Engine(client, "base", chat_format(tokenizer, None, {}), cfg, RolloutOptions())
        async with line_for(await engine.policy()) as line:
            first = await line.message(HELLO)
            for text in ("Go on.", "Or go on in another way."):
                await line.message(HELLO, first, {"role": "user", "content": text})
            await line.message({"role": "user", "content": "A summary."})
    played = Episode(TASK, "game", "a", 0, [Trajectory("", 1.0, line.rows(), "stop", 4, 8, {}, [])], None, 0)
    output, lost = (generator_output(group, 0, True, False) for group in ([played, failed("a")], [failed("b")]))
    validate_generator_output(2, output, step_wise=True, routes_expected=True)

    ends = [len(call.prompt + call.ids) - 1 for call in scripted.calls]
    shared = [1] * ends[0]
    calls = [shared + [2] * (ends[1] - ends[0]), shared + [3] * (ends[2] - ends[0]), [4] * ends[3], [1]]
    assert [routes[:, 0].tolist() for routes in output[ROUTES]] == [list(map(list, enumerate(one))) for one in calls]

    lend_routes([output, lost])
    both = concatenate_generator_outputs([output, lost], step_wise=True)
    zeros = [[0.0] * len(ids) for ids in both["response_ids"]]
    *_, packed, _ = convert_prompts_responses_to_batch_tensors(
        0, both["prompt_token_ids"], both["response_ids"], zeros, both["loss_masks"], None, both[ROUTES]
    )
    assert len(packed) == 5


@pytest.mark.parametrize(("backend", "asked"), [("gpu", True), ("local", False)])
def test_megatrons_key_is_enough_and_a_rehearsal_does_without(backend, asked):
    megatron = "trainer.policy.megatron_config"
    words = [f"backend={backend}", "trainer.strategy=megatron", f"{megatron}.moe_enable_routing_replay=true"]
    cfg = resolve(compose_settings("some-env", None, None, [], words))
    assert cfg.generator.inference_engine.enable_return_routed_experts == asked
