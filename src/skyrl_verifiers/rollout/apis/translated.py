"""What the translations share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.errors import did_you_mean
from skyrl_verifiers.rollout.fields import NOT_OFFERED, THE_RUNS, refuse
from skyrl_verifiers.rollout.protocol import BadRequest

Body = dict[str, Any]

# Verifiers puts an agent's sampling settings into its calls, whatever their API.
OF_AN_AGENT = (*THE_RUNS, "stop", "chat_template_kwargs")
THINKING = (
    "The environment's model calls say how much to think, which is not used. The run's chat format decides that, by "
    "generator.chat_template_kwargs."
)
WEB_TOOL = (
    "The environment offers its provider's own web tool. Nothing here could run it, so the model is not shown it."
)


@dataclass
class Translated:
    chat: Body
    warnings: dict[str, str] = field(default_factory=dict)
    """By the name of what gave way to the run."""


def as_they_are(given: Body, names: Collection[str]) -> Translated:
    """Begin with the fields that a chat has too."""
    return Translated({name: given[name] for name in (*names, *OF_AN_AGENT) if name in given})


def given_fields(body: Body, known: Collection[str]) -> Body:
    """Those that are not empty. An unknown one is refused."""
    given = {name: value for name, value in body.items() if value not in (None, [], {})}
    for name in given.keys() - {*known, *OF_AN_AGENT}:
        refuse(f"the field '{name}'", NOT_OFFERED + did_you_mean(name, known))
    return given


def objects(value: Any, what: str) -> list[Body]:
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise BadRequest(f"A model call's {what} must be a list of objects.")
    return value


def function(name: Any, description: Any, parameters: Any) -> Body:
    parts = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in parts.items() if value is not None}}


def tool_call(call_id: Any, name: Any, arguments: Any) -> Body:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
