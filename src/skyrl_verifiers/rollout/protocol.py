"""OpenAI's chat completions and plain completions, as far as the gateway speaks them."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from skyrl_verifiers.images import IMAGES, BadImage, Image, from_url, joined
from skyrl_verifiers.rollout.chat.format import Reply, Tools
from skyrl_verifiers.rollout.fields import NOT_OFFERED, THE_RUNS, check_fields, refuse, shown
from skyrl_verifiers.types import Message
from skyrl_verifiers.worker.limits import DEEPEST_JSON, is_nested_too_deeply

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_FIELDS = frozenset(
    {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "refusal"}
)


class BadRequest(Exception):
    """A call that cannot be read. It fails its own episode, since what that episode holds may be the cause."""


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: Tools
    most_tool_calls: int | None
    max_tokens: int | None
    stop: list[str]
    keep_stop: bool | None
    """Whether a reply keeps the string that ended it. None if the call does not say."""
    continues: bool | None
    """Whether the reply goes on from the last message. None if the call does not say."""
    logprobs: bool
    token_ids: bool
    tokens_as_ids: bool
    template_arguments: dict[str, Any]
    sampling: dict[str, Any]
    """Those of its settings that the run may overrule."""
    unseen: set[str]
    """Fields of its messages that no chat format shows to a model."""
    text: str | None = None
    """The prompt, if the call is to the completions API. It is then also the one message, as the user's."""


def decode(raw: bytes) -> Any:
    def refuse_constant(name: str) -> NoReturn:
        raise ValueError(f"{name} is no number")

    try:
        return json.loads(raw.decode(errors="replace"), parse_constant=refuse_constant)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"A model call is not valid JSON: {error}") from error


def parse_request(body: dict[str, Any], plain: bool = False) -> ChatRequest:
    """`plain` says that it came to the completions API."""
    _check_depth([value for name, value in body.items() if plain or name != "messages"])
    check_fields(body, plain)
    text = _prompt(body) if plain else None
    messages = [{"role": "user", "content": text}] if plain else body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise BadRequest("A model call needs a list of messages.")
    max_tokens, unseen = _max_tokens(body), set[str]()
    sampling = {name: body[name] for name in THE_RUNS if body.get(name) is not None}
    arguments = {"reasoning_effort": body.get("reasoning_effort"), **(_typed(body, "chat_template_kwargs", dict) or {})}
    one_call = _typed(body, "parallel_tool_calls", bool) is False
    return ChatRequest(
        messages=[_message(message, unseen) for message in messages],
        tools=_tools(body),
        most_tool_calls=0 if body.get("tool_choice") == "none" else 1 if one_call else None,
        max_tokens=max_tokens,
        stop=_stop(body.get("stop")),
        keep_stop=_typed(body, "include_stop_str_in_output", bool),
        continues=_continues(body),
        logprobs=_asks_for_logprobs(body.get("logprobs"), plain),
        token_ids=bool(body.get("return_token_ids")),
        tokens_as_ids=bool(body.get("return_tokens_as_token_ids")),
        template_arguments={name: value for name, value in arguments.items() if value is not None},
        sampling=sampling | ({"max_tokens": max_tokens} if max_tokens else {}),
        unseen=unseen,
        text=text,
    )


def _prompt(body: dict[str, Any]) -> str:
    match body.get("prompt"):
        case str(text) | [str(text)]:
            return text
        case list():
            refuse("a prompt that is a list of token ids or of several texts", "Give one string.")
    raise BadRequest("A call to the completions API needs a prompt.")


def _asks_for_logprobs(value: Any, plain: bool) -> bool:
    """In the completions API, a number says how many other tokens to list beside the sampled one."""
    if not plain or value is None or isinstance(value, bool):
        return bool(value)
    if value != 0:
        refuse(shown("logprobs", value), "The engine reports only the sampled token's logprob, which logprobs=0 gives.")
    return True


def _check_depth(values: list[Any]) -> None:
    if is_nested_too_deeply(values):
        raise BadRequest(f"A model call is nested over {DEEPEST_JSON} levels deep.")


def _typed[T](body: dict[str, Any], name: str, kind: type[T]) -> T | None:
    value = body.get(name)
    if value is not None and not isinstance(value, kind):
        refuse(shown(name, value), f"Give a {kind.__name__}.")
    return value


def _max_tokens(body: dict[str, Any]) -> int | None:
    given = [body[name] for name in ("max_completion_tokens", "max_tokens") if body.get(name) is not None]
    for value in given:
        if type(value) is not int or value < 1:  # An environment may have worked it out from what the policy used.
            raise BadRequest(f"max_tokens must be a positive whole number, not {value!r}.")
    return min(given, default=None)


def _stop(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, list) or not all(isinstance(text, str) for text in stops):
        refuse(shown("stop", stop), "Give a string, or a list of strings.")
    return [text for text in stops if text]


def _tools(body: dict[str, Any]) -> Tools:
    tools = _typed(body, "tools", list)
    for tool in tools or ():
        kind = tool.get("type", "function") if isinstance(tool, dict) else type(tool).__name__
        if kind != "function":
            refuse(f"a tool of the type '{kind}'", "Offer it as a function.")
    return tools or None


def _continues(body: dict[str, Any]) -> bool | None:
    continues, opens = _typed(body, "continue_final_message", bool), _typed(body, "add_generation_prompt", bool)
    if continues and opens:
        refuse("both continue_final_message and add_generation_prompt", "Set add_generation_prompt to false.")
    if opens is False and not continues:
        refuse("add_generation_prompt=false without continue_final_message", "Set both, or neither.")
    return False if opens else continues


def _message(raw: Any, unseen: set[str]) -> Message:
    if not isinstance(raw, dict) or not isinstance(role := raw.get("role"), str):
        raise BadRequest("Each message must be an object with a role.")
    if role not in ROLES:
        refuse(f"a message with the role '{role}'", f"Use one of {', '.join(ROLES)}.")
    if len(raw) == 2 and isinstance(raw.get("content"), str):  # Most are, and each comes again with every later turn.
        return raw
    _check_depth([raw])
    given = {name: value for name, value in raw.items() if value not in (None, "", [], {})}
    if "function_call" in given:
        refuse("a message with a function_call", "Give it as `tool_calls`.")
    unseen.update(given.keys() - MESSAGE_FIELDS)
    parts = _parts(given.get("content", ""))
    content = joined(parts) + joined(_parts(given.get("refusal", "")))
    images = [part for part in parts if isinstance(part, Image)]
    if images and role == "assistant":
        refuse("an image in a message of the assistant's", "Put it in the user's message, or in a tool's result.")
    if "name" in given and role == "assistant":
        refuse("an assistant message with a name", f"The model would learn to write the name. {NOT_OFFERED}")
    if "name" in given and role != "tool":  # Chat templates have no place for it.
        content = f"{given.pop('name')}: {content}"
    if "reasoning" in given:
        given.setdefault("reasoning_content", given["reasoning"])
    extras = {key: given[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if key in given}
    return {"role": role, "content": content, **extras, **({IMAGES: images} if images else {})}


def _parts(content: Any) -> list[str | Image]:
    return list(map(_part, content)) if isinstance(content, list) else [str(content)]


def _part(part: Any) -> str | Image:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            try:
                return from_url(url)
            except BadImage as error:
                raise BadRequest(str(error)) from error
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise BadRequest(f"A message holds a part of the type '{kind}', and only text and images can be trained on.")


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
