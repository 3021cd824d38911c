"""A call to OpenAI's Responses API, as a chat completion."""

import json
from collections.abc import Iterator
from itertools import groupby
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
from skyrl_verifiers.rollout.protocol import BadRequest
from skyrl_verifiers.worker.apis.responses import FREE_TEXT, flat_name, offered

ALIKE = ("model", "top_logprobs", "tool_choice", "parallel_tool_calls")
WITHOUT_EFFECT = (
    *("stream", "stream_options", "store", "user", "metadata", "client_metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
OWN = (
    "instructions",
    "input",
    "tools",
    "max_output_tokens",
    "reasoning",
    "text",
    "include",
    "truncation",
    "background",
)
STATEFUL = ("previous_response_id", "conversation")
NO_STATE = "The gateway keeps no responses. Send the whole conversation as the input."
CALLS = ("function_call", "custom_tool_call")
OUTPUTS = tuple(f"{kind}_output" for kind in CALLS)
ONE_TEXT = {"type": "object", "properties": {FREE_TEXT: {"type": "string"}}, "required": [FREE_TEXT]}
VERBOSITY = "The environment's model calls set text.verbosity, which is not used. Ask for it in the prompt."


def from_responses(body: Body) -> Translated:
    for name in (name for name in STATEFUL if body.get(name)):
        refuse(f"the field '{name}'", NO_STATE)
    given = given_fields(body, (*ALIKE, *WITHOUT_EFFECT, *OWN))
    call = as_they_are(given, ALIKE)
    items = given.get("input")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else objects(items, "input")
    messages = [{"role": "system", "content": given["instructions"]}] if given.get("instructions") else []
    for run in (list(run) for _, run in groupby(items, _is_the_models)):
        messages += [_reply(run)] if _is_the_models(run[0]) else map(_message, run)
    call.chat |= {"messages": messages, "max_tokens": given.get("max_output_tokens")}
    call.chat["tools"] = list(_tools(objects(given.get("tools", []), "tools"), call))
    _check_settings(given, call)
    return call


def _check_settings(given: Body, call: Translated) -> None:
    text, reasoning = (objects([given.get(name, {})], name)[0] for name in ("text", "reasoning"))
    if text.get("format") not in (None, {"type": "text"}):
        refuse(shown("text.format", text["format"]), FORCED)
    for name, served in (
        ("truncation", "disabled"),
        ("background", False),
        ("include", ["reasoning.encrypted_content"]),
    ):
        if given.get(name, served) != served:
            refuse(shown(name, given[name]), NOT_OFFERED)
    if text.get("verbosity"):
        call.warnings["verbosity"] = VERBOSITY
    if reasoning.get("effort"):
        call.warnings["thinking"] = THINKING


def _is_the_models(item: Body) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", *CALLS)


def _reply(items: list[Body]) -> Body:
    """A reply's thought, its text and each of its calls are items of their own."""
    thoughts = [item.get("content") or item.get("summary") or [] for item in items if item.get("type") == "reasoning"]
    return {
        "role": "assistant",
        "content": [part for item in items if item.get("role") for part in _parts(item.get("content"))],
        "reasoning_content": "\n".join(str(part.get("text")) for one in thoughts for part in objects(one, "reasoning")),
        "tool_calls": [_call(item) for item in items if item.get("type") in CALLS],
    }


def _call(item: Body) -> Body:
    free = json.dumps({FREE_TEXT: item.get("input")}, ensure_ascii=False)
    arguments = item.get("arguments") if item["type"] == "function_call" else free
    return tool_call(item.get("call_id"), flat_name(item.get("namespace"), item.get("name")), arguments)


def _message(item: Body) -> Body:
    kind = item.get("type", "message" if "role" in item else "item_reference")
    if kind in OUTPUTS:
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _parts(item.get("output"))}
    if kind == "item_reference":
        refuse("an item that is only an id", NO_STATE)
    if kind != "message":
        raise BadRequest(f"A model call's input has an item of the type '{kind}', which cannot be trained on.")
    return {"role": item.get("role"), "content": _parts(item.get("content"))}


def _parts(content: Any) -> list[Any]:
    parts = [content] if isinstance(content, str) else objects(content, "content")
    kinds = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
    return [
        part if isinstance(part, str) else part | {"type": kinds.get(str(kind := part.get("type")), kind)}
        for part in parts
    ]


def _tools(tools: list[Body], call: Translated) -> Iterator[Body]:
    for group in (tool for tool in tools if tool.get("type") == "namespace"):
        objects(group.get("tools"), "tools")
    for name, tool in offered(tools).items():
        if (kind := str(tool.get("type"))) == "function":
            yield function(name, tool.get("description"), tool.get("parameters"))
        elif kind == "custom":  # It takes free text, for which chat formats have no place but an argument.
            yield function(name, tool.get("description"), ONE_TEXT)
        elif kind.startswith("web_search"):
            call.warnings["web tool"] = WEB_TOOL
        else:
            refuse(f"a tool of the type '{kind}'", "Offer it as a function.")
