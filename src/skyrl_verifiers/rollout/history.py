"""Tell which earlier model call a request's messages go on from."""

import json
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.rollout.chat.format import Tools
from skyrl_verifiers.types import Branch, Message, Turn
from skyrl_verifiers.worker.tasks import BETWEEN_MESSAGES


@dataclass(frozen=True)
class AnsweredCall:
    number: int
    conversation: str
    tools: Tools
    messages: list[Message]
    """The request's messages and then the reply. A reply that continued a message is joined to it."""
    reply: Message
    """As the environment got it."""
    prefill: Message | None
    """The message that the reply continued."""
    finish_reason: str
    reply_tokens: int
    turn: Turn | None
    plain: bool = False
    """Whether it came to the completions API."""


def previous_call(messages: list[Message], tools: Tools, earlier: list[AnsweredCall]) -> AnsweredCall | None:
    """The newest call whose conversation the messages hold unchanged."""
    for call in reversed(earlier):
        if call.tools != tools or len(call.messages) > len(messages):
            continue
        # Usually only the last reply comes back changed, and lists are compared far faster than pairs of messages.
        known = call.messages[:-1]
        start = len(known) if known == messages[: len(known)] else 0
        if all(map(same_message, call.messages[start:], messages[start:])):
            return call
    return None


def branches(calls: list[AnsweredCall]) -> list[Branch]:
    """The conversations that no later call goes on from. Each reply counts in one of them."""
    found: list[Branch] = []
    for call in reversed(calls):
        branch = next((one for one in found if previous_call(one.messages, one.tools, [call])), None)
        if branch is None:
            found.append(branch := Branch(call.messages, call.tools, [], call.plain))
        if call.finish_reason == "stop" and (place := len(call.messages) - 1) not in branch.replies:
            branch.replies.insert(0, place)
    return found[::-1]


def as_messages(text: str, earlier: list[AnsweredCall]) -> list[Message]:
    """A plain prompt as a conversation: that of the newest call which it goes on from, and then the rest of it."""
    for call in reversed(earlier):
        if (end := _end_of(call.messages, text)) is not None:
            return [*call.messages, {"role": "user", "content": text[end:]}]
    return [{"role": "user", "content": text}]


def _end_of(messages: list[Message], text: str) -> int | None:
    """Verifiers sets a reply apart from its prompt, and environments strip replies. That is no change."""
    end = 0
    for message in messages:
        forms = [content := message["content"]]
        if message["role"] == "assistant":
            forms += [BETWEEN_MESSAGES + content, content.strip() or content]
        if (found := next((form for form in forms if text.startswith(form, end)), None)) is None:
            return None
        end += len(found)
    return end


def with_prefills_joined(messages: list[Message], earlier: list[AnsweredCall]) -> list[Message]:
    """Verifiers keeps a prefill and the reply that continued it as two messages. The model wrote them as one turn."""
    for call, prefill in [(call, call.prefill) for call in earlier if call.prefill]:
        place = len(call.messages) - 1
        pair = messages[place : place + 2]
        if len(pair) == 2 and all(map(same_message, (prefill, call.reply), pair)):
            messages = [*messages[:place], call.messages[-1], *messages[place + 2 :]]
    return messages


def same_message(ours: Message, theirs: Message) -> bool:
    """Verifiers strips replies, drops their reasoning and rewrites the JSON of their tool calls. That is no change."""
    if ours["role"] != "assistant" or theirs["role"] != "assistant":
        return (ours["role"], ours["content"]) == (theirs["role"], theirs["content"])
    our_calls, their_calls = ours.get("tool_calls", []), theirs.get("tool_calls", [])
    same_calls = our_calls == their_calls or list(map(_meaning, our_calls)) == list(map(_meaning, their_calls))
    return same_calls and ours["content"].strip() == theirs["content"].strip()


def _meaning(call: Message) -> tuple[Any, Any, Any]:
    function = call.get("function", {})
    try:
        arguments = json.loads(function.get("arguments"))
    except (TypeError, ValueError):
        arguments = function.get("arguments")
    return call.get("id"), function.get("name"), arguments
