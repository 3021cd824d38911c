"""A model's Jinja chat template, and what trying it out shows of it."""

import os.path
import re
import secrets
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.chat.arranging import INSTRUCTING, Step, arrangements
from skyrl_verifiers.rollout.chat.tool_calls import Tools
from skyrl_verifiers.rollout.chat.wrapping import unwrapped
from skyrl_verifiers.types import Message

# Text that stands for a message, to see where the template puts it.
MARK = f"m{secrets.token_hex(8)}"
ASKED, REPLIED, PREFILLED = f"{MARK}asked", f"{MARK}replied", f"{MARK}prefilled"
PICTURED = re.compile(rf"({MARK}image[0-9a-f]{{32}})")
NUMBERED = re.compile(rf"{MARK}n\d+n")
QUESTION: Message = {"role": "user", "content": ASKED}
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
TOOL: Message = {
    "type": "function",
    "function": {"name": "look_up", "description": f"{MARK}tool", "parameters": {**PARAMETERS, "required": ["word"]}},
}
THOUGHT_MARKUP = re.compile(r"</?think>|<\|channel>")

Shape = tuple[tuple[str, bool, int], ...]
"""Each message's role, whether it has text, and its number of calls."""
Headers = tuple[str, ...]
"""The texts after which the model may write."""


class UnfitChat(UserError):
    """The chat template cannot show these messages."""


def call_of(word: str, number: int = 0) -> Message:
    return {"id": _call_id(number), "type": "function", "function": {"name": "look_up", "arguments": {"word": word}}}


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, custom: str | None, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._custom = tokenizer, custom
        given = custom or tokenizer.chat_template
        sources = [unwrapped(source) for source in (given.values() if isinstance(given, dict) else [given])]
        self.source = "\n".join(source for source, _ in sources)
        self.use = sources[0][1]
        """How the model was trained, if we saved its template."""
        self.arguments = self.use.arguments | arguments
        self._sources: dict[bool, str] = {}
        self.steps = lru_cache(4096)(self._find_steps)
        opening = self._after_question([], None, prompt=True)
        replied = self._after_question([{"role": "assistant", "content": REPLIED}], None, prompt=False)
        lead, found, self.closing = replied.partition(REPLIED)
        if not found:
            raise UnfitChat("The chat template leaves the assistant's messages out.")
        # SkyRL's own templates write no generation prompt, and the policy would have to write its header itself.
        ignores_prompt = opening == self._after_question([], None, prompt=False) and lead.startswith(opening)
        self.missing = THOUGHT_MARKUP.split(lead.removeprefix(opening))[0].rstrip(" ") if ignores_prompt else ""
        self.opening = opening + self.missing
        """What a prompt ends with, after the user's text."""
        self.header = os.path.commonprefix([THOUGHT_MARKUP.split(self.opening)[0], lead])  # noqa: RUF071 - No paths.
        """The part of `opening` that comes before the reply. The rest begins the reply, as with a think tag."""
        self.lead = lead.removeprefix(self.header)
        """What the template writes between the header and a reply's text."""

    def text(
        self, messages: list[Message], tools: Tools, prompt: bool, shown_from: int, headers: Headers, slot: str = ""
    ) -> str:
        """The messages in an order that the template takes. None from `shown_from` on is left out.

        In a prompt, one of the `headers` follows them all. An image's marker ends up where the template writes `slot`.
        """
        shape = tuple((m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ()))) for m in messages)
        for step in self.steps(shape, bool(tools), prompt, shown_from, headers):
            messages = step(messages)
        markers = [marker for message in messages for marker in PICTURED.findall(message["content"])] if slot else []
        text = self._apply(list(map(_in_parts, messages)) if markers else messages, tools, prompt)
        if markers:
            first, *later = text.split(slot)
            if len(later) != len(markers):
                raise UnfitChat("The chat template leaves an image out. Send it in a message of the user's.")
            text = first + "".join(map(str.__add__, markers, later))
        return text + (self.missing if prompt else "")

    def written(self, reply: Message, tools: Tools) -> str:
        """The reply as the template writes it, from the header on."""
        return self._after_question([reply], tools, prompt=False).removeprefix(self.header)

    def lead_in_history(self) -> str:
        """Like `lead`, for an earlier reply. Many templates give only the last one think tags."""
        later = [{"role": "assistant", "content": REPLIED}, {"role": "user", "content": PREFILLED}]
        try:
            lead = self._after_question(later, None, prompt=True).partition(REPLIED)[0]
        except UnfitChat:
            return self.lead
        return lead.removeprefix(self.header) if lead.startswith(self.header) else ""

    def source_for(self, tools: Tools) -> str:
        """A model may have a second template for chats with tools."""
        if (has_tools := tools is not None) not in self._sources:
            self._sources[has_tools] = unwrapped(self._tokenizer.get_chat_template(self._custom, tools))[0]
        return self._sources[has_tools]

    def shows_tools(self) -> bool:
        """Whether the template lists tools and writes calls."""
        reply = {"role": "assistant", "content": "", "tool_calls": [call_of(REPLIED)]}
        try:
            text = self._apply([QUESTION, reply], [TOOL], prompt=False)
        except UnfitChat:
            return False
        return TOOL["function"]["description"] in text and REPLIED in text

    def has_developer_role(self) -> bool:
        """Not if the template only repeats whatever role it is given, or takes this one for the system's."""
        if not re.search(r"""['"]developer['"]""", self.source):
            return False
        try:
            texts = {self._apply([{"role": role, "content": REPLIED}, QUESTION], None, True) for role in INSTRUCTING}
        except UnfitChat:
            return False
        return len(texts) > 1

    def _after_question(self, replies: list[Message], tools: Tools, prompt: bool) -> str:
        _, found, after = self._apply([QUESTION, *replies], tools, prompt).rpartition(ASKED)
        if not found:
            raise UnfitChat("The chat template leaves the user's messages out.")
        return after

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            render: Callable[..., Any] = self._tokenizer.apply_chat_template  # It gives text unless it tokenises.
            return render(
                messages,
                tools=tools,
                chat_template=self.source_for(tools),
                add_generation_prompt=prompt,
                tokenize=False,
                **self.arguments,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UnfitChat(f"The chat template fails on the messages or the tools ({error}).") from error

    def _find_steps(
        self, shape: Shape, has_tools: bool, prompt: bool, shown_from: int, headers: Headers
    ) -> tuple[Step, ...]:
        messages = _marked(shape)
        needed = set(NUMBERED.findall(str(messages[shown_from:])))
        causes = []
        for steps, arranged in arrangements(messages):
            try:
                text = self._apply(arranged, [TOOL] if has_tools else None, prompt)
            except UnfitChat as error:
                causes.append(str(error))
                continue
            end = NUMBERED.split(text)[-1] + self.missing
            if not needed <= set(NUMBERED.findall(text)):
                causes.append("The chat template leaves a message out.")
            elif prompt and headers and not any(header in end for header in headers):
                causes.append("The chat template opens no turn for the reply.")
            else:
                return steps
        roles = ", ".join(role for role, _, _ in shape[-8:])
        raise UnfitChat(
            f"{causes[0]} The last roles are: {roles}. "
            "Change the environment's messages, or set generator.chat_template."
        )


def _in_parts(message: Message) -> Message:
    if len(pieces := PICTURED.split(message["content"])) == 1:
        return message
    parts = [{"type": "image"} if place % 2 else {"type": "text", "text": text} for place, text in enumerate(pieces)]
    return {**message, "content": [part for part in parts if part.get("text") != ""]}


def _marked(shape: Shape) -> list[Message]:
    """A chat of that shape, in which every text and call can be told from the others."""
    messages, calls, results = [], 0, 0
    for index, (role, has_text, count) in enumerate(shape):
        message: Message = {"role": role, "content": f"{MARK}n{index}n" if has_text else ""}
        if count:
            numbers = range(calls, calls + count)
            message["tool_calls"] = [call_of(f"{MARK}n{len(shape) + number}n", number) for number in numbers]
            results, calls = calls, calls + count
        if role == "tool":
            message |= {"tool_call_id": _call_id(results), "name": "look_up"}
            results += 1
        messages.append(message)
    return messages


def _call_id(number: int) -> str:
    return f"c{number:08d}"  # Mistral's templates take nine characters only.
