"""A reply in OpenAI's Responses API."""

import json
from collections.abc import Iterator
from typing import Any

from skyrl_verifiers.worker.replies import Body, named_events

# The one argument of the function that stands for a tool which takes free text.
FREE_TEXT = "input"
# For each kind of call, the field with what the model wrote, and the name of its events.
WRITTEN = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


def flat_name(namespace: Any, name: Any) -> str:
    """A chat format has no namespaces."""
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else str(name)


def offered(tools: list[Body]) -> dict[str, Body]:
    """Each tool, by the name under which the model is shown it."""
    found = []
    for tool in tools:
        grouped = tool.get("type") == "namespace"
        found += [one | {"namespace": tool.get("name")} for one in tool["tools"]] if grouped else [tool]
    return {flat_name(tool.get("namespace"), tool.get("name") or tool.get("type")): tool for tool in found}


def response(completion: Body, request: Body) -> Body:
    (choice,), usage, tools = completion["choices"], completion["usage"], request.get("tools") or []
    said, items = choice["message"], list[Body]()
    if thought := said.get("reasoning_content"):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
    if said["content"] or "tool_calls" not in said:
        text = {"type": "output_text", "text": said["content"], "annotations": [], "logprobs": []}
        items.append({"type": "message", "role": "assistant", "content": [text]})
    items += [_call(call, offered(tools)) for call in said.get("tool_calls", ())]
    cut_off = choice["finish_reason"] == "length"
    return {
        "id": completion["id"],
        "object": "response",
        "created_at": 0,
        "model": completion["model"],
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": [item | {"id": f"{completion['id']}-{n}", "status": "completed"} for n, item in enumerate(items)],
        "tools": tools,
        "tool_choice": request.get("tool_choice") or "auto",
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
            "cost": usage["cost"],
        },
    }


def _call(call: Body, tools: dict[str, Body]) -> Body:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    tool = tools.get(name, {})
    item = {"call_id": call["id"], "name": tool.get("name", name)}
    item |= {"namespace": tool["namespace"]} if "namespace" in tool else {}
    match json.loads(arguments):
        case {"input": str(text), **others} if tool.get("type") == "custom" and not others:
            return item | {"type": "custom_tool_call", "input": text}
    return item | {"type": "function_call", "arguments": arguments}


def events(whole: Body) -> str:
    """Each item comes in one piece."""
    begun: Body = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    found: list[tuple[str, Body]] = [("created", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        found += [(kind, {"output_index": index, **event}) for kind, event in _item_events(item)]
    found.append((whole["status"], {"response": whole}))
    return named_events(
        {"type": f"response.{kind}", "sequence_number": n, **one} for n, (kind, one) in enumerate(found)
    )


def _item_events(item: Body) -> Iterator[tuple[str, Body]]:
    where: Body = {"item_id": item["id"]}
    if item["type"] in WRITTEN:
        field, kind = WRITTEN[item["type"]]
        yield "output_item.added", {"item": item | {field: "", "status": "in_progress"}}
        yield f"{kind}.delta", where | {"delta": item[field]}
        yield f"{kind}.done", where | {field: item[field], "name": item["name"]}
    else:
        (part,), where = item["content"], where | {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}
