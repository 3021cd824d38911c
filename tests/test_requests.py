"""Each field of a model call is honoured, or refused by name."""

import json
import re
from contextlib import asynccontextmanager

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from support.chat_server import chat_server, said
from support.engine import Say, ScriptedEngine
from support.line import HELLO, line_for
from support.packages import ROOT, write_package
from support.rollouts import engine_policy, rig_for

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.environments.install import install
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout import fields
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.server import ServerPolicy
from skyrl_verifiers.rollout.server_client import Address, connected
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.types import Failure

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {}, "strict": True}}]
CALL = '<tool_call>\n{{"name": "add", "arguments": {{"a": {}}}}}\n</tool_call>'
RUN = {"max_tokens": 100, "temperature": 1.0, "top_k": -1, "include_stop_str_in_output": True}


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module")
def form(tokenizer):
    return chat_format(tokenizer, None, {"enable_thinking": False})


@pytest.fixture
def playing(tokenizer, form):
    @asynccontextmanager
    async def play(*script, classic=False, **params):
        scripted = ScriptedEngine(tokenizer, 1000)
        scripted.play({"a_0": script})
        async with scripted.client() as client:
            policy = await engine_policy(client, form, RUN | params, max_input=500)
            async with line_for(policy, classic) as line:
                line.calls = scripted.calls
                line.prompt = lambda: tokenizer.decode(scripted.calls[-1].prompt)
                yield line

    return play


@pytest.mark.parametrize(
    ("asked", "run_stops", "text"),
    [
        ({"stop": "</g>"}, [], "a<g>b"),
        ({"stop": ["</g>"], "include_stop_str_in_output": True}, [], "a<g>b</g>"),
        ({"stop": ["</g>", "b<"], "include_stop_str_in_output": True}, [], "a<g>b<"),
        ({}, ["</g>"], "a<g>b</g>"),
        ({"stop": ["</g>"]}, ["</g>"], "a<g>b"),
        ({"include_stop_str_in_output": False}, ["</g>"], "a<g>b"),
    ],
)
async def test_a_stop_string_is_kept_or_cut_as_asked(playing, tokenizer, asked, run_stops, text):
    ids = tokenizer.encode("a<g>b</g>.")
    async with playing(Say(ids), stop=run_stops) as line:
        assert (await line.message(**asked))["content"] == text
    assert "</g>" in line.calls[0].body["sampling_params"]["stop"]
    assert line.rows()[0].response_ids == ids


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"n": 2}, "n=2"),
        ({"tools": TOOLS, "tool_choice": "required"}, 'tool_choice="required"'),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}}, "tool_choice={"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"structured_outputs": {"choice": ["a"]}}, "structured_outputs"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"logit_bias": {"5": -100}}, "logit_bias"),
        ({"min_tokens": 3}, "min_tokens=3"),
        ({"logprobs": True, "top_logprobs": 5}, "top_logprobs=5"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"stop_token_ids": [7]}, "stop_token_ids"),
        ({"stop": [7]}, "stop=[7]"),
        ({"echo": True}, "echo=true"),
        ({"temprature": 0.5}, "Did you mean 'temperature'"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "generator.chat_template_kwargs.enable_thinking=true"),
        ({"reasoning_effort": "low"}, 'generator.chat_template_kwargs.reasoning_effort="low"'),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [HELLO, assistant("So")], "add_generation_prompt": True}, "wants a new turn"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, "'narrator'"),
        ({"messages": [HELLO, {**assistant("Hi"), "name": "Bo"}, HELLO]}, "assistant message with a name"),
        ({"model": "gpt-judge"}, "'gpt-judge'"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name_and_never_scored(playing, asked, named):
    async with playing() as line:
        await line.ask()
        assert named in (await line.ask(**asked))["error"]["message"]
    assert len(line.calls) == 1
    assert named in str(line.session.refusal)
    assert named in line.scored().cause


async def test_another_route_is_refused_by_name(playing):
    async with playing() as line:
        status, _ = await line.post("embeddings", json={"model": line.session.id, "input": "Once"})
    assert status == 404
    assert "/v1/embeddings" in str(line.session.refusal)


@pytest.mark.parametrize(
    "asked",
    [
        {"n": 1, "tools": TOOLS},  # Every classic release.
        {"stream_options": {"include_usage": True}, "parallel_tool_calls": True, "tool_choice": "auto"},  # Harnesses.
        {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0, "modalities": ["text"]},
        {"stop": None, "logit_bias": {}, "stop_token_ids": [], "min_tokens": 0, "audio": None, "echo": False},
        {"user": "me", "metadata": {"a": "b"}, "store": False, "temperature": 1, "top_k": 0, "presence_penalty": 0},
        {"chat_template_kwargs": {"enable_thinking": False}, "max_completion_tokens": 50},
    ],
)
async def test_defaults_are_served_without_a_word(playing, asked):
    async with playing() as line:
        assert (await line.message(**asked))["content"] == "ok"
    assert (line.warnings, line.session.failure) == ([], None)


def test_no_field_of_openais_is_unaccounted_for():
    """A field that a new release adds is refused until it has been thought about."""
    ruled = {*fields.SERVED, *fields.WITHOUT_EFFECT, *fields.THE_RUNS, *fields.ONLY}
    always_refused = {"audio", "moderation", "web_search_options"}
    assert CompletionCreateParamsStreaming.__annotations__.keys() - ruled == always_refused
    documented = set(re.findall(r"`(\w+)[`=]", (ROOT / "docs/requests.md").read_text()))
    assert ruled - documented == set()


async def test_the_runs_sampling_holds_and_each_difference_is_named_once(playing):
    async with playing() as line:
        for _ in range(2):
            await line.ask({**HELLO, "weight": 2}, temperature=0.2, seed=5, max_tokens=4096, top_k=-1)
        await line.ask(max_tokens=7)
    sent = [call.body["sampling_params"] for call in line.calls]
    assert [(params["temperature"], params["max_tokens"]) for params in sent] == [(1, 100), (1, 100), (1, 7)]
    assert not any("seed" in params for params in sent)
    phrases = ("temperature=0.2, but the run's 1.0", "set a seed", "sampling_params.max_generate_length", "'weight'")
    assert all(phrase in warning for phrase, warning in zip(phrases, line.warnings, strict=True))


async def test_tool_choice_none_gives_text_and_one_call_at_a_time_gives_the_first(playing):
    two = f"{CALL.format(1)}\n{CALL.format(2)}"
    async with playing(two, two, two) as line:
        assert len((await line.message(tools=TOOLS))["tool_calls"]) == 2
        (call,) = (await line.message(tools=TOOLS, parallel_tool_calls=False))["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"a": 1}
        assert await line.message(tools=TOOLS, tool_choice="none") == assistant(two)
    assert line.calls[2].prompt == line.calls[0].prompt


async def test_an_edit_to_an_earlier_tool_call_reaches_the_model(playing):
    async with playing(CALL.format(11111)) as line:
        reply = await line.message(tools=TOOLS)
        (call,) = reply["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
        call["function"]["arguments"] = '{ "a":11111 }'
        await line.ask(HELLO, reply, result, tools=TOOLS)
        assert len(line.rows()) == 1
        call["function"]["arguments"] = '{"a": "left out"}'
        await line.ask(HELLO, reply, result, tools=TOOLS)
    assert "left out" in line.prompt()
    assert "11111" not in line.prompt()


@pytest.mark.parametrize("stream", [False, True])
async def test_logprobs_and_token_ids_are_those_that_were_sampled(playing, stream):
    async with (
        playing("Good day") as line,
        openai.AsyncOpenAI(base_url=line.gateway.base_url, api_key=line.gateway.secret) as client,
    ):
        answer = await client.chat.completions.create(
            model=line.session.id,
            messages=[HELLO],
            logprobs=True,
            stream=stream,
            extra_body={"return_token_ids": True},
        )
        (answer,) = [chunk async for chunk in answer] if stream else [answer]
    (sampled,), (choice,) = line.calls, answer.choices
    assert [token.logprob for token in choice.logprobs.content] == sampled.logprobs
    assert "".join(token.token for token in choice.logprobs.content) == "Good day<|im_end|>"
    assert (answer.prompt_token_ids, choice.token_ids) == (sampled.prompt, sampled.ids)


@pytest.mark.parametrize("kept", [[assistant("It is"), assistant(" four")], [assistant("It is four")]])
async def test_a_prefill_is_continued_and_not_trained_and_the_episode_stays_one_row(playing, tokenizer, kept):
    async with playing(" four", " five") as line:
        assert await line.message(HELLO, assistant("It is")) == assistant(" four")
        assert line.prompt().endswith("assistant\nIt is")
        await line.ask(HELLO, *kept, HELLO, assistant("Now"), continue_final_message=True, add_generation_prompt=False)
    assert line.prompt().endswith("It is four<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nNow")
    (row,) = line.rows()
    trained = [token for token, mask in zip(row.response_ids, row.loss_mask, strict=True) if mask]
    assert tokenizer.decode(trained) == " four<|im_end|> five<|im_end|>"
    assert line.scored()[0].messages == [HELLO, assistant("It is four"), HELLO, assistant("Now five")]


async def test_the_models_own_reply_is_continued_by_its_ids_or_followed_by_a_new_turn(playing, tokenizer):
    letters = [tokenizer.encode(letter)[0] for letter in "hello"]
    async with playing(Say(letters, "length"), " there") as line:
        await line.ask(HELLO, await line.message(), continue_final_message=True)
        assert line.calls[1].prompt == line.calls[0].prompt + letters
        await line.ask(HELLO, assistant("hello there"))
    assert line.prompt().endswith("hello there<|im_end|>\n<|im_start|>assistant\n")
    assert len(line.rows()) == 1


async def test_names_and_every_shape_of_text_reach_the_model(playing):
    parts = [{"type": "text", "text": "one"}, "two"]
    async with playing() as line:
        await line.ask(
            {"role": "user", "name": "Ann", "content": parts},
            {"role": "assistant", "content": None, "refusal": "No."},
            {"role": "user", "content": 0, "name": None},
        )
    assert re.search(r"user\nAnn: one\ntwo<.*assistant\nNo\.<.*user\n0<", line.prompt(), re.DOTALL)


async def test_a_long_episode_holds_each_id_once(playing):
    messages = [HELLO]
    async with playing() as line:
        for _ in range(20):
            messages += [await line.message(*messages), HELLO]
    turns, (row,) = [call.turn for call in line.session.calls.values()], line.rows()
    assert [turn.prompt_ids for turn in turns] == [call.prompt for call in line.calls]
    assert [
        token for turn in turns for token in turn.added.token_ids + turn.token_ids
    ] == row.prompt_ids + row.response_ids


async def test_the_listed_limit_is_the_one_that_holds(playing):
    async with playing() as line, line.http.get(f"{line.gateway.base_url}/models") as response:
        assert [model["max_model_len"] for model in (await response.json())["data"]] == [500]
        error = (await line.ask({"role": "user", "content": "word " * 501}))["error"]
    assert "is 500 tokens" in error["message"]


async def test_broken_text_becomes_replacement_characters(playing):
    async with playing() as line:
        await line.ask({"role": "user", "content": "caf\udce9 \ud83d 😀 \\udce9"})
        assert "caf\ufffd \ufffd 😀 \\udce9" in line.prompt()
        await line.post(data=b'{"model": "%b", "messages": [{"role": "user", "content": "caf\xe9!"}]}' % id_of(line))
        assert "caf\ufffd!" in line.prompt()
    assert line.session.failure is None


def id_of(line):
    return line.session.id.encode()


@pytest.mark.parametrize(
    ("text", "chunked", "status", "cause"),
    [
        (b"NaN", False, 400, "not valid JSON"),
        (b'"%b"' % (b"x" * 300_000), False, 413, "at most"),
        (b'"%b"' % (b"x" * 300_000), True, 413, "at most"),
        (b'[{"type": "image_url"}]', False, 400, "'image_url'"),
    ],
    ids=["NaN", "large", "large in chunks", "image"],
)
async def test_a_call_that_cannot_be_read_fails_its_own_episode(playing, monkeypatch, text, chunked, status, cause):
    monkeypatch.setattr("skyrl_verifiers.rollout.gateway.LARGEST_REQUEST", 1000)
    async with playing() as line:
        await line.ask()
        with line.gateway.open(other := Session(line.session.policy, "b_0", False)):
            body = b'{"messages": [{"role": "user", "content": %b}], "model": "%b"}' % (text, id_of(line))
            assert (await line.post(data=body, chunked=chunked or None))[0] == status
    assert isinstance(line.scored(), Failure)
    assert cause in line.scored().cause
    assert (line.session.refusal, other.failure) == (None, None)


@asynccontextmanager
async def served_line(answer, classic=False):
    with chat_server(answer) as (url, seen):
        async with connected(Address(url, None)) as server:
            policy = ServerPolicy(server, {"model": "served", "temperature": 0.0}, RunConfig())
            async with line_for(policy, classic) as line:
                line.sent = lambda: seen[-1][1]
                yield line


async def test_a_chat_server_is_asked_alike():
    calls = [{"function": {"name": "add", "arguments": "{}"}}] * 2

    def answer(request):
        status, body = said("a</g>b", tool_calls=None if "tool_choice" in request else calls)
        if request.get("logprobs"):
            tokens = [{"token": text, "logprob": -index} for index, text in enumerate(("a", "</g>", "b"))]
            body["choices"][0]["logprobs"] = {"content": tokens}
        return status, body

    async with served_line(answer) as line:
        kept = await line.message(stop="</g>", include_stop_str_in_output=True, tools=TOOLS, temperature=0.7)
        assert kept == assistant("a</g>")
        assert line.sent()["temperature"] == 0
        assert "temperature=0.7" in line.warnings[0]
        assert len((await line.message(tools=TOOLS, parallel_tool_calls=False))["tool_calls"]) == 1
        await line.ask(tools=TOOLS, tool_choice="none")
        assert line.sent()["tool_choice"] == "none"
        tokens = (await line.ask(logprobs=True))["choices"][0]["logprobs"]["content"]
        assert [(token["token"], token["logprob"]) for token in tokens] == [("a", 0), ("</g>", -1), ("b", -2)]
        await line.ask(HELLO, assistant("a</g>b"))
        assert "continue_final_message" not in line.sent()
        await line.ask(HELLO, assistant("a</g>b"), HELLO)
        assert line.sent()["messages"] == [HELLO, assistant("a</g>b"), HELLO]
        await line.ask(HELLO, assistant("It is"))
        assert (line.sent()["continue_final_message"], line.sent()["add_generation_prompt"]) == (True, False)
        assert line.session.failure is None


@pytest.mark.parametrize(
    ("classic", "expected"),
    [(False, {**assistant(""), "reasoning_content": "Say "}), (True, {**assistant(" "), "reasoning_content": "Say "})],
)
async def test_a_stop_string_in_the_reasoning_ends_the_reply_there(classic, expected):
    async with served_line(lambda request: said("An answer", reasoning="Say END later"), classic) as line:
        assert await line.message(stop="END") == expected


@pytest.mark.parametrize("name", ["logprobs", "return_token_ids"])
async def test_what_a_chat_server_does_not_give_is_refused(name):
    async with served_line(lambda request: said("Hi")) as line:
        await line.ask(**{name: True})
    assert f"{name}=true" in str(line.session.refusal)


async def test_a_v1_episode_survives_a_lone_surrogate_and_a_retry_has_seeds_of_its_own(tokenizer, scenarios):
    async with rig_for(tokenizer, scenarios) as rig:
        output = await rig.generate({"a_0": {"observations": ["caf\udce9.txt"]}})
        assert "caf\ufffd.txt" in rig.text(output)
        rig.assert_exact(output)

        async def seeds(params):
            broken = Say([], "abort")
            await rig.generate({"a_0": {}, "a_1": {}}, {"a_0": [broken, broken], "a_1": [broken]}, params=params)
            calls = sorted(rig.engine.calls, key=lambda call: call.session)
            return [call.body["sampling_params"].get("seed") for call in calls]

        unseeded, seeded = await seeds(None), await seeds({"seed": 1})
        assert [seed is None for seed in unseeded] == [True, False, False, True, False]
        assert len({*unseeded, *seeded} - {None}) == 8
        assert await seeds({"seed": 1}) == seeded


@pytest.mark.slow
@pytest.mark.parametrize(
    "release", ["0.3.1", *(pytest.param(old, marks=pytest.mark.slow) for old in ("0.1.9.post3", "0.1.3.post0"))]
)
async def test_a_classic_environments_own_sampling_args_hold(tokenizer, tmp_path, caplog, release):
    source = (ROOT / "tests/envs/classic_asker.py").read_text()
    folder = write_package(tmp_path / "asker", "classic-asker", source, [f"verifiers=={release}"])
    environment = install(Store(), str(folder), Reporter())
    task = {"a_0": {"prompt": [HELLO], "answer": "x", "example_id": 0}}
    script = ['<tool_call>{"name": "file_name", "arguments": {}}</tool_call>', Say(tokenizer.encode("x</guess>."))]
    async with rig_for(tokenizer, environment, max_retries=0) as rig:
        rig.generator.generator_cfg.max_input_length = 400
        output = await rig.generate(task, {"a_0": script})
        assert output["rewards"] == [1.0]
        assert "caf\ufffd.txt" in rig.text(output)
        rig.assert_exact(output)
        assert "temperature=0.3" in caplog.text

        with pytest.raises(UserError, match="response_format"):
            await rig.generate({"a_0": {**task["a_0"], "prompt": [{"role": "user", "content": "In JSON."}]}})


@pytest.mark.slow
async def test_a_v1_agents_own_sampling_holds_and_its_tool_may_return_a_lone_surrogate(tokenizer, tmp_path):
    source = (ROOT / "tests/envs/v1_files.py").read_text()
    environment = install(Store(), str(write_package(tmp_path / "files", "v1-files", source)), Reporter())
    script = ['<tool_call>{"name": "files_name", "arguments": {}}</tool_call>', Say(tokenizer.encode("x</guess>."))]
    sampling = {"stop": ["</guess>"], "extra_body": {"include_stop_str_in_output": True}}
    async with rig_for(tokenizer, environment, max_retries=0) as rig:
        output = await rig.generate({"a_0": {}}, {"a_0": script}, args={"agent": {"sampling": sampling}})
        assert "caf\ufffd.txt" in rig.text(output)
        assert output["rewards"] == [1.0]
