"""A `ToolEnv` shows the policy whatever a tool raises, and plays on. But a service that is down is a failure."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from skyrl_verifiers.worker.classic.lifecycle import LIFECYCLE, Lifecycle
from skyrl_verifiers.worker.classic.rubrics import members_of
from skyrl_verifiers.worker.outages import is_unreachable

URL = re.compile(r"\s*[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def watch_tools(env: Any) -> None:
    for member in members_of(env):
        tools, hidden = getattr(member, "tool_map", {}), getattr(member, "skipped_args", {})
        tools.update({name: _watched(tool, hidden.get(name, ())) for name, tool in tools.items() if callable(tool)})


def _watched(tool: Callable[..., Any], hidden: Collection[str]) -> Callable[..., Any]:
    """`hidden` names the arguments that the environment gives, and not the policy."""

    async def finish(result: Awaitable[Any], chosen: list[Any]) -> Any:
        with _noting_outages(chosen):
            return await result

    def watched(*args: Any, **kwargs: Any) -> Any:
        with _noting_outages(chosen := [value for name, value in kwargs.items() if name not in hidden]):
            result = tool(*args, **kwargs)
        return finish(result, chosen) if inspect.isawaitable(result) else result

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await watched(*args, **kwargs)

    if inspect.isroutine(tool) or isinstance(tool, functools.partial):
        return functools.wraps(tool)(awaited if inspect.iscoroutinefunction(tool) else watched)
    return _WatchedObject(tool, watched)


class _WatchedObject:
    """A callable object, whose attributes the environment may still use."""

    def __init__(self, tool: Any, watched: Callable[..., Any]) -> None:
        vars(self).update(__wrapped__=tool, skyvf_watched=watched)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.skyvf_watched(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


@contextmanager
def _noting_outages(chosen: list[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_unreachable(error) and not _holds_a_url(chosen):  # The policy may have made the address up.
            LIFECYCLE.get(Lifecycle()).errors.append(error)
        raise


def _holds_a_url(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_a_url, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(URL.match(value))
