"""Every name that we use from Verifiers v1 and that `verifiers.v1` does not export, and those of pydantic and MCP.

`tests/test_contracts.py` fails when an upgrade moves one. Those that differ by release are in `release_internals`.
"""
# ruff: noqa: F401

import functools
import importlib
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from mcp.client import streamable_http
from pydantic_core import to_json
from verifiers.v1 import graph
from verifiers.v1.clients.client import SESSION_ID_HEADER, Client
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.errors import model_error
from verifiers.v1.interception import server as interception_server
from verifiers.v1.mcp import launch as mcp_launch
from verifiers.v1.rollout import Rollout
from verifiers.v1.runtimes import runtime_is_local

from skyrl_verifiers.worker.replies import well_formed_json
from skyrl_verifiers.worker.v1.release_internals import (
    bound_tool_message,
    call_mcp,
    connect_mcp,
    resolve_api_key,
    resolve_client,
)

# The methods through which a runtime starts a process.
RUNTIME_COMMANDS = ("run", "open_process", "run_background")


def take_over_scoring(score: Callable[..., Awaitable[None]]) -> None:
    """A rollout that closes calls `score(task.score, trace, runtime, seconds)`, which must keep to that limit."""
    close = Rollout.close

    async def closing(rollout: Any) -> Any:
        task, limits = rollout.task, rollout._timeouts
        scored = functools.partial(score, task.score, seconds=limits.scoring)
        rollout.task = SimpleNamespace(data=task.data, finalize=task.finalize, score=scored)
        rollout._timeouts = replace(limits, scoring=None)
        try:
            return await close(rollout)
        finally:
            rollout.task, rollout._timeouts = task, limits

    Rollout.close = closing


def open_no_tunnel(env: Any) -> None:
    env._requires_tunnel = lambda shared: False


def cache_factory_signatures() -> None:
    """For each message of a trace, pydantic parses the signature of `list` anew, and copies `sys.modules` to do so."""
    with suppress(ImportError, AttributeError):  # An environment may bring any release of pydantic.
        fields: Any = importlib.import_module("pydantic._internal._fields")
        inspected = fields.takes_validated_data_argument
        cached = functools.lru_cache(maxsize=256)(inspected)
        fields.takes_validated_data_argument = lambda made: (cached if isinstance(made, type) else inspected)(made)


def accept_lone_surrogates() -> None:
    """Verifiers and its MCP client fail an episode over one, before the gateway could replace it."""
    tool_client: Any = streamable_http
    message_hash = graph.message_hash

    def lenient(read: Callable[..., Any], text: str | bytes, **options: Any) -> Any:
        """Pydantic's JSON parser refuses it, and Python's does not."""
        try:
            return read(text, **options)
        except ValueError:
            return read(well_formed_json(json.loads(text)), **options)

    def hashed(message: Any) -> str:
        """A task's interceptors are given its messages before any request is."""
        try:
            return message_hash(message)
        except UnicodeEncodeError:
            return message_hash(message.model_validate_json(well_formed_json(message.model_dump())))

    interception_server.from_json = functools.partial(lenient, interception_server.from_json)
    graph.message_hash = hashed
    if reader := getattr(tool_client, "jsonrpc_message_adapter", None):  # From MCP 2 on.
        read_result = functools.partial(lenient, reader.validate_json)
        tool_client.jsonrpc_message_adapter = SimpleNamespace(validate_json=read_result)
