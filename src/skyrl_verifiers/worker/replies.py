"""The bodies of OpenAI's completions, as the gateway and a trial's scripted server both send them."""

import json
from collections.abc import Iterable
from typing import Any

from skyrl_verifiers.worker.wire import CALL_NUMBER_UNIT, CALL_PREFIX, OUT_OF_TOKENS

Body = dict[str, Any]


def completion(model: str, number: int, message: Body, reason: str, tokens: tuple[int, int]) -> Body:
    """`number` is the call's, within its episode. `tokens` counts those of the prompt and those of the reply."""
    reason = "tool_calls" if "tool_calls" in message and reason == "stop" else reason
    return {
        "id": f"{CALL_PREFIX}{number}",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": tokens[0],
            "completion_tokens": tokens[1],
            "total_tokens": sum(tokens),
            "cost": number * CALL_NUMBER_UNIT,
        },
    }


def text_completion(model: str, number: int, message: Body, reason: str, tokens: tuple[int, int]) -> Body:
    """The same for the completions API."""
    choice = {"index": 0, "text": message["content"], "logprobs": None, "finish_reason": reason}
    return completion(model, number, message, reason, tokens) | {"object": "text_completion", "choices": [choice]}


def out_of_tokens(window: int | None) -> Body:
    """Classic Verifiers goes by these words, and v1 by the code."""
    return error_body(f"This model's maximum context length is {window} tokens.", OUT_OF_TOKENS)


def as_event_stream(body: Body) -> str:
    """A whole completion as one server-sent event."""
    (choice,) = body["choices"]
    if "message" in choice:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(delta["tool_calls"])]
        choices = [{name: value for name, value in choice.items() if name != "message"} | {"delta": delta}]
        body = {**body, "object": "chat.completion.chunk", "choices": choices}
    return f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n"


def named_events(events: Iterable[Body]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def error_body(message: str, code: str) -> Body:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, and no tokenizer takes one."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(value: Any) -> str:
    """With a replacement character for each lone surrogate, as `surrogateescape` leaves in a file name or an output."""
    return well_formed(json.dumps(value, ensure_ascii=False))
