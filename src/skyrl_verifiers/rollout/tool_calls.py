"""Tool calls as text, in Qwen2.5's form: a JSON object between `<tool_call>` tags."""

import json
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.rollout.records import Message

OPEN, CLOSE = "<tool_call>", "</tool_call>"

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


def parse_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text outside the calls, and the calls."""
    content, *blocks = text.split(OPEN)
    calls = []
    for block in blocks:
        body, closed, after = block.partition(CLOSE)
        data = _json(body) if closed else None
        calls.append(as_tool_call(data.get("name"), data.get("arguments", {})) if isinstance(data, dict) else MALFORMED)
        content += after
    return (content.strip() if calls else content), calls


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


def as_plain_chat(messages: list[Message], tools: list[Message] | None) -> list[Message]:
    """Spell tools, calls and results out as ordinary messages, for a chat template that knows nothing of them."""
    plain: list[Message] = []
    previous_role = None
    for message in with_parsed_arguments(messages):
        role, content = message["role"], message["content"]
        if role == "tool":
            result = f"<tool_response>\n{content}\n</tool_response>"
            earlier = [plain.pop()["content"]] if previous_role == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        else:
            calls = [f"{OPEN}\n{_dumps(call['function'])}\n{CLOSE}" for call in message.get("tool_calls", ())]
            plain.append({"role": role, "content": "\n".join(filter(None, [content, *calls]))})
        previous_role = role
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        instructions = INSTRUCTIONS.format(tools="\n".join(map(_dumps, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
