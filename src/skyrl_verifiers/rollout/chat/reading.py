"""Read a reply's text with transformers' response parser."""

import re
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from skyrl_verifiers.rollout.chat.syntax import THINK_TAGS, Field, Syntax
from skyrl_verifiers.rollout.chat.tool_calls import MALFORMED, ToolCall, Tools, as_tool_call

VERBATIM = {"content_args": {"strip": False}}
# A value between tags is text unless its schema says otherwise. If that names no type, JSON is tried.
ANY_TYPE = {"type": ["object", "array", "number", "boolean"]}
JSON_TYPES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Reply:
    content: str
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    with_thought: str | None = field(default=None, compare=False)
    """The thought and the content as they were written, if the model put the thought between think tags."""

    def for_classic(self) -> "Reply":
        """Classic parsers look for the think tags in the text, and classic clients take no text for an outage."""
        if self.with_thought is not None:
            return Reply(self.with_thought, self.tool_calls)
        return Reply(self.content or " ", self.tool_calls, self.reasoning)


@dataclass(frozen=True)
class Region:
    kind: str
    """text, said, thought or call."""
    text: str
    closed: bool


class Reader:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        regions = {"text": {}, "thought": syntax.thought, **({"said": syntax.said} if syntax.said else {})}
        self._regions: dict[str, Field] = {**regions, "call": syntax.call}
        self._without_calls = _template({kind: {**spec, **VERBATIM} for kind, spec in regions.items()})
        self._with_calls = _template({kind: {**spec, **VERBATIM} for kind, spec in self._regions.items()})
        self._function = _template({"call": syntax.function})

    def read(self, begun: str, text: str, tools: Tools) -> Reply:
        """`begun` is what the prompt holds of this reply. It says how `text` is meant, and is not passed on."""
        if begun.lstrip().startswith("</think>"):  # As some templates switch thinking off.
            begun = f"<think>{begun.lstrip()}"
        before, regions = self._split(begun, tools), self._split(begun + text, tools)
        # A thought that the environment began must come back as the rest of that text.
        own_thought = self._syntax.thought == THINK_TAGS and _is_open_thought(before) and before[-1].text.strip()
        apart = self._syntax.thinks and not own_thought
        (said_before, thought_before), (said, thoughts) = self._sort(before, apart), self._sort(regions, apart)
        done = sum(region.kind == "call" for region in before[: None if self._ends_call(begun) else -1])
        calls = [self._call(region, tools) for region in regions if region.kind == "call"][done:]
        content = said.removeprefix(said_before)
        if apart and not said_before.strip():
            content = content.lstrip("\n")
        if calls:
            content = content.rstrip() if said_before.strip() else content.strip()
        thoughts = thoughts[sum(thought.closed for thought in thought_before) :]
        reasoning = "\n\n".join(thought.text.strip("\n") for thought in thoughts) if thoughts else None
        if not thoughts or self._syntax.thought != THINK_TAGS:
            return Reply(content, calls, reasoning)
        written = self._sort(regions, False)[0].lstrip()  # With the opening tag, even if the prompt holds it.
        return Reply(content, calls, reasoning, written.rstrip() if calls else written)

    def _split(self, text: str, tools: Tools) -> list[Region]:
        parser = ResponseParser(self._with_calls if tools else self._without_calls, prefix="")
        # For each region the parser searches all the text that it has been given, which is slow if a reply loops.
        pieces = re.split(f"(?<={re.escape(self._syntax.thought['close'])})", text)
        events = [event for piece in pieces for event in parser.feed(piece)] + parser.finalize()[1]
        found = [(event["field"], event["value"]) for event in events if event["type"] == "region_close"]
        # The parser also closes a region when the text runs out.
        ends = [True] * (len(found) - 1) + [
            text.endswith(self._regions[kind].get("close", "")) for kind, _ in found[-1:]
        ]
        return [Region(kind, body, closed) for (kind, body), closed in zip(found, ends, strict=True)]

    def _sort(self, regions: list[Region], apart: bool) -> tuple[str, list[Region]]:
        """The text for the environment, and the thoughts. Think tags count only at the start of a reply."""
        said, thoughts = "", list[Region]()
        for region in regions:
            if region.kind == "text":
                said += region.text
            elif region.kind == "said":
                said += f"\n\n{region.text}" if said.strip() else region.text
            elif region.kind != "thought":
                continue
            elif apart and (self._syntax.thought != THINK_TAGS or not (thoughts or said.strip())):
                thoughts.append(region)
            else:
                said += f"<think>{region.text}{'</think>' if region.closed else ''}"
        return said, thoughts

    def _ends_call(self, text: str) -> bool:
        return "close" in self._syntax.call and text.endswith(self._syntax.call["close"])

    def _call(self, region: Region, tools: Tools) -> ToolCall:
        typed = _with_types(tools) if self._syntax.function["content"] == "xml-inline" else None
        try:
            parsed = parse_response(self._syntax.mend(region.text), self._function, prefix="", tools=typed)
        except (ValueError, RecursionError, OverflowError):
            return MALFORMED
        match parsed:
            case {"call": {"function": {"name": name} as function}} if region.closed:
                return as_tool_call(name, function.get("arguments", function.get("parameters", {})))
        return MALFORMED


def _template(fields: dict[str, Field]) -> ResponseTemplate:
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


def _is_open_thought(regions: list[Region]) -> bool:
    return bool(regions) and regions[-1].kind == "thought" and not regions[-1].closed


def _with_types(tools: Tools) -> list[Any]:
    found = []
    for tool in tools or ():
        match tool:
            case {"function": {"name": name, "parameters": {"properties": dict(properties)} as root}}:
                schemas = {key: _typed(schema, root, ()) for key, schema in properties.items()}
                found.append({"name": name, "parameters": {"properties": schemas}})
    return found


def _typed(schema: Any, root: Any, followed: tuple[str, ...]) -> Any:
    """The schema in the words that the parser knows, which are `type` and `anyOf`."""
    match schema:
        case {"anyOf": [_, *_] as options} | {"oneOf": [_, *_] as options}:
            return {"anyOf": [_typed(option, root, followed) for option in options]}
        case {"type": _}:
            return schema
        case {"allOf": [first, *_]}:
            return _typed(first, root, followed)
        case {"$ref": str(pointer)} if pointer not in followed:
            target = root
            for key in pointer.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _typed(target, root, (*followed, pointer))
        case {"const": value}:
            return {"type": JSON_TYPES[type(value)]}
        case {"enum": list(values)}:
            return {"type": [JSON_TYPES[type(value)] for value in values]}
    return ANY_TYPE
