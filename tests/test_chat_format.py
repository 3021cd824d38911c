import copy

import pytest

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat_format import RendererFormat, chat_format
from skyrl_verifiers.rollout.records import Turn
from skyrl_verifiers.rollout.tool_calls import MALFORMED, ToolCall, parse_tool_calls

HELLO, NEXT = {"role": "user", "content": "Hello"}, {"role": "user", "content": "Next"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'

TOOL_TEMPLATE = (
    "{% if tools %}OWN LIST {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def qwen3(tokenizer):
    """A tokenizer with Qwen3's name and marker tokens, which selects the `renderers` library's own format."""
    named = copy.deepcopy(tokenizer)
    named.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    named.unk_token = None  # SmolLM2's is <|endoftext|>, which Qwen3 uses to end a reply.
    named.name_or_path = "Qwen/Qwen3-0.6B"
    return named


def turn_saying(chat, tokenizer, text, tools=None):
    ids = tokenizer.encode(text)
    return Turn(chat.render([HELLO], tools), ids, [-1.0] * len(ids), "stop")


@pytest.mark.parametrize("text", ["<think>\nhmm\n</think>\n\nYes<|im_end|>", "<think>\nhmm", "<think>\nhmm<|im_end|>"])
def test_a_dedicated_renderer_keeps_earlier_thinking_however_it_ended(qwen3, text):
    chat = chat_format(qwen3, None, {})
    assert isinstance(chat, RendererFormat)
    turn = turn_saying(chat, qwen3, text)
    reply = chat.parse(turn, None)
    assert "hmm" in reply.reasoning
    assert "".join(reply.for_classic().content.split()) == "".join(text.removesuffix("<|im_end|>").split())
    ids = chat.extend(turn, [HELLO, {"role": "assistant", "content": reply.content}], [NEXT], None)
    earlier = turn.prompt_ids + turn.token_ids
    assert ids[: len(earlier)] == earlier
    assert qwen3.decode(ids).endswith("<|im_end|>\n<|im_start|>user\nNext<|im_end|>\n<|im_start|>assistant\n")
    assert "<|im_end|><|im_end|>" not in qwen3.decode(ids)


def test_a_dedicated_renderer_reads_tool_calls(qwen3):
    chat = chat_format(qwen3, None, {})
    turn = turn_saying(chat, qwen3, f"{CALL}<tool_call>{{broken</tool_call><|im_end|>", TOOLS)
    assert chat.parse(turn, TOOLS).tool_calls == [ToolCall("add", {"a": 1}), MALFORMED]


def test_a_template_that_knows_tools_lists_them_itself(tokenizer):
    text = tokenizer.decode(chat_format(tokenizer, TOOL_TEMPLATE, {}).render([HELLO], TOOLS))
    assert "OWN LIST" in text
    assert "<tools>" not in text


def test_think_tags_and_stray_calls_stay_in_the_text_of_a_plain_chat(tokenizer):
    chat = chat_format(tokenizer, None, {})
    text = f"<think>hmm</think>{CALL}"
    assert chat.parse(turn_saying(chat, tokenizer, f"{text}<|im_end|>"), None).content == text


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "add"',
        "[1]",
        '{"arguments": {}}',
        '{"name": "add", "arguments": 3}',
        '{"name": "add", "arguments": {"a": NaN}}',
        "[" * 100_000,
    ],
    ids=lambda body: body[:20],
)
def test_a_call_that_cannot_be_read_is_marked_so(body):
    assert parse_tool_calls(f"Let me see. <tool_call>{body}</tool_call>") == ("Let me see.", [MALFORMED])


def test_a_model_without_a_template_is_refused(tokenizer):
    bare = copy.deepcopy(tokenizer)
    bare.chat_template = None
    with pytest.raises(UserError, match=r"generator\.chat_template"):
        chat_format(bare, None, {})
