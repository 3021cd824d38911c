"""Messages to token ids, and sampled ids to a reply. Sampled text is never tokenised again."""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import IMAGES, Image, pieces, with_images
from skyrl_verifiers.rollout.chat.choice import AUTO, closing_id, end_ids, syntax_name
from skyrl_verifiers.rollout.chat.control import ControlTokens
from skyrl_verifiers.rollout.chat.plain import PlainText
from skyrl_verifiers.rollout.chat.reading import Reader, Reply
from skyrl_verifiers.rollout.chat.shortening import Shortener
from skyrl_verifiers.rollout.chat.syntax import SYNTAXES, TAGS, THINK_TAGS
from skyrl_verifiers.rollout.chat.template import MARK, PICTURED, PREFILLED, REPLIED, Template, UnfitChat
from skyrl_verifiers.rollout.chat.tool_calls import ToolCall, Tools, as_plain_chat, with_parsed_arguments
from skyrl_verifiers.rollout.chat.vision import Vision, blindness
from skyrl_verifiers.rollout.chat.writing import Writer
from skyrl_verifiers.types import Message, Turn

__all__ = ["OWN_REPLY", "ChatFormat", "Reply", "Tools", "UnfitChat", "chat_format"]

RESULT_TAGS = ("<tool_response>", "</tool_response>")
# A system message may tell the model which tags to write, as templates do, and an example reply may use them.
MAY_USE_TAGS = ("system", "developer", "assistant")
OWN_REPLY = "own_reply"
"""A field that marks a message as the policy's. A template may drop the thought of such a message, and of no other."""
# The samples of a task begin alike, and arrive at about the same time.
RECENT_PROMPTS = 16
OPENS, CLOSES = f"{MARK}opens", f"{MARK}closes"
# What a template writes before a reply in which it finds no thought.
NO_THOUGHT = re.compile(rf"(?:<think>\s*|(?<=\|>))</think>\s*(?={OPENS})")


def chat_format(
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
    template_kwargs: dict[str, Any],
    renderer: str = AUTO,
    vision: Vision | None = None,
) -> "ChatFormat":
    """`template` takes the place of the tokenizer's own, and `renderer` is the value of `rollout.renderer`."""
    if template is None and not tokenizer.chat_template:
        bare = BaseModelFormat(tokenizer, template_kwargs)
        if renderer != AUTO:
            bare.require_template()
        return bare
    try:
        return ChatFormat(tokenizer, Template(tokenizer, template, template_kwargs), renderer, vision)
    except UnfitChat as error:
        raise UserError(f"{error} That was a plain chat. Fix generator.chat_template.") from error


class ChatFormat:
    """The model's own template writes every prompt, and the syntax that fits the template reads every reply."""

    vision: Vision | None = None

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: Template, renderer: str, vision: Vision | None = None
    ) -> None:
        self.tokenizer, self.arguments, self._template, self.vision = tokenizer, template.arguments, template, vision
        placeholders = [vision.family.placeholder] if vision else []
        self._control = control = ControlTokens(tokenizer, template.source, (*TAGS, *RESULT_TAGS, *placeholders))
        self.name = syntax_name(template, renderer)
        self._syntax = syntax = SYNTAXES[self.name]
        self._reader = Reader(syntax)
        self.stop_ids = end_ids(tokenizer, template, control, syntax)
        self._closing_id = closing_id(template, control)
        # In its history, gpt-oss closes a reply with a token that does not stop one.
        self._closers = {*self.stop_ids, control.ids.get(syntax.said["close"]) if syntax.said else None}
        # Special tokens are left out of a reply's text, as by vLLM, except those that give it its structure.
        kept = {*TAGS, *syntax.markup}
        self._hidden = {
            number for number, token in control.tokens.items() if token.special and token.content not in kept
        }
        header_start = max((match.start() for match in control.pattern.finditer(template.header)), default=0)
        self._headers = tuple(filter(None, (template.header[header_start:].strip(), syntax.resumes_after)))
        self._shortener = Shortener(template.source)
        self._encode_whole = lru_cache(RECENT_PROMPTS)(control.encode)
        self._has_developer = template.has_developer_role()

    @property
    def template(self) -> Template:
        return self._template

    @property
    def headers(self) -> tuple[str, ...]:
        return self._headers

    @cached_property
    def plain(self) -> PlainText:
        return PlainText(self.tokenizer, self._control)

    def require_template(self) -> None:
        """Raises if chats cannot be written."""

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        """The prompt for the assistant's next turn. If the last message is the assistant's, it is to be continued."""
        return self._encoded(self._prompt(messages, tools, 0), messages, self._encode_whole)

    def extend(self, turn: Turn, history: list[Message], new: list[Message], tools: Tools) -> list[int] | None:
        """The same, but starting with the ids of `turn`, whose reply ends `history`. None if that cannot be done."""
        follows = new[0]["role"] if new else None
        if follows == "assistant":
            return None
        # Rendering with a marker in place of the reply shows what the template puts after it.
        calls = history[-1].get("tool_calls") if self._syntax.own_tools and follows == "tool" else None
        rest = [_stand_in(calls), *new]

        def after_reply(earlier: list[Message]) -> str | None:
            _, found, text = self._prompt(earlier + rest, tools, len(earlier) + 1).rpartition(REPLIED)
            return text if found else None

        if (after := self._shortener.render(after_reply, history[:-1], rest, bool(tools))) is None:
            return None
        joint = self._encoded(after, new, self._control.encode)
        # The rest of a call, or a space, can lie between the marker and the token that closes the turn.
        near = joint if calls else joint[:2]
        close = next((index for index, token in enumerate(near) if token in self._closers), None)
        if calls and close is None:
            return None
        end = turn.token_ids[-1] if turn.token_ids and turn.token_ids[-1] in self.stop_ids else None
        if close is not None and end is not None and (self._closing_id is not None or joint[close] == end):
            joint = joint[close + 1 :]  # The policy closed its turn itself.
        elif calls:
            joint = joint[close:]
        return turn.prompt_ids + turn.token_ids + joint

    def parse(self, turn: Turn, tools: Tools) -> Reply:
        """What was sampled. Without tools, nothing in it is a call."""
        ids = [token for token in self.without_end(turn.token_ids) if token not in self._hidden]
        if not (tools or self._syntax.thinks):
            return Reply(self._control.decode(ids))
        if not self._syntax.markup:
            return self._reader.read(self._begun(turn.prompt_ids), self._control.decode(ids), tools)
        reply = self._reader.read(self._begun(turn.prompt_ids), self._control.decode_shielded(ids), tools)
        unshield = self._control.unshield
        calls = [ToolCall(unshield(call.name), unshield(call.arguments)) for call in reply.tool_calls]
        return Reply(unshield(reply.content), calls, unshield(reply.reasoning))

    def without_end(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    @cached_property
    def writer(self) -> Writer:
        end = self._closing_id
        if end is None:  # Then a reply ends with the token that opens the user's turn.
            after = self.render([{"role": role, "content": REPLIED} for role in ("user", "assistant", "user")], None)
            end = next((token for token in reversed(after) if token in self.stop_ids), self.stop_ids[0])
        return Writer(self._template, self._syntax, self._control, self.stop_ids, end)

    def _encoded(self, text: str, messages: list[Message], encode: Callable[[str], list[int]]) -> list[int]:
        known = {_marker(image): image for message in messages for image in message.get(IMAGES, ())}
        if not (known and self.vision):
            return list(encode(text))
        vision, images = self.vision, [known[marker] for marker in PICTURED.findall(text)]
        ids = encode(PICTURED.sub(lambda marker: vision.text(known[marker[0]]), text))
        return with_images(ids, self._control.ids[vision.family.placeholder], images)

    def _prompt(self, messages: list[Message], tools: Tools, shown_from: int) -> str:
        messages, tools = list(map(self._shielded, with_parsed_arguments(messages))), self._control.shield(tools)
        if tools and self._syntax.markup:  # These templates print a description without asking if there is one.
            tools = list(map(_described, tools))
        last = messages[-1]
        if last["role"] != "assistant" or shown_from == len(messages):  # With nothing new, the policy speaks again.
            return self._text(messages, tools, True, shown_from)
        if last.get("tool_calls"):
            raise UnfitChat("The last message holds the assistant's tool calls. Send their results after it.")
        if len(messages) == 1:
            raise UnfitChat("The only message is the assistant's. Send the user's before it.")
        prefill = last["content"]
        if not prefill or (self._syntax.thought == THINK_TAGS and prefill.lstrip().startswith("<think>")):
            text = self._text(messages[:-1], tools, True, shown_from)
            opened = prefill and text.rstrip().endswith("<think>")
            return (text.rstrip().removesuffix("<think>") if opened else text) + prefill
        # Templates trim a message, and a prefill's last space matters.
        text = self._text([*messages[:-1], {**last, "content": PREFILLED}], tools, False, shown_from)
        return text.rpartition(PREFILLED)[0] + prefill

    def _text(self, messages: list[Message], tools: Tools, prompt: bool, shown_from: int) -> str:
        text = self._arranged(list(map(_with_thought_hidden, messages)), tools, prompt, shown_from)
        if OPENS in text:
            text = NO_THOUGHT.sub("", text).replace(OPENS, "<think>")
        return self._syntax.mend_prompt(text.replace(CLOSES, "</think>"))

    def _arranged(self, messages: list[Message], tools: Tools, prompt: bool, shown_from: int) -> str:
        slot = self.vision.family.slot if self.vision else ""
        if self._syntax.own_tools or not (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)):
            return self._template.text(messages, tools, prompt, shown_from, self._headers, slot)
        plain = as_plain_chat(messages, tools)
        shown = len(as_plain_chat(messages[shown_from:], None)) if shown_from else len(plain)
        return self._template.text(plain, None, prompt, len(plain) - shown, self._headers, slot)

    def _shielded(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._has_developer:
            message = {**message, "role": "system"}
        if IMAGES in message:
            if not self.vision:
                raise blindness(self.tokenizer.name_or_path)
            text = "".join(piece if isinstance(piece, str) else _marker(piece) for piece in pieces(message))
            message = {name: value for name, value in message.items() if name != IMAGES} | {"content": text}
        if len(message) == 2 and not self._control.pattern.search(message["content"]):
            return message  # Most are like this, and each comes again with every later turn.
        if message.get("tool_calls") and message.get("reasoning_content") and not message["content"].strip():
            message = {**message, "content": "", "thinking": message["reasoning_content"]}  # The name in gpt-oss.
        tags = TAGS if message["role"] in MAY_USE_TAGS else ()
        return {key: self._control.shield(value, tags if key == "content" else ()) for key, value in message.items()}

    def _begun(self, prompt_ids: list[int]) -> str:
        """What the prompt holds of the reply: a think tag of the template's, or a prefill."""
        for count in (32, 1024, len(prompt_ids)):
            text = self._control.decode(prompt_ids[-count:])
            ends = [text.rindex(header) + len(header) for header in self._headers if header in text]
            if ends:
                return text[max(ends) :]
        return ""


class BaseModelFormat(ChatFormat):
    """Of a model with no template. It serves plain text, and refuses a chat."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any]) -> None:
        self.tokenizer, self.arguments, self.name = tokenizer, arguments, AUTO
        self._control = ControlTokens(tokenizer, "", (*TAGS, *RESULT_TAGS))
        self.stop_ids = self.plain.stop_ids

    def require_template(self) -> NoReturn:
        raise UserError(
            f"{self.tokenizer.name_or_path} has no chat template. Choose an instruction-tuned model, or set "
            "generator.chat_template.source=file and generator.chat_template.name_or_path=FILE."
        )

    def render(self, messages: list[Message], tools: Tools) -> NoReturn:
        self.require_template()


def _marker(image: Image) -> str:
    return f"{MARK}image{image.digest}"


def _with_thought_hidden(message: Message) -> Message:
    if message["role"] != "assistant" or OWN_REPLY in message or "think>" not in message["content"]:
        return message
    return {**message, "content": message["content"].replace("<think>", OPENS).replace("</think>", CLOSES)}


def _described(tool: Message) -> Message:
    match tool:
        case {"function": dict(function)} if not function.get("description"):
            return {**tool, "function": {**function, "description": ""}}
    return tool


def _stand_in(calls: list[Message] | None) -> Message:
    """A reply with a marker at its end. Some templates take a result's name and place from the call."""
    if not calls:
        return {"role": "assistant", "content": REPLIED}
    marked = [{**call, "function": {**call["function"], "arguments": {"word": REPLIED}}} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": marked}
