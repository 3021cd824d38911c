"""A reply to the ids that the policy would sample to give it. It is the reverse of reading."""

import re

from skyrl_verifiers.rollout.chat.choice import THOUGHT
from skyrl_verifiers.rollout.chat.control import ControlTokens
from skyrl_verifiers.rollout.chat.reading import Reply
from skyrl_verifiers.rollout.chat.syntax import LLAMA, TAGS, THINK_TAGS, Syntax
from skyrl_verifiers.rollout.chat.template import REPLIED, TOOL, Template, call_of
from skyrl_verifiers.rollout.chat.tool_calls import as_plain_chat
from skyrl_verifiers.types import Message

THOUGHT_IN_TEXT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


class Writer:
    """`end` is the token that ends a reply without calls."""

    def __init__(self, template: Template, syntax: Syntax, control: ControlTokens, stops: list[int], end: int) -> None:
        self._template, self._syntax, self._control, self._stops, self._end = template, syntax, control, stops, end
        self._begun = template.opening.removeprefix(template.header)
        # A template switches thinking off by closing the thought in the prompt.
        self._thinks = syntax.thinks and syntax.thought["close"] not in self._begun

    def with_thought_apart(self, reply: Reply) -> Reply:
        """Data often has the thought in the text. To a model that writes those very tags, it is its own thought."""
        tagged = self._syntax.thinks and self._syntax.thought == THINK_TAGS and not reply.reasoning
        match = THOUGHT_IN_TEXT.fullmatch(reply.content) if tagged else None
        return Reply(match[2], reply.tool_calls, match[1]) if match else reply

    def sayable(self, reply: Reply) -> Reply:
        """Without the parts for which this model's replies have no place."""
        text = reply.content
        if reply.tool_calls:
            text = "" if self._syntax is LLAMA else text.strip()
        thought = (reply.reasoning or "").strip() if self._thinks else ""
        return Reply(text, reply.tool_calls, thought or None)

    def ids(self, reply: Reply) -> list[int]:
        """Of a reply that is `sayable`, with the token that ends it."""
        syntax, shield = self._syntax, self._control.shield
        text, thought = shield(reply.content, TAGS), shield(reply.reasoning or "")
        calls = [call_of("", number) | {"function": shield(vars(call))} for number, call in enumerate(reply.tool_calls)]
        written, end = "", self._end
        if calls and syntax.own_tools:
            written, end = self._calls(calls, after_text=bool(text) and not syntax.lay_out)
        elif calls:
            text = as_plain_chat([{"role": "assistant", "content": text, "tool_calls": calls}], None)[0]["content"]
        whole = syntax.lay_out(thought, text, written) if syntax.lay_out else self._lead(thought) + text + written
        return [*self._control.encode(whole), end]

    def _calls(self, calls: list[Message], after_text: bool) -> tuple[str, int]:
        """As the template writes them, and the token that ends such a reply."""
        reply = {"role": "assistant", "content": REPLIED if after_text else "", "tool_calls": calls}
        text = self._template.written(reply, [TOOL]).removeprefix(self._template.lead).rpartition(REPLIED)[2]
        ids = self._control.ids
        for token in self._control.pattern.finditer(text):
            if ids[token[0]] in self._stops:
                return text[: token.start()], ids[token[0]]
        # GLM's template closes no reply, and the model ends one with the token that opens a tool's result.
        return text, next((ids[token] for token in reversed(self._syntax.ends) if token in ids), self._end)

    def _lead(self, thought: str) -> str:
        """What comes between the prompt and the text."""
        lead = self._template.lead
        if thought:
            reply = {"role": "assistant", "content": REPLIED, "reasoning_content": THOUGHT}
            lead = self._template.written(reply, None).partition(REPLIED)[0]
            if THOUGHT not in lead:  # Some templates drop every thought.
                lead = f"<think>\n{THOUGHT}\n</think>\n\n"
        if lead.startswith(self._begun):
            lead = lead.removeprefix(self._begun)
        elif self._begun.rstrip().endswith("<think>"):
            lead = lead.partition("<think>")[2].lstrip() if thought else "</think>"
        elif not thought:
            lead = ""
        return lead.replace(THOUGHT, thought)
