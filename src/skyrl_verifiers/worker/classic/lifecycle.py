"""Run an environment's `@vf.cleanup` and `@vf.teardown` handlers once each, however an episode or a run ends.

Releases up to 0.1.11 clean up only after an episode that ends in order, and every release stops at the first handler
that raises. Teardown is left to an exit handler, by when the event loop that owns the environment's clients has closed.
"""

import functools
import inspect
import sys
import time
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.worker.classic.rubrics import members_of, rubrics_of


@dataclass
class Lifecycle:
    """How far one episode has come."""

    env: Any = None
    """The environment that plays it, which may be a member of a group. It is known from 0.1.8 on."""
    state: Any = None
    started: float = field(default_factory=time.monotonic)
    cleaned: bool = False
    errors: list[BaseException] = field(default_factory=list)
    """Failures that were not let out of the rollout: a tool's, or that of a handler which the score may need."""

    async def clean_up(self) -> None:
        """The environment's handlers, unless the release has run them."""
        if self.env is not None and not self.cleaned:
            await getattr(self.env, _cleanup_method(self.env))(self.state)

    async def clean_up_rubric(self, rubric: Any) -> None:
        if self.state is not None and hasattr(rubric, "cleanup"):
            await _sparing(rubric.cleanup)(self.state)


LIFECYCLE: ContextVar[Lifecycle] = ContextVar("life")


@asynccontextmanager
async def managed(env: Any) -> AsyncIterator[None]:
    members = [member for member in members_of(env) if hasattr(member, "_teardown")]
    for member in members:
        _watch(member)
    for holder in (*members, *dict.fromkeys(rubrics_of(env))):
        for handlers in (getattr(holder, name, []) for name in ("_cleanup_handlers", "_teardown_handlers")):
            handlers[:] = map(_sparing, handlers)
    try:
        yield
    finally:
        for member in members:
            teardown, member._teardown = member._teardown, _torn_down
            await _sparing(teardown)()


async def _torn_down() -> None:
    """What the release's exit handler finds."""


def _cleanup_method(env: Any) -> str:
    return "_cleanup" if hasattr(env, "_cleanup") else "cleanup"


def _watch(env: Any) -> None:
    init_state, cleanup = env.init_state, getattr(env, _cleanup_method(env))

    async def initialising(*args: Any, **kwargs: Any) -> Any:
        state, life = await init_state(*args, **kwargs), LIFECYCLE.get(Lifecycle())
        if life.env is None:
            life.env, life.state = env, state
        return state

    async def cleaning(*args: Any, **kwargs: Any) -> None:
        life = LIFECYCLE.get(Lifecycle())
        life.cleaned |= life.env is env
        await cleanup(*args, **kwargs)

    def timing_out(state: Any) -> None:
        """Verifiers takes any `TimeoutError` for the environment's own limit, also that of a call to a service."""
        life, error, limit = LIFECYCLE.get(Lifecycle()), sys.exception(), getattr(env, "timeout_seconds", None)
        if isinstance(error, TimeoutError) and (limit is None or time.monotonic() - life.started < limit):
            life.errors.append(error)
        mark_timed_out(state)

    env.init_state = initialising
    setattr(env, _cleanup_method(env), cleaning)
    if hasattr(env, "mark_timed_out"):
        mark_timed_out, env.mark_timed_out = env.mark_timed_out, timing_out


def _sparing(handler: Callable[..., Any]) -> Callable[..., Any]:
    """A handler whose error does not keep the next from running."""

    @functools.wraps(handler)
    async def spared(*args: Any, **kwargs: Any) -> None:
        try:
            if inspect.isawaitable(result := handler(*args, **kwargs)):
                await result
        except Exception as error:
            traceback.print_exc()
            LIFECYCLE.get(Lifecycle()).errors.append(error)

    return spared
