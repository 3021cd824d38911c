"""Verifiers and its MCP client fail an episode over a lone surrogate, before the gateway could replace it."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mcp.client import streamable_http

from skyrl_verifiers.worker.text import mended
from skyrl_verifiers.worker.v1.internals import graph, interception_server


def mend_messages() -> None:
    interception_server.from_json = _mending(interception_server.from_json)
    tool_client: Any = streamable_http
    read_result = tool_client.jsonrpc_message_adapter.validate_json
    tool_client.jsonrpc_message_adapter = SimpleNamespace(validate_json=_mending(read_result))
    message_hash = graph.message_hash

    def hashed(message: Any) -> str:
        """A task's interceptors are given its messages before any request is."""
        try:
            return message_hash(message)
        except UnicodeEncodeError:
            return message_hash(type(message).model_validate(mended(message.model_dump())))

    graph.message_hash = hashed


def _mending(read: Callable[..., Any]) -> Callable[..., Any]:
    """Pydantic's JSON parser refuses a lone surrogate, and Python's does not."""

    def lenient(text: str | bytes, **options: Any) -> Any:
        try:
            return read(text, **options)
        except ValueError:
            return read(json.dumps(mended(json.loads(text))), **options)

    return lenient
