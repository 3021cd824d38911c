"""How each family of models writes its thoughts and tool calls, as fields of transformers' response templates."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Field = dict[str, Any]

# Models write these inside a reply, as one token or spelt out. None of them opens a turn.
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

THINK_TAGS: Field = {"open": "<think>", "close": "</think>"}
CALL_TAGS: Field = {"open": "<tool_call>", "close": "</tool_call>"}
NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
JSON_CALL: Field = {"content": "json", "transform": {"function": "{content}"}}


@dataclass(frozen=True)
class Syntax:
    call: Field = field(default_factory=lambda: CALL_TAGS)
    """Where a call begins and ends."""
    function: Field = field(default_factory=lambda: JSON_CALL)
    """The name and the arguments within it."""
    mend: Callable[[str], str] = str
    """Rewrites what `function` could not read of a call."""
    mend_prompt: Callable[[str], str] = str
    """Rewrites what the template gets wrong."""
    thought: Field = field(default_factory=lambda: THINK_TAGS)
    said: Field | None = None
    """Where the text for the user is, if that too is marked."""
    thinks: bool = False
    """Thoughts are passed on as reasoning. Otherwise they are part of the text."""
    own_tools: bool = True
    """The template shows tools, calls and results. Otherwise they are spelt out in ordinary messages."""
    markup: tuple[str, ...] = ()
    """The tokens that give a reply its structure, in place of tags. Spelt out, they are text."""
    ends: tuple[str, ...] = ()
    """Tokens that end a reply, besides the one with which the template closes it."""
    resumes_after: str | None = None
    """What a prompt ends with when a reply goes on after a tool's result, with no new header."""
    lay_out: Callable[[str, str, str], str] | None = None
    """Joins a reply's thought, text and calls, where the template does not write them all as the model does."""


def _tagged_arguments(name: str, argument: str, end: str) -> Field:
    """Only a call that is nothing but its name and whole arguments is read. White space in a value is kept."""
    unnamed = argument.replace("?P<key>", "").replace("?P<value>", "")
    return {
        "open_pattern": rf"\A\s*{name}(?=(?>\s*{unnamed})*\s*{end}\s*\Z)",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": NAMED,
    }


QWEN_XML = Syntax(
    function=_tagged_arguments(
        r"<function=(?P<name>[^>\n]+)>", r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>", "</function>"
    )
)
GLM = Syntax(
    function=_tagged_arguments(
        r"(?P<name>[^<\s]+)", r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>", ""
    ),
    thinks=True,
    ends=("<|user|>", "<|observation|>"),
)
# A call is the whole reply. An answer that merely is JSON has no parameters.
LLAMA = Syntax(
    call={
        "open_pattern": r'\A\s*(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
    },
    ends=("<|eom_id|>",),
)
_START = r"(?:<\|start\|>assistant)?"


def _in_channels(thought: str, text: str, calls: str) -> str:
    parts = [f"<|channel|>analysis<|message|>{thought}"] if thought else []
    if calls:
        parts += [f"<|channel|>commentary<|message|>{text}", calls] if text else [calls]
    else:
        parts.append(f"<|channel|>final<|message|>{text}")
    return "<|end|><|start|>assistant".join(parts)


HARMONY = Syntax(
    # The recipient comes before the channel or after it.
    call={"open_pattern": r"(?:\A|<\|start\|>assistant)\s*(?=(?:<\|channel\|>\w+\s+)?to=)"},
    function={
        "open_pattern": r"\A(?:<\|channel\|>\w+\s+)?to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>",
        "content": "json",
        "transform": NAMED,
    },
    thought={"open_pattern": rf"{_START}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
    said={
        "open_pattern": rf"{_START}<\|channel\|>(?:final|commentary)(?:\s*<\|constrain\|>\w+)?<\|message\|>",
        "close": "<|end|>",
    },
    thinks=True,
    markup=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    ends=("<|call|>",),
    lay_out=_in_channels,
)
# Strings are matched only so that they are passed over.
_BARE = re.compile(
    r'<\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])(?P<key>[^{}\[\],:"]+):|(?<=[:,\[\s])(?P<none>None)\b', re.DOTALL
)


def _quote_bare_words(call: str) -> str:
    """Gemma 4's template writes any key without quotes, and null as None."""
    return _BARE.sub(
        lambda bare: f'"{bare["key"].strip()}":' if bare["key"] else "null" if bare["none"] else bare[0], call
    )


_CLOSED_EARLY = re.compile(
    r"(?P<start><\|turn>model\n|<tool_response\|>)(?P<text>(?:(?!<\|turn>|<tool_response\|>).)*?)<turn\|>\n"
    r"(?P<thought><\|channel>(?:(?!<channel\|>).)*<channel\|>)?(?=<\|tool_call>)",
    re.DOTALL,
)


def _keep_turn_open(prompt: str) -> str:
    """Gemma 4's template closes the turn after a text, and opens none for a call that follows."""
    return _CLOSED_EARLY.sub(r"\g<start>\g<thought>\g<text>", prompt)


def _thought_first(thought: str, text: str, calls: str) -> str:
    return (f"<|channel>thought\n{thought}\n<channel|>" if thought else "") + text + calls


GEMMA_4 = Syntax(
    call={"open": "<|tool_call>", "close": "<tool_call|>"},
    function={
        "open_pattern": r"\Acall:(?P<name>[^{\s]+)",
        "content": "json",
        "content_args": {"string_delims": [['<|"|>', '<|"|>']]},
        "transform": NAMED,
    },
    mend=_quote_bare_words,
    mend_prompt=_keep_turn_open,
    thought={"open": "<|channel>thought\n", "close": "<channel|>"},
    thinks=True,
    markup=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ends=("<|tool_response>",),
    resumes_after="<tool_response|>",
    lay_out=_thought_first,
)

# The values of rollout.renderer. A run stores its name, so a name must keep its meaning.
SYNTAXES = {
    "plain": Syntax(own_tools=False),
    "plain-think": Syntax(own_tools=False, thinks=True),
    "qwen2.5": Syntax(),
    "qwen3": Syntax(thinks=True),
    "qwen3-coder": QWEN_XML,
    "qwen3.5": replace(QWEN_XML, thinks=True),
    "glm": GLM,
    "llama-3": LLAMA,
    "gpt-oss": HARMONY,
    "gemma4": GEMMA_4,
}
