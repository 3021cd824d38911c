"""An environment's calls to models other than the policy: judges, simulated users and opponents.

Each is counted, and sent to the run's judge if it has one. An environment may turn a failed call into a reward of 0, so
a call that stays unanswered fails the work that made it, whatever the environment does with the error.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from skyrl_verifiers.errors import describe
from skyrl_verifiers.types import JudgeCall
from skyrl_verifiers.worker import traffic
from skyrl_verifiers.worker.outages import REFUSES_THE_REPLY
from skyrl_verifiers.worker.traffic import Incoming, Outgoing, Route, json_object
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
NO_KEY = "skyvf-no-key-for-"
OWN_JUDGE = "Check its address and its key, or choose another judge with judge.base_url or judge.model."
LONGEST_ANSWER = 300


@dataclass(eq=False)
class Ledger:
    """The calls that one piece of work has made."""

    outer: "Ledger | None"
    episode: str
    calls: list[JudgeCall] = field(default_factory=list)
    """With those of the work inside it."""
    unanswered: dict[str, str] = field(default_factory=dict)
    """Why each question has no answer. Asking again, also of another model, can still get one."""

    @property
    def problem(self) -> str | None:
        return next(iter(self.unanswered.values()), None)


_LEDGER: ContextVar[Ledger | None] = ContextVar("ledger", default=None)
_open_ledgers: set[Ledger] = set()
_routers: list["CallRouter"] = []


@contextmanager
def keeping_ledger(episodes: Sequence[str] = ()) -> Iterator[Ledger]:
    outer = _LEDGER.get()
    token = _LEDGER.set(ledger := Ledger(outer, outer.episode if outer else next(iter(episodes), "")))
    _open_ledgers.add(ledger)
    try:
        yield ledger
    finally:
        _open_ledgers.discard(ledger)
        _LEDGER.reset(token)
        if outer:
            outer.calls += ledger.calls


def watch_calls(gateway: str | None, secret: str, to_judge: bool) -> None:
    """`gateway` is None if no episode will be played. Then, and with a judge, an environment loads without its keys."""
    if to_judge or gateway is None:
        os.environ |= {name: NO_KEY + name for name in MODEL_KEYS if not os.environ.get(name)}
    _routers[:] = [CallRouter(gateway, secret, to_judge)]
    traffic.route_with(_routers[0])
    _pass_ledger_to_threads()


def has_judge() -> bool:
    """Whether the run's judge answers, so that the environment needs no endpoint and no key of its own."""
    return any(router.to_judge for router in _routers)


@dataclass(frozen=True)
class CallRouter:
    gateway: str | None
    secret: str
    to_judge: bool

    def __call__(self, request: Outgoing) -> Route | None:
        at_gateway = self.gateway is not None and request.url.startswith(self.gateway)
        if at_gateway and (not self.to_judge or MODEL_FIELD.search(request.body)):
            return None
        path, model = urlsplit(request.url).path, model_called(request)
        ended = _recorder(request, model, self.to_judge) if model else lambda incoming: None
        if model and self.gateway and self.to_judge and (route := JUDGE_ROUTE.search(path)):
            # No header of the environment's is kept, so no provider's key reaches another.
            headers = {"Authorization": f"Bearer {self.secret}", "Content-Type": "application/json"}
            headers[EPISODE_HEADER] = ledger.episode if (ledger := _LEDGER.get()) else ""
            return Route(self.gateway + JUDGE_PATH + route[1], headers, ended)
        if missing := re.search(rf"{NO_KEY}(\w+)", " ".join(map(str, [request.url, *request.headers.values()]))):
            error = ConnectionRefusedError(f"It calls {_host(request)}{path} with no key. Export {missing[1]}.")
            ended(Incoming(error=error))
            raise error
        return Route(ended=ended) if model else None


def model_called(request: Outgoing) -> str | None:
    """The model and its host, if the request is a call to one."""
    path = urlsplit(request.url).path
    if request.method != "POST" or not MODEL_ROUTE.search(path):
        return None
    name = json_object(request.body).get("model")
    if name is None and path.rstrip("/").endswith("/messages"):  # Mail and chat services have such a route too.
        return None
    return f"{name} at {_host(request)}" if name else f"a model at {_host(request)}"


def _host(request: Outgoing) -> str:
    return urlsplit(request.url).netloc.rpartition("@")[2]


def _recorder(request: Outgoing, model: str, to_judge: bool) -> Callable[[Incoming], None]:
    start, own = time.monotonic(), _LEDGER.get()
    question = str(json_object(request.body).get("messages") or request.body)
    # Verifiers fails a v1 agent's episode itself, from a server that works for all episodes.
    of_an_agent = CONVERSATION_HEADER in request.headers

    def ended(incoming: Incoming) -> None:
        answer, ledger = json_object(incoming.body), own
        problem = _problem(incoming, answer)
        while ledger and ledger not in _open_ledgers:
            ledger = ledger.outer
        # A thread or a task of the environment's own does not say whom it works for.
        ledgers = [ledger] if ledger else list(_open_ledgers)
        for one in ledgers[:1]:
            one.calls.append(JudgeCall(model, problem is None, *_tokens(answer), time.monotonic() - start))
        for one in () if of_an_agent else ledgers:
            if problem is None or _refuses_the_reply(incoming):
                one.unanswered.pop(question, None)
            else:
                advice = "" if to_judge else f" {OWN_JUDGE}"
                one.unanswered[question] = f"A call to {model} got no answer. {problem.rstrip('.')}.{advice}"

    return ended


def _problem(incoming: Incoming, answer: dict[str, Any]) -> str | None:
    if incoming.error:
        return describe(incoming.error)
    if incoming.status == 200 and not answer.get("error"):
        return None
    error = answer.get("error")
    said = error.get("message") if isinstance(error, dict) else incoming.body.decode(errors="replace")
    return f"Status {incoming.status}: {' '.join(str(said).split())[:LONGEST_ANSWER]}"


def _refuses_the_reply(incoming: Incoming) -> bool:
    return incoming.status == 400 and bool(REFUSES_THE_REPLY.search(incoming.body.decode(errors="replace")))


def _tokens(answer: dict[str, Any]) -> tuple[int, int]:
    match answer.get("usage"):
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return read, written
        case {"input_tokens": int(read), "output_tokens": int(written)}:
            return read, written
    return 0, 0


def _pass_ledger_to_threads() -> None:
    """Environments call a blocking client from a pool of threads, which does not pass context variables on."""
    submit = ThreadPoolExecutor.submit

    def with_ledger(ledger: Ledger | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _LEDGER.set(ledger)
        return work(*args, **kwargs)

    def submitting(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, with_ledger, _LEDGER.get(), work, *args, **kwargs)

    ThreadPoolExecutor.submit = submitting  # type: ignore[method-assign, assignment]
