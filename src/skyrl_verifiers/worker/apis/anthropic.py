"""A reply in Anthropic's Messages API."""

import json

from skyrl_verifiers.worker.replies import Body, named_events

STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
# A client drops a thought that has none.
SIGNATURE = "unsigned"


def message(completion: Body) -> Body:
    (choice,), usage = completion["choices"], completion["usage"]
    said, blocks = choice["message"], list[Body]()
    if thought := said.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thought, "signature": SIGNATURE})
    if said["content"]:
        blocks.append({"type": "text", "text": said["content"]})
    for call in said.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    tokens = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    return {
        "id": completion["id"],
        "type": "message",
        "role": "assistant",
        "model": completion["model"],
        "content": blocks,
        "stop_reason": STOP_REASONS.get(choice["finish_reason"], "end_turn"),
        "stop_sequence": None,
        "usage": tokens | {"cost": usage["cost"]},
    }


def events(whole: Body) -> str:
    """Each block comes in one piece."""
    found: list[Body] = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(whole["content"]):
        if block["type"] == "tool_use":
            empty: Body = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            texts = {name: text for name, text in block.items() if name != "type"}
            empty = dict.fromkeys(texts, "")
            deltas = [{"type": f"{name}_delta", name: text} for name, text in texts.items()]
        found.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        found += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        found.append({"type": "content_block_stop", "index": index})
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    found += [{"type": "message_delta", "delta": ending, "usage": whole["usage"]}, {"type": "message_stop"}]
    return named_events(found)
