"""A teacher behind a vLLM server: SkyRL's client for it, and what the server says of its model."""

import json
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from skyrl.train.opd import TeacherConfig, VLLMTeacherClient

from skyrl_verifiers.config.teacher import SERVER, TEACHER
from skyrl_verifiers.errors import UserError, describe


def served_teacher(teacher: TeacherConfig) -> tuple[VLLMTeacherClient, int | None]:
    """It refuses a server that is down, or that lacks the model."""
    client = VLLMTeacherClient(
        teacher.model,
        server_url=teacher.server_url,
        max_concurrency=teacher.max_concurrency,
        request_timeout_s=teacher.request_timeout_s,
        max_retries=teacher.max_retries,
    )
    return client, longest_row(client.server_url, teacher.model, teacher.request_timeout_s)


def longest_row(url: str, model: str, seconds: float) -> int | None:
    """vLLM samples one token after the row that it reads, and that too must fit its window."""
    try:
        windows = {entry["id"]: entry.get("max_model_len") for entry in _ask(f"{url}/v1/models", None, seconds)["data"]}
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        keyed = isinstance(error, HTTPError) and error.code in (401, 403)
        fix = "SkyRL's client sends no key, so serve it without one" if keyed else f"Start it, or correct {SERVER}"
        raise UserError(f"The teacher's server at {url} does not list its models. {describe(error)}. {fix}.") from error
    if model not in windows:
        raise UserError(f"The server at {url} has no model '{model}'. Set {TEACHER} to one of: {', '.join(windows)}.")
    return windows[model] - 1 if windows[model] else None


def text_of(url: str, model: str, ids: list[int], seconds: float) -> str | None:
    """What the server makes of these ids, which is nothing if it refuses them. None if it has no route."""
    try:
        return _ask(f"{url}/detokenize", {"model": model, "tokens": ids}, seconds)["prompt"]
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        if isinstance(error, HTTPError) and error.code in (400, 404, 405):
            return "" if error.code == 400 else None
        raise UserError(f"The teacher's server at {url} failed. {describe(error)}. Look at its log.") from error


def _ask(url: str, body: dict[str, Any] | None, seconds: float) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None)
    request.add_header("Content-Type", "application/json")
    # Past any proxy, as SkyRL's client goes.
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=seconds) as response:
        return json.load(response)
