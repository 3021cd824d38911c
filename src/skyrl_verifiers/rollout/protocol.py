"""OpenAI's chat completions, as far as the gateway speaks them."""

import json
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.rollout.chat_format import Reply, Tools
from skyrl_verifiers.rollout.records import Message
from skyrl_verifiers.worker.limits import DEEPEST_JSON, is_nested_too_deeply


class BadRequest(Exception):
    """The environment asked for something that cannot be served."""


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: Tools
    max_tokens: int | None
    stop: list[str]


def parse_request(body: dict[str, Any]) -> ChatRequest:
    """Other sampling settings are dropped: the trainer must know the distribution that a token was drawn from."""
    _check_depth(body.get("tools"))
    if body.get("n") not in (None, 1):
        raise BadRequest("A model call may ask for one reply only (n=1).")
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise BadRequest("A model call needs a list of messages.")
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise BadRequest(f"max_tokens must be a positive whole number, not {max_tokens!r}.")
    stop = body.get("stop") or []
    stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
    return ChatRequest([_message(message) for message in messages], body.get("tools") or None, max_tokens, stops)


def _check_depth(value: Any) -> None:
    if is_nested_too_deeply([value]):
        raise BadRequest(f"A model call is nested over {DEEPEST_JSON} levels deep.")


def _message(raw: Any) -> Message:
    if not isinstance(raw, dict) or not isinstance(raw.get("role"), str):
        raise BadRequest("Each message must be an object with a role.")
    content = raw.get("content") or ""
    if len(raw) == 2 and isinstance(raw.get("content"), str):  # Most are, and each comes again with every later turn.
        return raw
    _check_depth(raw)
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise BadRequest("A message holds an image or a file, and only text can be trained on.")
        content = "\n".join(part["text"] for part in content)
    extras = {key: raw[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if raw.get(key)}
    return {"role": raw["role"], "content": str(content), **extras}


def assistant_message(reply: Reply, number: int) -> Message:
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": f"call_{number}_{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(reply.tool_calls)
        ]
    return message
