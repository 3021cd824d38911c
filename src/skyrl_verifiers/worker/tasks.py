"""A task as it is exported, and what makes two tasks the same."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.limits import DEEPEST_JSON, LARGEST_TASK, is_nested_too_deeply
from skyrl_verifiers.worker.values import TYPED_ROW, Unstorable, restored, stored

# In the payload of a task for the completions API. Its `prompt` column is a chat like any other, as SkyRL needs.
PLAIN_ROW = "__plain_text__"
# From 0.1.10 on, Verifiers keeps such a prompt as messages too, and joins their texts with this.
BETWEEN_MESSAGES = "\n\n"
NOT_EXPORTED = "tasks_lost_in_export"
# Columns that say where a classic row stands.
CLASSIC_LABELS = ("example_id", "id", "src_id")
# These say where a v1 task stands and what it is called. Tasks that differ in nothing else are the same task.
V1_LABELS = ("idx", "id", "name")
SEED = re.compile(r"(.*_)?seeds?(_.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class LoadedTask:
    prompt: list[dict[str, Any]]
    payload: dict[str, Any]
    """All that is needed to play the task."""
    content: dict[str, Any]
    """The payload without positions and labels: what makes two tasks the same."""


def _check_depth(payload: dict[str, Any]) -> None:
    if is_nested_too_deeply(payload):
        raise UserError(
            f"One of its tasks is nested over {DEEPEST_JSON} levels deep. Keep such data as text.", NOT_EXPORTED
        )


def stored_text(payload: dict[str, Any]) -> str:
    _check_depth(payload)
    if len(text := json.dumps(payload)) > LARGEST_TASK:
        raise UserError(
            f"One of its tasks is over {LARGEST_TASK >> 20} MiB. Let the task name a file instead.", NOT_EXPORTED
        )
    return text


def content_hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def without_seeds(value: Any) -> Any:
    """A task's content, less the fields that are named as random seeds."""
    if not isinstance(value, dict):
        return value
    kept = {name: item for name, item in value.items() if not SEED.fullmatch(str(name))}
    if isinstance(kept.get("info"), str):  # Classic environments may keep it as JSON text.
        with suppress(ValueError):
            kept["info"] = json.loads(kept["info"])
    return {name: without_seeds(item) for name, item in kept.items()}


def classic_task(row: dict[str, Any], plain: bool = False) -> LoadedTask:
    """`plain` says that it is for the completions API."""
    messages = [{"role": "user", "content": row["prompt"]}] if isinstance(row.get("prompt"), str) else row.get("prompt")
    if not isinstance(messages, list):
        raise UserError("One of its tasks has no prompt. Give each a string or a list of messages.", NOT_EXPORTED)
    prompt = [{"role": message["role"], "content": content_of(message.get("content"))} for message in messages]
    _check_depth(row)
    for name in sorted(row.keys() & {TYPED_ROW, PLAIN_ROW}):
        raise UserError(f"It has a column named {name}, which is one of ours. Rename the column.", NOT_EXPORTED)
    try:
        payload = stored(row)
    except Unstorable as error:
        raise unstorable(str(error)) from error
    content = {name: value for name, value in payload.items() if name not in CLASSIC_LABELS}
    marked = {PLAIN_ROW: True, **payload} if plain else payload
    return LoadedTask(prompt or [{"role": "user", "content": ""}], marked, content)


def classic_row(payload: dict[str, Any]) -> dict[str, Any]:
    """As its environment made it."""
    return restored({name: value for name, value in payload.items() if name != PLAIN_ROW})


def unstorable(kind: str) -> UserError:
    return UserError(
        f"One of its tasks holds a {kind}, which cannot be stored. Keep it as text, numbers or bytes.", NOT_EXPORTED
    )


def content_of(content: Any) -> str | list[dict[str, Any]]:
    """A message's text, or its parts if one is an image. They come as dicts in classic Verifiers, and models in v1."""
    if not isinstance(content, list):
        return content or ""
    # `datasets` may leave parts of different shapes as JSON text.
    parts = [_part(json.loads(part) if isinstance(part, str) else dict(part)) for part in content]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") == "text":
        return {"type": "text", "text": part["text"]}
    if part.get("type") == "image_url" and (source := part.get("image_url")):
        return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else dict(source)["url"]}}
    raise UserError(
        f"Its prompts hold a part of the type '{part.get('type')}'. Only text and image_url can be trained on.",
        NOT_EXPORTED,
    )
