"""Messages to token ids, and sampled ids to a reply. Sampled text is never tokenised again."""

import secrets
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from jinja2 import TemplateError
from renderers import AutoRendererConfig, ToolCallParseStatus, create_renderer
from renderers.base import MODEL_RENDERER_MAP

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout import tool_calls
from skyrl_verifiers.rollout.records import Message, Turn
from skyrl_verifiers.rollout.tool_calls import ToolCall

Tools = list[Message] | None


class UnfitChat(UserError):
    """The chat template cannot show these messages."""


@dataclass(frozen=True)
class Reply:
    content: str
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    reasoning_ended: bool = True

    def for_classic(self) -> "Reply":
        """Classic parsers look for the think tags in the text, and classic clients take no text for an outage."""
        content = self.content
        if self.reasoning is not None:
            content = f"<think>{self.reasoning}{'</think>' if self.reasoning_ended else ''}{content}"
        return Reply(content or " ", self.tool_calls)


class ChatFormat(Protocol):
    stop_ids: list[int]

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        """The prompt for the assistant's next turn."""

    def extend(self, turn: Turn, history: list[Message], new: list[Message], tools: Tools) -> list[int] | None:
        """The same, but starting with the ids of `turn`, whose reply ends `history`. None if that cannot be done."""

    def parse(self, turn: Turn, tools: Tools) -> Reply: ...


def chat_format(tokenizer: Any, template: str | None, template_kwargs: dict[str, Any]) -> ChatFormat:
    """The `renderers` library's own format for the model if it has one, unless the user gave a template."""
    if template is None and not tokenizer.chat_template:
        raise UserError(
            f"{tokenizer.name_or_path} has no chat template. Choose an instruction-tuned model, or set "
            "generator.chat_template.source=file and generator.chat_template.name_or_path=FILE."
        )
    try:
        general = TemplateFormat(tokenizer, template, template_kwargs)
    except TemplateError as error:
        raise UserError(f"The chat template fails on a plain chat ({error}). Fix generator.chat_template.") from error
    if template is not None or tokenizer.name_or_path not in MODEL_RENDERER_MAP:
        return general
    try:
        config = AutoRendererConfig(thinking_retention="all")
        return RendererFormat(create_renderer(tokenizer, config, chat_template_kwargs=template_kwargs), general)
    except ValueError:  # The renderer does not know these template arguments, but the template itself may.
        return general


class TemplateFormat:
    """Any model's Jinja chat template."""

    def __init__(self, tokenizer: Any, template: str | None, template_kwargs: dict[str, Any]) -> None:
        self._tokenizer, self._template, self._template_kwargs = tokenizer, template, template_kwargs
        self._marker = f"reply{secrets.token_hex(8)}"
        self.stop_ids = sorted({end for end in (tokenizer.eos_token_id, self._end_of_turn()) if end is not None})

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        return self._encode(self._text(messages, tools))

    def extend(self, turn: Turn, history: list[Message], new: list[Message], tools: Tools) -> list[int] | None:
        # Rendering with a marker in place of the reply shows what the template puts after it.
        marked = [*history[:-1], {"role": "assistant", "content": self._marker}, *new]
        _, found, after = self._text(marked, tools).partition(self._marker)
        if not found:
            return None
        joint = self._encode(after)
        if turn.token_ids and turn.token_ids[-1] in self.stop_ids:
            # The policy closed its turn itself, so the template's close is not added again.
            close = next((index for index, token in enumerate(joint[:2]) if token in self.stop_ids), -1)
            joint = joint[close + 1 :]
        return turn.prompt_ids + turn.token_ids + joint

    def parse(self, turn: Turn, tools: Tools) -> Reply:
        ids = turn.token_ids[:-1] if turn.token_ids and turn.token_ids[-1] in self.stop_ids else turn.token_ids
        text = self._tokenizer.decode([token for token in ids if token not in self._hidden_ids])
        return Reply(*tool_calls.parse_tool_calls(text)) if tools else Reply(text)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, messages: list[Message], tools: Tools) -> str:
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            if self._knows_tools:
                return self._apply(tool_calls.with_parsed_arguments(messages), tools)
            return self._apply(tool_calls.as_plain_chat(messages, tools))
        return self._apply(messages)

    def _apply(self, messages: list[Message], tools: Tools = None, prompt: bool = True) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self._template,
            add_generation_prompt=prompt,
            tokenize=False,
            **self._template_kwargs,
        )

    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply. It need not be the tokenizer's EOS."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": self._marker}]
        closing = self._encode(self._apply(chat, prompt=False).partition(self._marker)[2].lstrip())
        return closing[0] if closing and closing[0] in self._tokenizer.added_tokens_decoder else None

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        """Special tokens are left out of a reply's text, as by vLLM, except those that environments parse."""
        kept = (tool_calls.OPEN, tool_calls.CLOSE, "<think>", "</think>")
        added = self._tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special and token.content not in kept)

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template lists tools, and writes calls in the form that we can read back."""
        call = ToolCall("lookup", {"word": "x"})
        function = {"name": call.name, "description": self._marker, "parameters": {"type": "object", "properties": {}}}
        chat: list[Message] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": vars(call)}]},
        ]
        try:
            text = self._apply(chat, [{"type": "function", "function": function}], prompt=False)
        except (TemplateError, TypeError):
            return False
        return self._marker in text and call in tool_calls.parse_tool_calls(text)[1]


class RendererFormat:
    """A model that the `renderers` library knows, with its own syntax for reasoning and tool calls."""

    def __init__(self, renderer: Any, general: TemplateFormat) -> None:
        self._renderer, self._general = renderer, general
        self.stop_ids: list[int] = sorted(renderer.get_stop_token_ids())

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        return self._renderer.render_ids(messages, tools=tools, add_generation_prompt=True)

    def extend(self, turn: Turn, history: list[Message], new: list[Message], tools: Tools) -> list[int] | None:
        earlier = turn.prompt_ids + turn.token_ids
        bridged = self._renderer.bridge_to_next_turn(turn.prompt_ids, turn.token_ids, new, tools=tools)
        if bridged is not None and bridged.token_ids[: len(earlier)] == earlier:
            return bridged.token_ids
        # Renderers decline after a reply that ends in mid-thought. A slip of the policy must not fork the episode.
        return self._general.extend(turn, history, new, tools)

    def parse(self, turn: Turn, tools: Tools) -> Reply:
        parsed = self._renderer.parse_response(turn.token_ids, tools=tools, prompt_ids=turn.prompt_ids)
        readable = (ToolCallParseStatus.OK, ToolCallParseStatus.UNKNOWN_TOOL)
        calls = [
            tool_calls.as_tool_call(call.name, call.arguments or {})
            if call.status in readable
            else tool_calls.MALFORMED
            for call in parsed.tool_calls
        ]
        return Reply(
            parsed.content, calls if tools else [], parsed.reasoning_content, parsed.reasoning_complete is not False
        )
