"""Chats to imitate, and OpenAI's JSONL format for them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import read_text, write_text
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED, as_tool_call
from skyrl_verifiers.rollout.protocol import ROLES
from skyrl_verifiers.types import Branch, Message
from skyrl_verifiers.worker.limits import DEEPEST_JSON, is_nested_too_deeply

SHAPE = 'Write one chat on each line, as {"messages": [{"role": "user", "content": "..."}, ...]}.'
REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Demonstration:
    chat: Branch
    place: str
    """Where it came from, for a message."""
    task_id: str | None = None
    reward: float | None = None

    def tool_names(self) -> set[str]:
        """Of the tools that it calls."""
        return {call["function"]["name"] for message in self.chat.messages for call in message.get("tool_calls", ())}


def read_chats(path: Path) -> list[Demonstration]:
    found = []
    for number, line in enumerate(read_text(path).split("\n"), 1):  # `splitlines` also cuts at characters in a string.
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            found.append(_demonstration(json.loads(line), place))
        except json.JSONDecodeError as error:
            raise UserError(f"{place}: this is not JSON ({error.msg}, column {error.colno}). {SHAPE}") from error
        except RecursionError as error:
            raise UserError(
                f"{place}: it is nested over {DEEPEST_JSON} levels deep. Keep such data as text."
            ) from error
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
    if not found:
        raise UserError(f"{path} is empty. {SHAPE}")
    return found


def write_chats(path: Path, demonstrations: list[Demonstration]) -> None:
    write_text(path, "".join(json.dumps(_line(one)) + "\n" for one in demonstrations))


def _line(one: Demonstration) -> dict[str, Any]:
    chat = one.chat
    messages = [
        message | {"weight": 0} if message["role"] == "assistant" and place not in chat.replies else message
        for place, message in enumerate(chat.messages)
    ]
    extras = {"tools": chat.tools, "plain": chat.plain or None, "task_id": one.task_id, "reward": one.reward}
    return {"messages": messages, **{name: value for name, value in extras.items() if value is not None}}


def _demonstration(line: Any, place: str) -> Demonstration:
    if is_nested_too_deeply([line]):
        raise RecursionError
    given = _listed(line.get("messages"), "messages") if isinstance(line, dict) else []
    if not given:
        raise UserError(f"it has no `messages`. {SHAPE}")
    messages = list(map(_message, given))
    # An opening message of the assistant's answers no prompt.
    replies = [at for at, one in enumerate(given) if at and one["role"] == "assistant" and one.get("weight") != 0]
    if not replies:
        raise UserError("it has no reply of the assistant's to learn from. Add one, or delete the line.")
    tools = list(map(_tool, _listed(line.get("tools"), "tools")))
    task_id = line["task_id"] if isinstance(line.get("task_id"), str) else None
    return Demonstration(Branch(messages, tools or None, replies, line.get("plain") is True), place, task_id)


def _listed(value: Any, name: str) -> list[Any]:
    """Tables of chats often keep a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if value and not isinstance(value, list):
        raise UserError(f"`{name}` is not a list. Write it in square brackets.")
    return value or []


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise UserError(f"a message has no known `role`. Give each one of {', '.join(ROLES)}.")
    if given.get("function_call"):
        raise UserError("a message has a `function_call`. Give it as `tool_calls`.")
    role = given["role"]
    # Its text is under another name, or is missing from a table. It would be trained as an empty message.
    others = ("tool_calls", "refusal", *REASONING)
    if given.get("content") is None and not any(map(given.get, others)) and (role != "tool" or "content" not in given):
        raise UserError(f'a message with the role {role} has no `content`. Give its text, or "" if it has none.')
    message = {"role": role, "content": _text(given.get("content"), role) or _text(given.get("refusal"), role)}
    if role != "assistant":
        return message | {name: str(given[name]) for name in ("name", "tool_call_id") if given.get(name)}
    if thought := next((given[name] for name in REASONING if given.get(name)), None):
        message["reasoning_content"] = _text(thought, role)
    if calls := _listed(given.get("tool_calls"), "tool_calls"):
        message["tool_calls"] = [_call(call, number) for number, call in enumerate(calls)]
    return message


def _text(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "\n".join(map(_part_text, content))
    if role == "tool" or isinstance(content, int | float):  # A tool's result may be any data.
        return json.dumps(content, ensure_ascii=False)
    raise UserError("a message's content is neither text nor a list of parts. Give it as text.")


def _part_text(part: Message) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return text
    raise UserError(f"a message has a part of the type {part['type']!r}, and only text can be trained on. Remove it.")


def _call(given: Any, number: int) -> Message:
    match given:
        case {"function": dict(function)} | dict(function):
            call = as_tool_call(function.get("name"), function.get("arguments") or {})
            if call is not MALFORMED:
                spelt = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
                return {"id": str(given.get("id") or f"call_{number}"), "type": "function", "function": spelt}
    raise UserError(
        "a tool call cannot be read. Give it a `name`, and `arguments` as a JSON object or the text of one."
    )


def _tool(given: Any) -> Message:
    match given:
        case {"function": {"name": str()}} if given.get("type", "function") == "function":
            return given if "type" in given else {"type": "function", **given}
        case {"name": str()}:
            return {"type": "function", "function": {name: given[name] for name in given if name != "type"}}
    raise UserError('a tool cannot be read. Write it as {"type": "function", "function": {"name": ...}}.')
