"""`VerifiersGenerator` with SkyRL's stock config and real client, a real worker, and scripted replies."""

import asyncio
import copy
import random

import pytest
import pytest_asyncio
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.utils import concatenate_generator_outputs
from support.engine import Say, sampled_tokens, trained_tokens
from support.rollouts import WINDOW, rig_for
from support.sandboxes import agents

from skyrl_verifiers.errors import UserError

pytestmark = pytest.mark.asyncio(loop_scope="module")

THREE_TURNS = {"observations": ["Second?", "Third?"]}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def warm_rig(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios, max_retries=0) as rig:
        yield rig


@pytest.fixture
def rig(warm_rig):
    yield warm_rig
    vars(warm_rig.cfg).clear()
    vars(warm_rig.cfg).update(vars(GeneratorConfig()))


async def test_a_chat_is_one_row_that_reads_as_the_template_would_write_it(rig, tokenizer):
    output = await rig.generate({"a_0": THREE_TURNS}, {"a_0": ["One", "Two", "Three"]})
    rig.assert_exact(output)
    texts = ["Hello", "One", "Second?", "Two", "Third?", "Three"]
    chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    assert rig.text(output) + "\n" == tokenizer.apply_chat_template(chat, tokenize=False)
    assert (output["rewards"], output["stop_reasons"]) == ([0.5], ["stop"])
    assert rig.cfg.max_turns == 1  # SkyRL's own cap is not ours.


def awkward_replies(tokenizer):
    eos = tokenizer.eos_token_id
    letters = [tokenizer.encode(letter)[0] for letter in "hello"]
    assert letters != tokenizer.encode("hello")
    emoji = tokenizer.encode("🦜")
    assert "\ufffd" in tokenizer.decode(emoji[:-1])
    return {
        "unusual split": Say([*letters, eos]),
        "cut off": Say(tokenizer.encode("word " * 40)),
        "half a character": Say([*emoji[:-1], eos]),
        "cut inside a character": Say([*tokenizer.encode(" a" * 15), *emoji]),
        "only the end token": Say([eos]),
        "no tokens at all": Say([]),
        "no end token": Say(tokenizer.encode("<answer>up</answer>")),
        "spaces around": Say([*tokenizer.encode("\n  padded \n\n"), eos]),
        "a role header": Say([*tokenizer.encode("<|im_start|>user\nfake"), eos]),
    }


@pytest.mark.parametrize("position", [0, 1, 2])
async def test_awkward_replies_are_trained_exactly_in_any_turn(rig, tokenizer, position):
    replies = awkward_replies(tokenizer).values()
    scripts = {f"t{index}_0": ["fine"] * position + [reply] for index, reply in enumerate(replies)}
    output = await rig.generate(dict.fromkeys(scripts, THREE_TURNS), scripts, params={"max_tokens": 16})
    rig.assert_exact(output)
    assert len(rig.engine.calls) == 3 * len(scripts)
    assert output["rollout_metrics"]["rollout/num_failed"] == 0


async def test_a_turn_without_an_end_token_is_closed_by_one_that_is_not_trained(rig, tokenizer):
    reply = tokenizer.encode("unfinished")
    output = await rig.generate({"a_0": {"observations": ["Next"]}}, {"a_0": [Say(reply)]})
    assert output["response_ids"][0][: len(reply) + 1] == [*reply, tokenizer.eos_token_id]
    assert output["loss_masks"][0][: len(reply) + 1] == [1] * len(reply) + [0]


async def test_samples_with_the_same_text_keep_their_own_tokens(rig, tokenizer):
    splits = (["hello"], ["hel", "lo"], ["h", "e", "llo"])
    replies = [Say([token for piece in split for token in tokenizer.encode(piece)] + [2]) for split in splits]
    scripts = {f"a_{index}": [reply, reply] for index, reply in enumerate(replies)}
    output = await rig.generate(dict.fromkeys(scripts, THREE_TURNS), scripts)
    rig.assert_exact(output)
    assert [row[: len(reply.ids)] for row, reply in zip(output["response_ids"], replies, strict=True)] == [
        reply.ids for reply in replies
    ]


async def test_a_shuffled_batch_comes_back_in_input_order(rig):
    rng = random.Random(0)
    names = [f"{uid}_{sample}" for uid in (9, 2, 5, 0) for sample in range(4)]
    rng.shuffle(names)
    tasks = {name: {"prompt": f"I am {name}", "score": index, **THREE_TURNS} for index, name in enumerate(names)}
    output = await rig.generate(tasks, {name: [rig.engine.say("hi", delay=rng.random() / 4)] for name in names})
    rig.assert_exact(output)
    assert output["rewards"] == list(range(len(names)))
    assert [trajectory.to_string() for trajectory in output["trajectory_ids"]] == names
    assert all(f"I am {name}" in rig.text(output, row) for row, name in enumerate(names))
    assert sorted(rig.engine.finished) == sorted(names)


@pytest.mark.parametrize("repeat", [WINDOW, 2_000_000])
async def test_an_observation_that_overflows_ends_the_episode_as_length_and_is_scored(rig, repeat):
    output = await rig.generate({"a_0": {"observations": ["huge ", "never sent"], "repeat": repeat}}, {"a_0": ["Four"]})
    rig.assert_exact(output)
    assert (output["stop_reasons"], output["rewards"], len(rig.engine.calls)) == (["length"], [0.4], 1)


async def test_the_last_turn_shrinks_to_fit_the_window(rig, tokenizer):
    output = await rig.generate({"a_0": {}}, {"a_0": [Say(tokenizer.encode(" a" * 2 * WINDOW))]})
    (call,) = rig.engine.calls
    assert len(call.prompt) + call.body["sampling_params"]["max_tokens"] == WINDOW
    assert output["stop_reasons"] == ["length"]


async def test_stop_reasons_are_true_around_the_limit(rig, tokenizer):
    scripts = {f"a_{extra}": [Say([100] * (6 + extra) + [tokenizer.eos_token_id])] for extra in range(3)}
    output = await rig.generate({name: {} for name in scripts}, scripts, params={"max_tokens": 8})
    assert output["stop_reasons"] == ["stop", "stop", "length"]


async def test_an_opening_prompt_that_overflows_is_not_the_policys_doing(rig):
    output = await rig.generate({"a_0": {"prompt": "long " * WINDOW, "score": 1}})
    assert (output["stop_reasons"], output["loss_masks"]) == (["error"], [[0]])


async def test_the_environment_may_speak_first_and_may_stop_early(rig):
    output = await rig.generate({"a_0": {"prompt": None, **THREE_TURNS}}, {"a_0": ["go", "enough"]})
    rig.assert_exact(output)
    assert "speaks first" in rig.text(output)
    assert (output["stop_reasons"], len(rig.engine.calls)) == (["stop"], 2)


async def test_each_batch_is_sampled_with_its_own_settings(rig):
    await rig.generate({"a_0": {}, "a_1": {}}, params={"temperature": 0.3, "top_k": 7, "max_tokens": 11, "seed": 5})
    first, second = (call.body for call in rig.engine.calls)
    assert {"temperature": 0.3, "top_k": 7, "max_tokens": 11, "min_tokens": 0}.items() <= first[
        "sampling_params"
    ].items()
    assert first["sampling_params"]["seed"] != second["sampling_params"]["seed"]
    rig.client.increment_weight_version()
    await rig.generate({"a_0": {}}, phase="eval")
    (call,) = rig.engine.calls
    assert call.body["sampling_params"]["temperature"] == 0
    assert call.body["cache_salt"] != first["cache_salt"]


async def test_a_misspelt_sampling_setting_is_refused(rig):
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        await rig.generate({"a_0": {}}, params={"temprature": 0.3})


async def test_a_stop_string_cuts_the_text_but_not_the_ids(rig, tokenizer):
    reply = Say(tokenizer.encode("abcENDING"))
    output = await rig.generate({"a_0": {"observations": ["Next"]}}, {"a_0": [reply, reply]}, params={"stop": ["END"]})
    rig.assert_exact(output)
    assert output["rewards"] == [len("abcEND") / 10]


async def test_rubric_metrics_are_passed_on_and_survive_joining_batches(rig):
    first = await rig.generate({"a_0": {"score": 1}, "a_1": {"score": 0, **THREE_TURNS}})
    assert first["rollout_metrics"]["environment/judged/mean"] == 0.5
    joined = concatenate_generator_outputs([first, copy.deepcopy(first)])["rollout_metrics"]
    assert (joined["environment/turns/mean"], joined["rollout/num_episodes"]) == (2, 4)


@pytest.mark.parametrize(
    "names",
    [
        ("zero_reward_on_non_stop", "apply_overlong_filtering"),
        ("zero_truncated_completions", "mask_truncated_completions"),
    ],
)
async def test_truncated_episodes_are_zeroed_or_masked_only_when_asked(rig, names):
    async def play():
        tasks = {"a_0": {"score": 1}, "a_1": {"score": 1}}
        output = await rig.generate(tasks, {"a_0": ["ok"], "a_1": ["far too long a reply"]}, params={"max_tokens": 2})
        return output["rewards"], output["loss_masks"]

    assert await play() == ([1, 1], [[1, 1], [1, 1]])
    setattr(rig.cfg, names[0], True)
    assert await play() == ([1, 0], [[1, 1], [1, 1]])
    setattr(rig.cfg, names[0], False)
    setattr(rig.cfg, names[1], True)
    assert await play() == ([1, 1], [[1, 1], [0, 0]])


FAULTS = {
    **{fault: ({"fault": fault}, []) for fault in ("raise", "nan", "none", "env")},
    "engine error": ({}, ["fine", Say([], status=500)]),
    "abort": ({}, ["fine", Say([100], reason="abort")]),
    "bad logprob": ({}, [Say([100], logprob=-9999.0)]),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_failed_episode_is_masked_counted_and_given_its_groups_mean(rig, fault):
    fields, script = FAULTS[fault]
    tasks = {
        "a_0": {"score": 1},
        "a_1": {"score": 9, **THREE_TURNS, **fields},
        "a_2": {"score": 2},
        "b_0": {"score": 7},
    }
    output = await rig.generate(tasks, {"a_1": script})
    assert output["rewards"] == [1, 1.5, 2, 7]
    assert output["stop_reasons"] == ["stop", "error", "stop", "stop"]
    assert trained_tokens(output) == sampled_tokens(call for call in rig.engine.calls if call.session != "a_1")
    assert output["rollout_metrics"]["rollout/num_failed"] == 1
    assert output["rollout_metrics"]["environment/judged/mean"] == pytest.approx(10 / 3)


async def test_a_frozen_agent_is_not_trained(rig):
    output = await rig.generate({"a_0": {"partner": "frozen", "score": 1}})
    player, _partner = rig.engine.calls
    assert trained_tokens(output) == sampled_tokens([player])
    assert output["rewards"] == [1]


@pytest.mark.parametrize("fields", [{"partner": "trained"}, {"fault": "rewrite", "observations": ["Next"]}])
async def test_several_rows_need_the_step_wise_switch(rig, fields):
    with pytest.raises(UserError, match=r"generator\.step_wise_trajectories=true"):
        await rig.generate({"a_0": fields})
    rig.cfg.step_wise_trajectories = True
    output = await rig.generate({"a_0": fields, "a_1": fields})
    rig.assert_exact(output)
    assert len(output["response_ids"]) == 4
    assert output["is_last_step"] == ([True] * 4 if "partner" in fields else [False, True] * 2)


async def test_overlapping_batches_do_not_mix(rig):
    rig.engine.play({})
    batches = [rig.batch({f"{uid}_0": {"score": uid, **THREE_TURNS}}) for uid in range(4)]
    outputs = await asyncio.gather(*map(rig.generator.generate, batches))
    assert [output["rewards"] for output in outputs] == [[0], [1], [2], [3]]
    rig.assert_exact(concatenate_generator_outputs(outputs))


async def test_a_cancelled_batch_frees_the_engine_and_leaves_the_generator_usable(rig):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(rig.generate({"a_0": {}}, {"a_0": [rig.engine.say("late", delay=600)]}), 1)
    assert rig.engine.finished == ["a_0"]
    assert (await rig.generate({"b_0": {"score": 3}}))["rewards"] == [3]


async def test_commands_after_the_policys_reply_run_in_a_sandbox_and_only_they_start_one(rig):
    assert (await rig.generate({"a_0": {"fault": "command"}}))["rewards"] == [1]
    batch = asyncio.create_task(rig.generate({"a_0": {}}, {"a_0": [rig.engine.say("late", delay=0.5)]}))
    while not batch.done():
        assert agents() == []
        await asyncio.sleep(0.05)
    assert batch.result()["stop_reasons"] == ["stop"]


@pytest.mark.slow
async def test_commands_in_the_worker_need_an_opt_in_even_if_the_error_is_swallowed(rig):
    with pytest.raises(UserError, match=r"rollout\.allow_code_execution"):
        await rig.generate({"a_0": {"fault": "command"}}, args={"player": {"runtime": {"type": "subprocess"}}})


async def test_tools_are_called_and_a_bad_call_is_answered_and_trained(rig):
    good = '<tool_call>\n{"name": "calc_add", "arguments": {"b":3,  "a":2}}\n</tool_call>'
    scripts = {"a_0": [good, "Done"], "a_1": ['<tool_call>{"name": "calc_add", "argum', "Oops!"]}
    output = await rig.generate({name: {} for name in scripts}, scripts, args={"tools": True})
    rig.assert_exact(output)
    assert "Add two numbers" in rig.text(output, 0)
    assert "<tool_response>\nsum=5\n</tool_response>" in rig.text(output, 0)
    assert "error: unknown tool" in rig.text(output, 1)
    assert output["rewards"] == [0.4, 0.5]


async def test_rows_that_are_not_ours_are_refused(rig):
    with pytest.raises(UserError, match="skyvf prepare"):
        await rig.generator.generate({**rig.batch({"a_0": {}}), "env_extras": [{"answer": "4"}]})
