"""Give a tokenizer the templates with which other programs prompt a model, and read its replies, as training did."""

import re
from contextlib import suppress
from typing import Any

from skyrl_verifiers.rollout.chat.format import BaseModelFormat, ChatFormat
from skyrl_verifiers.rollout.chat.syntax import JSON_CALL, SYNTAXES, THINK_TAGS, Field, Syntax
from skyrl_verifiers.rollout.chat.template import MARK, REPLIED, TOOL, Shape, Template, UnfitChat, call_of
from skyrl_verifiers.rollout.chat.tool_calls import INSTRUCTIONS
from skyrl_verifiers.rollout.chat.wrapping import TemplateUse, wrapped

MARKS = {name: f"skyvf{name}7301946285" for name in ("mark", "opens", "closes")}
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool", "c": "assistant", "C": "assistant"}
# Jinja cannot try an order of messages and recover. So each sign of trouble in a chat's roles is tried here, on a chat
# that has no other. ^ is the start, c a reply with a call, C one with several, and + the text beside them.
TROUBLES = {
    "^s": "su",
    "^ss": "ssu",
    "^sa": "sau",
    "^a": "au",
    "as": "uasu",
    "us": "usau",
    "ts": "ucts",
    "uu": "uu",
    "aa": "uaau",
    "tu": "uctu",
    "C": "uCtt",
    "+": "uc+t",
}
THOUGHT, NAME = f"{MARK}thought", f"{MARK}name"
CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def prepare_for_saving(chat: ChatFormat, append_only: bool, examples: int = 0) -> None:
    """Changes the format's tokenizer. `examples` is the number of replies that a task shows before the model's own."""
    if isinstance(chat, BaseModelFormat):
        return
    template, syntax, tokenizer = chat.template, SYNTAXES[chat.name], chat.tokenizer
    mends = syntax.mend_prompt is not str
    # gpt-oss writes a call otherwise than its template does, so its replies cannot be put together again.
    by_turn = (append_only or mends) and not syntax.said
    findings = MARKS | {
        "append_only": append_only,
        "examples": examples,
        "missing": template.missing,
        "has_developer": template.has_developer_role(),
        "describes_tools": bool(syntax.markup),
        "tool_prompt": None if syntax.own_tools else INSTRUCTIONS.format(tools=MARK).split(MARK),
        "no_thought": template.lead if "</think>" in template.lead else "",
        "steps": {sign: steps for sign, steps in _steps(chat, syntax).items() if not (mends and sign == "+")},
        "reply": _reply_form(template, syntax) if by_turn else None,
    }
    use = TemplateUse(template.arguments, chat.name, append_only)
    plain, with_tools = template.source_for(None), template.source_for([TOOL] if syntax.own_tools else None)
    tokenizer.chat_template = wrapped(plain, use, findings)
    if with_tools != plain:
        tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": wrapped(with_tools, use, findings)}
    if not syntax.said and chat.headers:
        tokenizer.response_template = _response_template(chat, syntax)


def _steps(chat: ChatFormat, syntax: Syntax) -> dict[str, list[str]]:
    found = {}
    for sign, roles in TROUBLES.items():
        has_tools = "t" in roles
        shape: Shape = tuple(
            (ROLES[role], role not in "cC" or bool(text), "cC".find(role) + 1)
            for role, text in re.findall(r"(\w)(\+?)", roles)
        )
        with suppress(UnfitChat):  # No episode can have had that order.
            if syntax.own_tools or not has_tools:
                found[sign] = [step.__name__ for step in chat.template.steps(shape, has_tools, True, 0, chat.headers)]
    return {sign: steps for sign, steps in found.items() if steps}


def _reply_form(template: Template, syntax: Syntax) -> dict[str, str]:
    """What the model writes around its thought, its text and its calls."""

    def written(content: str, **fields: Any) -> str:
        with suppress(UnfitChat):
            tools = [TOOL] if "tool_calls" in fields else None
            return template.written({"role": "assistant", "content": content, **fields}, tools)
        return ""

    opens, closes = syntax.thought["open"].strip(), syntax.thought["close"]
    shown = re.match(f"(.*){THOUGHT}(.*){REPLIED}", written(REPLIED, reasoning_content=THOUGHT), re.DOTALL)
    usual = f"{opens}\n", f"\n{closes}\n\n" if syntax.thought == THINK_TAGS else f"\n{closes}"
    before, after = shown.groups() if shown else usual
    form = {"open": opens, "close": closes, "before": before, "after": after, "bare": template.lead_in_history()}
    if not syntax.own_tools:
        return form
    call = call_of("word")
    calls = [call | {"function": call["function"] | {"name": NAME}}]
    before_name = written("", tool_calls=calls).partition(NAME)[0].removeprefix(template.lead).lstrip()
    between = written(REPLIED, tool_calls=calls).partition(NAME)[0].partition(REPLIED)[2]
    return form | {"before_name": before_name, "before_calls": between.removesuffix(before_name)}


def _response_template(chat: ChatFormat, syntax: Syntax) -> dict[str, Any]:
    """In the fields that `transformers serve` passes on."""
    ends = "|".join(re.escape(str(chat.tokenizer.decode([end]))) for end in chat.stop_ids)
    fields = {
        "content": {"close_pattern": rf"\s*(?:{ends})", "repeats": True, "join": "\n"},
        "tool_calls": {**_call_field(syntax, ends), "repeats": True},
    }
    if syntax.thinks:
        fields["thinking"] = _region(syntax.thought)
    anchor = rf"(?:{'|'.join(map(re.escape, chat.headers))})\s*(?:</think>)?"
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}


def _region(tags: Field) -> Field:
    """With the space before it, which would otherwise count as text."""
    return {"open_pattern": rf"\s*{re.escape(tags['open'])}", "close": tags["close"]}


def _call_field(syntax: Syntax, ends: str) -> Field:
    """A syntax first finds a call and then reads it. A response template must do both at once."""
    call, function = syntax.call, syntax.function
    if "open" not in call:  # The whole reply is the call.
        head = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)",\s*"(?:parameters|arguments)":'
        region = {"open_pattern": rf"\A\s*(?:<\|python_tag\|>)?\s*{head}", "close_pattern": rf"\}}\s*(?:{ends})"}
        return region | {"content": "json", "transform": CALL}
    region = _region(call)
    if function == JSON_CALL:
        return region | {"content": "json", "transform": {"type": "function", "function": "{content}"}}
    region["open_pattern"] += function["open_pattern"].removeprefix(r"\A").partition("(?=")[0]
    arguments = function["content_args"] | ({"unquoted_keys": True} if function["content"] == "json" else {})
    return region | {"content": function["content"], "content_args": arguments, "transform": CALL}
