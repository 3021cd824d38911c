"""Anthropic's Messages API and OpenAI's Responses API, through their own clients and through Verifiers' readers."""

import json
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from openai.types.responses import Response
from support.chat_families import FAMILIES
from support.engine import Say, ScriptedEngine
from support.line import HELLO, line_for
from support.rollouts import engine_policy
from verifiers.v1.dialects.anthropic import AnthropicDialect
from verifiers.v1.dialects.responses import ResponsesDialect

from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.worker.scripted_server import ScriptedServer
from skyrl_verifiers.worker.wire import CALL_NUMBER_UNIT

SYSTEM, ASK = "Use the tool.", "Add 1, and then é."
ADD = {"name": "add", "description": "Add."}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'
CALLS = "\n".join(CALL.format("add", f'{{"a":   "{value}"}}') for value in "1é")
SCRIPT = (f"<think>\nTwo at once.\n</think>\n\nLet me see.\n{CALLS}", "<think>\nDone.\n</think>\n\nIt is 3.")


@pytest.fixture(scope="module")
def qwen(tokenizer):
    return FAMILIES["qwen3"].tokenizer(tokenizer)


@pytest.fixture
def playing(qwen):
    @asynccontextmanager
    async def play(*script):
        scripted = ScriptedEngine(qwen, 4000)
        scripted.play({"a_0": script})
        async with scripted.client() as client:
            policy = await engine_policy(client, chat_format(qwen, None, {}), {"max_tokens": 200}, max_input=2000)
            async with line_for(policy) as line:
                line.prompt = lambda: qwen.decode(scripted.calls[-1].prompt)
                line.openai = openai.AsyncOpenAI(base_url=line.gateway.base_url, api_key=line.gateway.secret)
                root = line.gateway.base_url.removesuffix("/v1")
                line.anthropic = anthropic.AsyncAnthropic(base_url=root, api_key=line.gateway.secret)
                async with line.openai, line.anthropic:
                    yield line

    return play


async def by_chat(line, streamed):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ASK}]
    tools = [{"type": "function", "function": ADD | {"parameters": SCHEMA}}]
    messages.append(first := await line.message(*messages, tools=tools))
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in first["tool_calls"]]
    await line.message(*messages, tools=tools)


async def by_messages(line, streamed):
    messages = [{"role": "user", "content": ASK}]
    call = {"model": line.session.id, "system": SYSTEM, "tools": [ADD | {"input_schema": SCHEMA}], "messages": messages}

    async def ask():
        if not streamed:
            return await line.anthropic.messages.create(**call, max_tokens=200)
        async with line.anthropic.messages.stream(**call, max_tokens=200) as stream:
            return await stream.get_final_message()

    counted, first = await line.anthropic.messages.count_tokens(**call), await ask()
    thought, text, *uses = first.content
    assert (thought.thinking.strip(), text.text.strip(), first.stop_reason) == (
        "Two at once.",
        "Let me see.",
        "tool_use",
    )
    assert [use.input for use in uses] == [{"a": "1"}, {"a": "é"}]
    assert counted.input_tokens == first.usage.input_tokens
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "ok"} for use in uses]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = await ask()
    assert (last.content[-1].text.strip(), last.stop_reason) == ("It is 3.", "end_turn")


async def by_responses(line, streamed):
    items, tools = [{"role": "user", "content": ASK}], [{"type": "function", **ADD, "parameters": SCHEMA}]
    call = {"model": line.session.id, "instructions": SYSTEM, "tools": tools, "input": items}

    async def ask():
        if not streamed:
            return await line.openai.responses.create(**call)
        async with line.openai.responses.stream(**call) as stream:
            deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
            final = await stream.get_final_response()
            assert deltas == [final.output_text]
            return final

    counted, first = await line.openai.responses.input_tokens.count(**call), await ask()
    thought, _, *calls = first.output
    assert (thought.content[0].text.strip(), first.output_text.strip()) == ("Two at once.", "Let me see.")
    assert [json.loads(call.arguments) for call in calls] == [{"a": "1"}, {"a": "é"}]
    assert counted.input_tokens == first.usage.input_tokens
    items += first.output
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    assert (await ask()).output_text.strip() == "It is 3."


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("play", [by_messages, by_responses])
async def test_an_episode_with_thoughts_and_parallel_calls_gives_the_chat_apis_row(playing, play, streamed):
    rows = []
    for player in (by_chat, play):
        async with playing(*SCRIPT) as line:
            await player(line, streamed)
        assert line.warnings == [] and len(line.session.calls) == 2
        rows.append(line.rows())
    assert rows[0] == rows[1] and len(rows[0]) == 1


@pytest.mark.parametrize(
    ("dialect", "route", "body"),
    [(AnthropicDialect(), "messages", {"messages": [HELLO]}), (ResponsesDialect(), "responses", {"input": "Hello"})],
)
async def test_verifiers_reads_each_calls_number_from_the_gateway_and_from_a_trial(playing, qwen, dialect, route, body):
    async def streamed(http, url, model, **options):
        async with http.post(f"{url}/{route}", json=body | {"model": model, "stream": True}, **options) as response:
            parser = dialect.stream_parser()
            for event in (await response.read()).split(b"\n\n")[:-1]:
                parser.feed(event + b"\n\n")
        return parser.finish()

    async with playing("<think>\n\n</think>\n\nHi.", Say(qwen.encode("<think>\nSo"), "length")) as line:
        replies = [await streamed(line.http, line.gateway.base_url, line.session.id) for _ in range(2)]
        with ScriptedServer() as trial:
            keys = {"Authorization": ""} | dialect.auth_headers(trial.key)
            scripted = await streamed(line.http, f"{trial.url}/v1", "first", headers=keys)
            trial.shutdown()
    assert [(one.usage.cost / CALL_NUMBER_UNIT, one.finish_reason) for one in replies] == [(1, "stop"), (2, "length")]
    assert "<answer>" in scripted.message.content


@pytest.mark.parametrize(("route", "body"), [("messages", {"messages": [HELLO]}), ("responses", {"input": "Hello"})])
async def test_an_agents_sampling_settings_mean_what_they_do_in_a_chat(playing, route, body):
    async with playing("<think>\n\n</think>\n\nOne. Two.") as line:
        _, reply = await line.post(route, json=body | {"model": line.session.id, "min_p": 0, "seed": 1, "stop": "."})
    assert "One" in json.dumps(reply) and "Two" not in json.dumps(reply)
    assert ["set a seed" in one for one in line.warnings] == [True]


async def test_tools_in_a_namespace_or_of_free_text_come_back_as_they_were_offered(playing):
    tools = [
        {"type": "namespace", "name": "mcp__sums__", "description": "", "tools": [{"type": "function", **ADD}]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    calls = [CALL.format("mcp__sums__add", "{}"), CALL.format("patch", '{"input": "a\\n\\"b"}')]
    async with playing("<think>\n\n</think>\n\n" + "\n".join(calls), "Done.") as line:
        call = {"model": line.session.id, "tools": tools}
        _, first = await line.post("responses", json=call | {"input": [HELLO]})
        added, patched = Response.model_validate(first | {"tools": []}).output
        outputs = [{"type": f"{one.type}_output", "call_id": one.call_id, "output": "ok"} for one in (added, patched)]
        await line.post("responses", json=call | {"input": [HELLO, *first["output"], *outputs]})
    assert (added.namespace, added.name, patched.type, patched.input) == (
        "mcp__sums__",
        "add",
        "custom_tool_call",
        'a\n"b',
    )
    assert len(line.rows()) == 1 and len(line.session.calls) == 2
    assert "web_search" not in line.prompt() and ["web tool" in one for one in line.warnings] == [True]


async def test_a_header_that_changes_does_not_fork_an_episode_and_a_compacted_history_does(playing):
    async with playing("One.", "Two.", "Three.") as line:
        messages = [HELLO]
        for turn in range(3):
            system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", SYSTEM)]
            call = {"system": system, "thinking": {"type": "adaptive"}, "max_tokens": 200, "model": line.session.id}
            _, reply = await line.post("messages?beta=true", json=call | {"messages": messages})
            more = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": "Go on."}]
            messages = [{"role": "user", "content": "So far: two."}] if turn else messages + more
    assert len(line.rows()) == 2 and "billing" not in line.prompt()
    assert ["how much to think" in one for one in line.warnings] == [True]


@pytest.mark.parametrize(
    ("route", "given", "named"),
    [
        ("messages", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ("messages", {"stop_sequence": ["a"]}, "Did you mean 'stop_sequences'"),
        ("responses", {"previous_response_id": "call-1"}, "whole conversation"),
        ("responses", {"input": [{"id": "call-1-0"}]}, "whole conversation"),
        ("responses", {"tool_choice": "required"}, "tool_choice"),
        ("responses", {"text": {"format": {"type": "json_object"}}}, "text.format"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(playing, route, given, named):
    async with playing() as line:
        body = {"messages": [HELLO]} if route == "messages" else {"input": "Hello"}
        status, _ = await line.post(route, json=body | given | {"model": line.session.id})
    assert status == 400 and named in str(line.session.refusal)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}),
        ("messages", {"messages": "Hello"}),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
        ("responses", {"input": [{"type": "computer_call"}]}),
    ],
)
async def test_a_call_that_cannot_be_read_fails_only_its_episode(playing, route, body):
    async with playing() as line:
        status, _ = await line.post(route, json=body | {"model": line.session.id})
    assert (status, line.session.refusal) == (400, None) and line.scored().cause
