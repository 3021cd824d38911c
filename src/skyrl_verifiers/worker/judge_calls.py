"""An environment's calls to models other than the policy: judges, simulated users and opponents.

Each is counted, and sent to the run's judge if it has one. An environment may turn a failed call into a reward of 0, so
a call that stays unanswered fails the work that made it, whatever the environment does with the error.
"""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn
from urllib.parse import urlsplit

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker import traffic
from skyrl_verifiers.worker.outages import LIMIT_TOO_LARGE, REFUSES_THE_REPLY
from skyrl_verifiers.worker.threads import follow_into_threads
from skyrl_verifiers.worker.traffic import Incoming, Outgoing, Route, excerpt, json_object
from skyrl_verifiers.worker.wire import CONVERSATION_HEADER, EPISODE_HEADER, JUDGE_PATH, MODEL_FIELD

# The routes of an OpenAI-compatible server that a judge can take over, and then those that it cannot.
JUDGE_ROUTE = re.compile(r"(/chat/completions|/completions|/responses|/messages)/?$")
MODEL_ROUTE = re.compile(rf"{JUDGE_ROUTE.pattern}|(/embeddings|[gG]enerateContent|/api/(chat|generate))/?$")
MODEL_KEYS = tuple(
    f"{provider}_API_KEY"
    for provider in (
        *("OPENAI", "OPENROUTER", "PRIME", "ANTHROPIC", "GEMINI", "GROQ", "TOGETHER", "DEEPSEEK", "MISTRAL"),
        *("FIREWORKS", "XAI", "JUDGE"),
    )
)
LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
RAN_OUT = "It ran out of tokens before it gave a reply"
NO_KEY = "skyvf-no-key-for-"
OWN_JUDGE = " Check its address and its key, or choose another judge with judge.base_url or judge.model."


@dataclass(eq=False)
class OpenQuestion:
    """A call that has no answer, or none yet. Asking the same again can still get one."""

    question: tuple[str, str]
    problem: str
    ended: float = math.inf


@dataclass(eq=False)
class Ledger:
    """The calls that one piece of work has made."""

    root: "Ledger | None"
    """That of the whole request, if this is a part of one."""
    episode: str
    asked: int = 0
    unanswered: list[OpenQuestion] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    """As `Outcome.judge_calls` holds them. Only a root has any."""

    @property
    def problem(self) -> str | None:
        return next((one.problem for one in self.unanswered if one.problem), None)


_LEDGER: ContextVar[Ledger | None] = ContextVar("ledger", default=None)
_open_ledgers: set[Ledger] = set()
_to_judge = False


@contextmanager
def keeping_ledger(episodes: Sequence[str] = ()) -> Iterator[Ledger]:
    """What is still unanswered at its end is passed to the root."""
    outer = _LEDGER.get()
    ledger = Ledger(outer.root or outer, outer.episode) if outer else Ledger(None, next(iter(episodes), ""))
    token = _LEDGER.set(ledger)
    _open_ledgers.add(ledger)
    try:
        yield ledger
    finally:
        _open_ledgers.discard(ledger)
        _LEDGER.reset(token)
        if ledger.root:
            ledger.root.unanswered += ledger.unanswered


def watch_calls(gateway: str | None, secret: str, to_judge: bool) -> None:
    """`gateway` is None if no episode will be played. Then, and with a judge, an environment loads without its keys."""
    global _to_judge
    _to_judge = to_judge
    if to_judge or gateway is None:
        os.environ |= {name: NO_KEY + name for name in MODEL_KEYS if not os.environ.get(name)}
    traffic.route_with(CallRouter(gateway, secret, to_judge))
    follow_into_threads(_LEDGER)


def has_judge() -> bool:
    """Whether the run's judge answers, so that the environment needs no endpoint and no key of its own."""
    return _to_judge


@dataclass(frozen=True)
class CallRouter:
    gateway: str | None
    secret: str
    to_judge: bool

    def __call__(self, request: Outgoing) -> Route | None:
        at_gateway = self.gateway is not None and request.url.startswith(self.gateway)
        # A v1 harness calls the policy by way of a server of Verifiers' own.
        is_near = at_gateway or urlsplit(request.url).hostname in LOOPBACK
        if (at_gateway and not self.to_judge) or (is_near and MODEL_FIELD.search(request.body)):
            return None
        path, model = urlsplit(request.url).path, model_called(request)
        ended = _recorder(request, model, self.to_judge) if model else lambda incoming: None
        if model and self.gateway and self.to_judge and (route := JUDGE_ROUTE.search(path)):
            # No header of the environment's is kept, so no provider's key reaches another.
            headers = {"Authorization": f"Bearer {self.secret}", "Content-Type": "application/json"}
            headers[EPISODE_HEADER] = ledger.episode if (ledger := _LEDGER.get()) else ""
            return Route(self.gateway + JUDGE_PATH + route[1], headers, ended)
        if missing := re.search(rf"{NO_KEY}(\w+)", " ".join(map(str, [request.url, *request.headers.values()]))):
            _refuse(ended, f"It calls {_host(request)}{path} with no key. Export {missing[1]}.")
        return Route(ended=ended) if model else None


def refuse_call(request: Outgoing, why: str) -> NoReturn:
    """In place of sending it. If it is a call to a model, that stays unanswered."""
    model = model_called(request)
    _refuse(_recorder(request, model, _to_judge) if model else lambda incoming: None, why)


def _refuse(ended: Callable[[Incoming], None], why: str) -> NoReturn:
    ended(Incoming(error=(error := ConnectionRefusedError(why))))
    raise error


def model_called(request: Outgoing) -> str | None:
    """The model and its host, if the request is a call to one."""
    path = urlsplit(request.url).path
    if request.method != "POST" or not MODEL_ROUTE.search(path):
        return None
    body = request.fields
    name = body.get("model")
    # Other services have routes such as /messages and /responses too.
    if name is None and not ("/chat/completions" in path or body.keys() & {"prompt", "contents"}):
        return None
    return f"{name} at {_host(request)}" if name else f"a model at {_host(request)}"


def _host(request: Outgoing) -> str:
    return urlsplit(request.url).netloc.rpartition("@")[2]


def _nearest_open_ledger() -> Ledger | None:
    """None for a thread or a task that outlives its episode, as it does not say whom it works for."""
    if (ledger := _LEDGER.get()) is None:
        return None
    return next((one for one in (ledger, ledger.root) if one in _open_ledgers), None)


def _recorder(request: Outgoing, model: str, to_judge: bool) -> Callable[[Incoming], None]:
    start, own = time.monotonic(), _nearest_open_ledger()
    question = model, str(request.fields.get("messages") or request.body)
    asking = OpenQuestion(question, f"The environment did not wait for the answer of {model}. Raise its time limit.")
    # Verifiers records the failure of a v1 agent itself, from a server that works for all episodes.
    of_an_agent = CONVERSATION_HEADER in request.headers
    if own and not of_an_agent:
        own.asked += 1
        own.unanswered.append(asking)

    def ended(incoming: Incoming) -> None:
        asking.ended, problem = time.monotonic(), _problem(request, incoming)
        ledgers = [own] if own else list(_open_ledgers)
        for one in ledgers[:1]:
            read, written = _tokens(incoming.fields)
            cost = {"prompt_tokens": read, "reply_tokens": written, "seconds": asking.ended - start}
            (one.root or one).calls.append({"model": model, "answered": problem is None, **cost})
        # The environment's own judge would refuse this reply every time. The run's may just be too small.
        if problem is None or (not to_judge and _refuses_the_reply(incoming)):
            earlier = (one for ledger in ledgers for one in ledger.unanswered if one.ended <= start)
            for answered in (asking, *(one for one in earlier if one.question == question)):
                answered.problem = ""
        elif not of_an_agent:
            asking.problem = f"A call to {model} got no answer. {problem.rstrip('.')}.{'' if to_judge else OWN_JUDGE}"
            for ledger in () if own else ledgers:
                ledger.asked += 1
                ledger.unanswered.append(asking)

    return ended


def _problem(request: Outgoing, incoming: Incoming) -> str | None:
    if incoming.error:
        return describe(incoming.error)
    if incoming.status is not None and incoming.status < 300:
        return flaw_of(incoming) if incoming.body and JUDGE_ROUTE.search(urlsplit(request.url).path) else None
    error = incoming.fields.get("error")
    said = error.get("message") if isinstance(error, dict) else incoming.body.decode(errors="replace")
    return f"Status {incoming.status}: {excerpt(said)}"


def flaw_of(answer: Incoming) -> str | None:
    """Why an answer with status 200, whole or as events, is no reply. Some servers report errors so."""
    body, whole = answer.body, answer.fields
    events = (json_object(line.removeprefix(b"data:")) for line in body.splitlines() if line.startswith(b"data:"))
    parts = [whole] if whole else list(filter(None, events))
    if not parts or whole.get("choices") == []:
        return f"Its answer holds no reply: {excerpt(body.decode(errors='replace'))}"
    if error := next((part["error"] for part in parts if part.get("error")), None):
        return f"Its answer is an error: {excerpt(error)}"
    match whole.get("choices"):
        case [{"finish_reason": "length" | "error" as reason, "message": dict(message)}, *_]:
            if not (message.get("content") or message.get("tool_calls")):
                return RAN_OUT if reason == "length" else "Its reply ended with an error"
    return None


def _refuses_the_reply(incoming: Incoming) -> bool:
    text = incoming.body.decode(errors="replace")
    return incoming.status == 400 and bool(REFUSES_THE_REPLY.search(text)) and not LIMIT_TOO_LARGE.search(text)


def _tokens(answer: dict[str, Any]) -> tuple[int, int]:
    match answer.get("usage"):
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return read, written
        case {"input_tokens": int(read), "output_tokens": int(written)}:
            return read, written
    return 0, 0
