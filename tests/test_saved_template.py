"""Plain transformers, with the template that we save, gives the prompt ids that the engine was given."""

import copy
import json
from dataclasses import replace
from itertools import pairwise

import pytest
from support.chat_families import FAMILIES, template_named
from support.engine import Say, ScriptedEngine
from support.rollouts import engine_policy
from test_chat_families import JSON_CALL, OPENING, SCRIPTS, TOOLS, Script
from tokenizers import Regex
from tokenizers.pre_tokenizers import Sequence, Split
from transformers import AutoTokenizer

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.chat.saving import prepare_for_saving
from skyrl_verifiers.rollout.chat.tool_calls import with_parsed_arguments
from skyrl_verifiers.rollout.protocol import parse_request
from skyrl_verifiers.rollout.session import Session

NO_THINKING = {"enable_thinking": False}
SMOL = Script(f"Looking.\n{JSON_CALL}<|im_end|>", "", " Done.\n<|im_end|>", thought=None)
# Each writes its calls and closes its turns as its template does.
WRITES = SCRIPTS | {
    "smol": SMOL,
    "qwen2.5": SMOL,
    "llama3.1": Script(
        '{"name": "read", "parameters": {"page": "007", "line": LINE}}<|eot_id|>', "", " Done.<|eot_id|>", "", None
    ),
}
KEYS = [key for key in WRITES if key != "gpt-oss"]


@pytest.fixture(scope="module")
def tokenizer_of(tokenizer):
    made = {}

    def fresh(key):
        if key not in made:
            own = copy.deepcopy(tokenizer) if key == "smol" else FAMILIES[key].tokenizer(tokenizer)
            if key.startswith(("qwen", "llama")):  # Unlike SmolLM2's, their tokenizers keep an empty line whole.
                pieces = [Split(Regex(r"\n+"), "isolated"), own.backend_tokenizer.pre_tokenizer]
                own.backend_tokenizer.pre_tokenizer = Sequence(pieces)
            made[key] = own, own.chat_template
        own, own.chat_template = made[key]
        return own

    return fresh


async def play(chat, script, opening=OPENING, append_only=True):
    """Two calls, an answer, a further question, a call and an answer. Each request, with what the engine saw."""
    call = script.call.replace("LINE", "3")
    texts = [call, call.replace("Looking.\n\n", "").replace("Looking.\n", "").replace("Looking.", ""), script.answer]
    engine = ScriptedEngine(chat.tokenizer, 4096)
    engine.play({"a_0": [Say(chat.tokenizer.encode(text)) for text in [*texts, call, script.answer]]})
    async with engine.client() as client:
        policy = await engine_policy(client, chat, {"max_tokens": 500}, append_only=append_only)
        session, messages, asked = Session(policy, "a_0", classic=False), list(opening), []
        for _ in range(5):
            asked.append(with_parsed_arguments(messages))
            answered, _ = await session.complete(parse_request({"messages": messages, "tools": TOOLS}), "chat")
            calls = answered.reply.get("tool_calls", ())
            results = [{"role": "tool", "tool_call_id": one["id"], "content": "It says <b>é</b>."} for one in calls]
            messages += [answered.reply, *(results or [{"role": "user", "content": "And then?"}])]
    return list(zip(asked, engine.calls, strict=True))


def ids_of(tokenizer, messages, tools=TOOLS, **arguments):
    options = {"add_generation_prompt": True, "return_dict": False}
    return tokenizer.apply_chat_template(messages, tools=tools, **options, **arguments)


def assert_same_prompts(tokenizer, played):
    for messages, call in played:
        assert tokenizer.decode(ids_of(tokenizer, messages)) == tokenizer.decode(call.prompt)
        assert ids_of(tokenizer, messages) == call.prompt


@pytest.mark.parametrize("append_only", [True, False])
@pytest.mark.parametrize("key", KEYS)
async def test_every_prompt_of_an_episode_with_tools_is_the_same(tokenizer_of, key, append_only):
    chat = chat_format(tokenizer := tokenizer_of(key), None, {})
    script = WRITES[key]
    if key == "gemma4" and not append_only:  # A limit that the manual states: a rewritten history moves this text.
        script = replace(script, call=script.call.replace(script.said, ""))
    played = await play(chat, script, append_only=append_only)
    prepare_for_saving(chat, append_only)
    assert_same_prompts(tokenizer, played)

    for (_, call), (later, _) in pairwise(played):
        reply = next(message for message in reversed(later) if message["role"] == "assistant")
        parsed = tokenizer.parse_response(call.ids, prefix=call.prompt, tools=TOOLS)
        assert parsed.get("content", "") == reply["content"].strip()
        assert parsed.get("thinking") == reply.get("reasoning_content")
        functions = [[one["function"] for one in message.get("tool_calls", ())] for message in (parsed, reply)]
        assert functions[0] == functions[1]


@pytest.mark.parametrize("key", ["smol", "qwen3", "qwen3.5"])
async def test_a_saved_model_keeps_its_arguments_and_trains_again_on_the_same_prompts(tokenizer_of, key, tmp_path):
    call = WRITES[key].call.rpartition("</think>\n\n")[2]
    script = Script(call, "", "Done.<|im_end|>")
    example = [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "<think>Hm.</think>Yes."}]
    opening = [OPENING[0], *example, OPENING[1]]
    chat = chat_format(tokenizer := tokenizer_of(key), None, NO_THINKING)
    played = await play(chat, script, opening)
    prepare_for_saving(chat, True, examples=1)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_prompts(loaded, played)
    assert loaded.response_template == json.loads(json.dumps(tokenizer.response_template))
    assert (ids_of(loaded, opening, enable_thinking=True) == played[0][1].prompt) == (key == "smol")

    again = chat_format(loaded, None, {})
    assert [call.prompt for _, call in await play(again, script, opening)] == [call.prompt for _, call in played]
    prepare_for_saving(again, True, examples=1)
    assert loaded.chat_template == tokenizer.chat_template


def chat_of(roles):
    names = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool", "c": "assistant"}
    messages = [{"role": names[role.lower()], "content": f"Text {place}."} for place, role in enumerate(roles)]
    for place, role in enumerate(roles):
        if role in "cC":
            function = {"name": "read", "arguments": {"page": "1"}}
            numbers = range(place + 1, place + (2 if role == "c" else 3))
            messages[place]["tool_calls"] = [{"id": str(n), "type": "function", "function": function} for n in numbers]
        if role == "t":
            messages[place] |= {"tool_call_id": str(place)}
    return messages


@pytest.mark.parametrize("key", ["smol", "qwen2.5", "qwen3", "qwen3.5", "llama3.1", "gemma3", "gpt-oss"])
def test_messages_are_arranged_as_in_training(tokenizer_of, key):
    chat = chat_format(tokenizer := tokenizer_of(key), None, {})
    prepare_for_saving(chat, False)
    for roles in ("u", "du", "ssu", "sdu", "suu", "au", "sau", "suasu", "uaau", "suct", "suCtt", "uctu"):
        for tools in (None, TOOLS):
            messages = chat_of(roles)
            expected = tokenizer.decode(chat.render(messages, tools))
            assert tokenizer.decode(ids_of(tokenizer, messages, tools)) == expected, (roles, bool(tools))


def test_messages_as_clients_send_them_give_the_same_prompt(tokenizer_of):
    chat = chat_format(tokenizer := tokenizer_of("smol"), None, {})
    prepare_for_saving(chat, True)
    messages = chat_of("uct")
    messages[1]["content"] = ""
    call = messages[1]["tool_calls"][0] | {"function": {"name": "read", "arguments": '{"page": "1"}'}}
    parts = {"role": "user", "content": [{"type": "text", "text": "Text 0."}], "tool_calls": None}
    sent = [parts, {"role": "assistant", "content": None, "tool_calls": [call]}, messages[2]]
    assert ids_of(tokenizer, sent) == chat.render(messages, TOOLS)
    begun = tokenizer.apply_chat_template(chat_of("uaua"), continue_final_message=True, return_dict=False)
    assert begun == chat.render(chat_of("uaua"), None)


@pytest.mark.parametrize("kind", ["no generation prompt", "two templates", "another renderer"])
def test_a_template_of_ones_own_is_saved(tokenizer_of, kind):
    tokenizer, custom, renderer = tokenizer_of("qwen2.5"), None, "auto"
    if kind == "no generation prompt":
        custom = (
            "{% for m in messages %}<|im_start|>{{ m.role }}{{ sign }}\n{% generation %}{{ m.content }}"
            "{% endgeneration %}<|im_end|>\n{% endfor %}\n"
        )
    elif kind == "two templates":
        tokenizer.chat_template = {"default": template_named("qwen2_5"), "tool_use": f"!{template_named('qwen2_5')}"}
    else:
        renderer = "plain"
    chat = chat_format(tokenizer, custom, {"sign": "#} '\"\\é"}, renderer)
    cases = [(chat_of("suau"), None), (chat_of("suct"), TOOLS)]
    expected = [chat.render(*case) for case in cases]
    prepare_for_saving(chat, True)
    assert [ids_of(tokenizer, *case) for case in cases] == expected
    assert [chat_format(tokenizer, None, {}).render(*case) for case in cases] == expected


def test_a_template_of_a_later_release_is_refused(tokenizer_of):
    prepare_for_saving(chat_format(tokenizer := tokenizer_of("smol"), None, {}), True)
    with pytest.raises(UserError, match="later release"):
        chat_format(tokenizer, tokenizer.chat_template.replace('"format_version": 1', '"format_version": 2'), {})
