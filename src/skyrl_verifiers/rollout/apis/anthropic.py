"""A call to Anthropic's Messages API, as a chat completion."""

import json
from collections.abc import Iterator
from typing import Any

from skyrl_verifiers.rollout.apis.translated import (
    THINKING,
    WEB_TOOL,
    Body,
    Translated,
    as_they_are,
    function,
    given_fields,
    objects,
    tool_call,
)
from skyrl_verifiers.rollout.fields import FORCED, NOT_OFFERED, refuse, shown

ALIKE = ("model", "max_tokens")
WITHOUT_EFFECT = ("stream", "metadata", "service_tier", "cache_control", "inference_geo", "speed")
OWN = (
    "system",
    "messages",
    "tools",
    "tool_choice",
    "stop_sequences",
    "thinking",
    "output_config",
    "context_management",
)
# Claude Code sends this as a part of its system prompt, and it can change with every call.
BILLING = "x-anthropic-billing-header:"
EDITS = "The environment's model calls ask the server to edit their history. The model is shown it as it was sent."


def from_messages(body: Body) -> Translated:
    given = given_fields(body, (*ALIKE, *WITHOUT_EFFECT, *OWN))
    call = as_they_are(given, ALIKE)
    system = [block for block in _blocks(given.get("system", [])) if not str(block.get("text")).startswith(BILLING)]
    messages = [{"role": "system", "content": system}] if system else []
    messages += [one for message in objects(given.get("messages"), "messages") for one in _messages(message)]
    call.chat |= {"messages": messages, "stop": given.get("stop_sequences", given.get("stop"))}
    call.chat |= {"tools": list(_tools(given.get("tools", []), call)), **_choice(given.get("tool_choice", {}))}
    match given.get("output_config", {}):
        case {"format": dict(wanted)}:
            refuse(shown("output_config.format", wanted), FORCED)
        case dict(config) if config.keys() <= {"effort", "format"}:
            if config.get("effort") or "thinking" in given:
                call.warnings["thinking"] = THINKING
        case config:
            refuse(shown("output_config", config), NOT_OFFERED)
    if "context_management" in given:
        call.warnings["context_management"] = EDITS
    return call


def _blocks(content: Any) -> list[Body]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else objects(content, "content")
    return list(map(_as_part, blocks))


def _as_part(block: Any) -> Any:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"url": str(url)}}:
            return {"type": "image_url", "image_url": url}
        case {"type": "tool_result", "content": list(inner)}:
            return block | {"content": list(map(_as_part, inner))}
    return block


def _messages(message: Body) -> Iterator[Body]:
    """A block of any other type stays in the content, where the chat's own rules refuse it."""
    blocks = _blocks(message.get("content"))

    def of(*kinds: str) -> list[Body]:
        return [block for block in blocks if block.get("type") in kinds]

    if message.get("role") == "assistant":
        calls = [
            tool_call(use.get("id"), use.get("name"), json.dumps(use.get("input"), ensure_ascii=False))
            for use in of("tool_use")
        ]
        thought = "".join(str(block.get("thinking", "")) for block in of("thinking"))
        said = [block for block in blocks if block not in of("tool_use", "thinking")]
        yield {"role": "assistant", "content": said, "reasoning_content": thought, "tool_calls": calls}
        return
    for result in of("tool_result"):
        failed = {"is_error": True} if result.get("is_error") else {}
        yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": result.get("content"), **failed}
    if (said := [block for block in blocks if block.get("type") != "tool_result"]) or not blocks:
        yield {"role": message.get("role"), "content": said}


def _tools(tools: Any, call: Translated) -> Iterator[Body]:
    for tool in objects(tools, "tools"):
        if (kind := str(tool.get("type") or "custom")) == "custom":
            yield function(tool.get("name"), tool.get("description"), tool.get("input_schema"))
        elif kind.startswith(("web_search", "web_fetch")):
            call.warnings["web tool"] = WEB_TOOL
        else:
            refuse(f"a tool of the type '{kind}'", "Offer it with an input_schema.")


def _choice(choice: Any) -> Body:
    if not isinstance(choice, dict) or choice.get("type", "auto") not in ("auto", "none"):
        refuse(shown("tool_choice", choice), FORCED)
    return {"tool_choice": choice.get("type"), "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}
