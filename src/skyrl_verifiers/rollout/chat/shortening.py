"""What a template writes after a reply seldom depends on the turns before it. Then they need not be rendered again."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache

from jinja2 import Environment

from skyrl_verifiers.images import IMAGES
from skyrl_verifiers.rollout.chat.template import UnfitChat
from skyrl_verifiers.types import Message

NAMES = {"role", "system", "developer", "user", "assistant", "model", "tool", "content", "type", "text", "name", "id"}

After = Callable[[list[Message]], str | None]
"""Given a history, it renders what follows the next reply."""


class Shortener:
    """A template may count messages, or look for a phrase such as `/no_think` in them.

    So each shape of history is first rendered both ways, and one that holds a phrase of the template's is kept whole.
    """

    def __init__(self, source: str) -> None:
        self._phrases = _phrases(source)
        self._verdicts: Callable[[Hashable], list[bool]] = lru_cache(4096)(lambda shape: [])

    def render(self, after: After, history: list[Message], rest: list[Message], has_tools: bool) -> str | None:
        """The result of `after(history)`. `rest` is the reply and the messages that `after` adds."""
        first = next((place for place, message in enumerate(history) if message["role"] == "assistant"), len(history))
        opening, middle = history[:first], history[first:]
        said = "".join([message["content"] for message in middle if message["role"] != "assistant"])
        if not middle or any(phrase in said for phrase in self._phrases):
            return after(history)
        if any(IMAGES in message for message in rest):  # A template may number them.
            return after(history)
        replied = "".join([message["content"] for message in middle if message["role"] == "assistant"])
        shape = tuple(map(_shape, history + rest)), len(history), has_tools
        verdict = self._verdicts((shape, tuple(phrase for phrase in self._phrases if phrase in replied)))
        if verdict == [True]:
            return after(opening)
        whole = after(history)
        if not verdict:
            verdict.append(False)
            with suppress(UnfitChat):
                verdict[0] = after(opening) == whole
        return whole


def _shape(message: Message) -> Hashable:
    text = message["content"]
    plain = message["role"], not text or text.isspace()
    return plain if len(message) == 2 else (*plain, *message, len(message.get("tool_calls", ())))


def _phrases(source: str) -> list[str]:
    """Its strings, but for the names of roles and fields, and for punctuation."""
    strings = {token.value for token in Environment().lexer.tokenize(source) if token.type == "string"}
    return sorted(text for text in strings - NAMES if any(map(str.isalnum, text)))
