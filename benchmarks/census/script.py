"""What the scripted policy and the scripted judge say. Our side and the reference hear the same."""

import json
from dataclasses import dataclass, field
from typing import Any

# After this many replies, both sides are told that the context is full.
MAX_TURNS = 12

Reply = str | dict[str, Any]
"""Text, or a call with the keys `tool` and `arguments`."""


@dataclass(frozen=True)
class Script:
    replies: list[Reply | list[Reply]] = field(default_factory=lambda: ["<answer>1</answer>", "I do not know."])
    """One for each episode of a group. A list has one for each turn, and its last repeats."""
    verdicts: list[str] = field(default_factory=lambda: ["yes", "no"])

    def __post_init__(self) -> None:
        turns = [reply for episode in range(len(self.replies)) for reply in self._turns(episode)]
        if not turns or not all(isinstance(reply, str) or "tool" in reply for reply in turns):
            raise ValueError("each reply must be text or a tool call")
        if not self.verdicts or not all(isinstance(verdict, str) for verdict in self.verdicts):
            raise ValueError("each verdict must be text, so put yes and no in quotes")

    def reply(self, episode: int, turn: int) -> Reply:
        """Both count from 0, and the episodes take the replies in turn."""
        turns = self._turns(episode % len(self.replies))
        return turns[min(turn, len(turns) - 1)]

    def verdict(self, messages: Any) -> str:
        """The first verdict if the judge is shown something that only the first episode says, else the last."""
        others = {text for episode in range(1, len(self.replies)) for text in self._said(episode)}
        shown = "\n".join(texts(messages))
        return self.verdicts[0 if any(text in shown for text in self._said(0) - others) else -1]

    def _turns(self, episode: int) -> list[Reply]:
        replies = self.replies[episode]
        return replies if isinstance(replies, list) else [replies]

    def _said(self, episode: int) -> set[str]:
        """Its text, or failing any, the arguments of its calls."""
        turns = self._turns(episode)
        said = [reply for reply in turns if isinstance(reply, str)] or [call.get("arguments") for call in turns]
        return {text.strip() for text in texts(said)} - {""}


def as_text(reply: Reply) -> str:
    """What a model would write for it."""
    if isinstance(reply, str):
        return reply
    return f"<tool_call>\n{json.dumps({'name': reply['tool'], 'arguments': reply.get('arguments', {})})}\n</tool_call>"


def texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts(item)]
    return [value] if isinstance(value, str) else []
