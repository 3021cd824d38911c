"""A `ToolEnv` shows the policy whatever a tool raises, and plays on. But a service that is down is a failure."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from skyrl_verifiers.worker.classic.lifecycle import LIFE, Life
from skyrl_verifiers.worker.classic.rubrics import members_of
from skyrl_verifiers.worker.outages import is_unreachable


def watch_tools(env: Any) -> None:
    for member in members_of(env):
        tools = getattr(member, "tool_map", {})
        tools.update({name: _watched(tool) for name, tool in tools.items() if inspect.isroutine(tool)})


def _watched(tool: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(tool)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with _noting_outages(kwargs):
            return tool(*args, **kwargs)

    @functools.wraps(tool)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with _noting_outages(kwargs):
            return await tool(*args, **kwargs)

    return awaited if inspect.iscoroutinefunction(tool) else watched


@contextmanager
def _noting_outages(arguments: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        chose_the_address = any(isinstance(value, str) and "://" in value for value in arguments.values())
        if is_unreachable(error) and not chose_the_address:
            LIFE.get(Life()).errors.append(error)
        raise
