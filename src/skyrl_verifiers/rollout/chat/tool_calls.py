"""A tool call, and how tools are spelt out for a chat template that knows nothing of them."""

import json
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.types import Message

Tools = list[Message] | None

INSTRUCTIONS = """You can use these tools:
<tools>
{tools}
</tools>

To use one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


# What an environment is shown for a call that cannot be read. It answers as for any unknown tool, so the policy gets
# an error to learn from, and no Verifiers release has to parse broken JSON.
MALFORMED = ToolCall("malformed_tool_call", {})


def as_tool_call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _json(arguments or "{}")
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        return MALFORMED
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):  # NaN, or half of a surrogate pair.
        return MALFORMED
    return ToolCall(name, arguments)


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """Chat templates expect a call's arguments as an object, where OpenAI's API has JSON text."""

    def parsed(call: Message) -> Message:
        function = call["function"]
        return {**call, "function": vars(as_tool_call(function["name"], function["arguments"]))}

    return [
        {**message, "tool_calls": [parsed(call) for call in message["tool_calls"]]}
        if message.get("tool_calls")
        else message
        for message in messages
    ]


def as_plain_chat(messages: list[Message], tools: Tools) -> list[Message]:
    """Tools, calls and results as ordinary messages, in Qwen2.5's form. The calls' arguments are objects."""
    plain: list[Message] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            result = f"<tool_response>\n{content}\n</tool_response>"
            earlier = [plain.pop()["content"]] if previous_role == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        else:
            calls = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
            plain.append({"role": role, "content": "\n".join(filter(None, [content, *calls]))})
        previous_role = role
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        instructions = INSTRUCTIONS.format(tools="\n".join(map(_dumps, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
