"""Tie sandboxes to the episodes that use them: they end with those, and their failures are those episodes'."""

import json
import re
import urllib.request
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from skyrl_verifiers.worker import traffic
from skyrl_verifiers.worker.adapter import NotAllowed, Play
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.process import off_loop
from skyrl_verifiers.worker.scoring import SCORING
from skyrl_verifiers.worker.threads import follow_into_threads
from skyrl_verifiers.worker.wire import REPLIES_PATH, Outcome

USES_PRIME = re.compile(r"\b((Threaded)?(Async)?SandboxClient\(|(SandboxEnv|PythonEnv|SandboxMixin)\b)")
# A call to the policy has its episode's id as the model's name.
EPISODE = re.compile(rb'"model":\s*"([\w-]+)')
GATEWAY_SECONDS = 120


@dataclass(eq=False)
class Tenancy:
    """Episodes that are played and scored together."""

    given: str
    """Their task and the environment's arguments."""
    replies: Callable[[], list[str]]
    """What the policy has written in them so far."""
    on_leaving: list[Callable[[], None]] = field(default_factory=list)
    failure: SandboxFailure | None = None
    ended: bool = False
    called: bool = False
    """Whether the policy has been called for any of them. Until then, every command is the environment's own."""

    def leave(self) -> None:
        for release in self.on_leaving:
            release()


_TENANCY: ContextVar[Tenancy | None] = ContextVar("tenancy", default=None)
_uncalled: dict[bytes, Tenancy] = {}


def note_call(body: bytes) -> None:
    """For each request that may be for the policy. Verifiers v1 sends them from a server that all episodes share."""
    for episode in EPISODE.findall(body) if _uncalled else ():
        if tenancy := _uncalled.pop(episode, None):
            tenancy.called = link.settings["policy_called"] = True


def current_tenancy() -> Tenancy | None:
    tenancy = _TENANCY.get()
    return None if tenancy is None or tenancy.ended else tenancy


def noted(failure: SandboxFailure, *tenants: Tenancy) -> SandboxFailure:
    """Apart from the exception, which the environment may swallow."""
    for tenancy in filter(None, [current_tenancy(), *tenants]):
        tenancy.failure = tenancy.failure or failure
    return failure


def require_sandboxes(advice: str = "") -> None:
    try:
        link.ask({"check": True})[1].close()
    except SandboxFailure as failure:
        raise NotAllowed(f"{failure} {advice}".strip()) from None


def replies_at(gateway: str, secret: str, episode: str) -> str:
    """Only the gateway has every reply, whichever client or process asked for it."""
    request = urllib.request.Request(f"{gateway}{REPLIES_PATH}/{episode}", None, {"Authorization": f"Bearer {secret}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, None, GATEWAY_SECONDS
        ) as answer:
            return answer.read().decode()
    except OSError as error:
        raise SandboxFailure(f"The gateway does not say what the policy wrote ({error}).") from error


def with_sandboxes(play: Play, args: dict[str, Any] | None = None, replies: Callable[[str], str] = str) -> Play:
    """For an environment that has loaded. If it will want a sandbox and none can start, that is raised now.

    `replies` gives the policy's text in an episode. A scripted policy needs none.
    """
    if link.is_local() and USES_PRIME.search(link.own_code()):
        require_sandboxes()
    traffic.BODY_READERS.add(note_call)
    follow_into_threads(_TENANCY)
    follow_into_threads(SCORING)
    arguments = json.dumps(args)

    async def playing(payload: str, episode_ids: list[str]) -> list[Outcome]:
        tenancy = Tenancy(payload + arguments, lambda: list(map(replies, episode_ids)))
        token = _TENANCY.set(tenancy)
        _uncalled.update(names := dict.fromkeys(map(str.encode, episode_ids), tenancy))
        try:
            outcomes = await play(payload, episode_ids)
        finally:
            _TENANCY.reset(token)
            tenancy.ended = True
            for name in names:
                _uncalled.pop(name, None)
            if tenancy.on_leaving:
                await off_loop(tenancy.leave)
        if failure := tenancy.failure:
            outcomes = [Outcome(error=str(failure), fatal=failure.fatal)] * len(outcomes)
        return [replace(outcome, warnings=list(link.warnings)) for outcome in outcomes] if link.warnings else outcomes

    return playing
