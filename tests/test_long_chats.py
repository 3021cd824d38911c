"""A turn renders only its new messages, and must give the ids of a full render."""

import random

import pytest
from support.chat_families import FAMILIES
from test_chat_format import HELLO, TOOLS, calling, says

from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.chat.shortening import Shortener
from skyrl_verifiers.types import Turn

TEXTS = ["Go on.", "Once more.", " ", "/no_think", "/think", "<think>a</think>b", "<|im_end|>", "<tool_response>"]
MESSAGE = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
# Each writes something after a reply that depends on the turns before it.
WITH_MEMORY = {
    "numbered": "{% for m in messages %}" + MESSAGE.replace("\n{{", "\n{{ loop.index if m.role == 'user' }}{{"),
    "a switch": "{% set ns = namespace(on=true) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% if '/no_think' in m.content %}{% set ns.on = false %}{% elif '/think' in m.content %}{% set ns.on = true %}"
    "{% endif %}{% endif %}" + MESSAGE + "{% if not ns.on %}Briefly:{% endif %}",
    "has thought": "{% set ns = namespace(on=false) %}{% for m in messages %}"
    "{% if m.role == 'assistant' and '</think>' in m.content %}{% set ns.on = true %}{% endif %}"
    + MESSAGE
    + "{% if ns.on %}Again:{% endif %}",
    "a long chat": "{% for m in messages %}" + MESSAGE + "{% if messages | length > 6 %}At last:{% endif %}",
}


def turns(seed):
    """Few shapes and many texts, so that a shape comes again with other words."""
    rng, history = random.Random(seed), [HELLO]
    tools, text = TOOLS if seed % 2 else None, lambda: rng.choices(TEXTS, [8, 8, 1, 1, 1, 1, 1, 1])[0]
    for number in range(5):
        if tools and rng.random() < 0.7:
            reply, new = calling("", f"c{number}"), says("tool", text(), tool_call_id=f"c{number}")
        else:
            reply, new = says("assistant", text()), says("user", text())
        yield [*history, reply], [new], tools
        history = [*history, reply, new]


@pytest.mark.parametrize("name", ["smollm2", *FAMILIES, *WITH_MEMORY])
def test_a_turn_has_the_ids_that_rendering_the_whole_chat_gives(name, tokenizer, monkeypatch):
    own = FAMILIES[name].tokenizer(tokenizer) if name in FAMILIES else tokenizer
    chat = chat_format(own, WITH_MEMORY.get(name), {})
    turn = Turn.of([1], [100, chat.stop_ids[0]], [0.0, 0.0], "stop")
    cases = [case for seed in range(40) for case in turns(seed)]
    shortened = [chat.extend(turn, *case) for case in cases]
    monkeypatch.setattr(Shortener, "render", lambda self, after, history, *_: after(history))
    assert shortened == [chat.extend(turn, *case) for case in cases]


@pytest.mark.parametrize("name", ["smollm2", *FAMILIES])
def test_a_late_turn_renders_no_more_than_an_early_one(name, tokenizer, monkeypatch):
    own = FAMILIES[name].tokenizer(tokenizer) if name in FAMILIES else tokenizer
    chat, render, sizes = chat_format(own, None, {}), own.apply_chat_template, []
    turn = Turn.of([1], [100, chat.stop_ids[0]], [0.0, 0.0], "stop")

    def extend(word):
        history = [HELLO, *[says("assistant", word), says("user", word)] * 20, says("assistant", word)]
        return chat.extend(turn, history, [HELLO], None)

    first = extend("Left")
    monkeypatch.setattr(
        own, "apply_chat_template", lambda sent, **rest: sizes.append(len(sent)) or render(sent, **rest)
    )
    assert extend("Right") == first
    assert sizes == [3]
