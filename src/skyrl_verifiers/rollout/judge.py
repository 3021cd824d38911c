"""The run's judge, which answers in place of every model but the policy that an environment calls."""

import asyncio
import json
import pkgutil
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from skyrl_verifiers.config.judge import JudgeOptions
from skyrl_verifiers.config.registry import LOCAL_JUDGE
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.server_client import HttpAnswer, Server, ServerError, SettingNames, address_of, connected
from skyrl_verifiers.secrets import redact
from skyrl_verifiers.worker.judge_calls import RAN_OUT, flaw_of
from skyrl_verifiers.worker.outages import REFUSES_THE_REPLY
from skyrl_verifiers.worker.replies import error_body
from skyrl_verifiers.worker.traffic import Incoming

Judge = Callable[[str, dict[str, Any]], Awaitable[HttpAnswer]]
"""It is given a route, such as /chat/completions, and a request."""

KEYS = SettingNames("judge.base_url", "judge.api_key_var")
WORTH_REPEATING = (408, 409, 429, *range(500, 600))
REPLY_LIMITS = frozenset({"max_tokens", "max_completion_tokens"})
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0


@asynccontextmanager
async def judge_for(options: JudgeOptions, reporter: Reporter, lazy: bool = False) -> AsyncIterator[Judge | None]:
    """None if the run has no judge, and the environment's calls go where it sends them.

    If it is `lazy`, a model is loaded only at its first call.
    """
    if options.base_url:
        async with connected(address_of(options.base_url, options.api_key_var, KEYS)) as server:
            yield JudgeProxy(server, options, await server.sole_or_given(options.model, reporter)).answer
    elif options.model:

        @cache
        def local() -> Any:
            with reporter.progress(f"Loading the judge {options.model}"):
                return pkgutil.resolve_name(LOCAL_JUDGE)(options)

        yield (lambda route, request: local().answer(route, request)) if lazy else local().answer
    else:
        yield None


def error_answer(status: int, message: str) -> HttpAnswer:
    return HttpAnswer(status, json.dumps(error_body(message, "judge_failed")).encode())


class JudgeProxy:
    """A server, asked a few calls at a time, and again while it is busy or down."""

    def __init__(self, server: Server, options: JudgeOptions, model: str | None) -> None:
        self._server, self._options, self._model = server, options, model
        self._slots = asyncio.Semaphore(options.max_concurrent)
        self._closed_until = 0.0
        self._jitter = random.Random()

    async def answer(self, route: str, request: dict[str, Any]) -> HttpAnswer:
        request = request | {"model": self._model} if self._model else request
        for attempt in range(self._options.max_retries):
            answer = await self._ask(route, request)
            if answer.status not in WORTH_REPEATING or (answer.retry_after or 0) > self._options.timeout:
                return answer
            if answer.retry_after is None:
                await asyncio.sleep(min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE) * self._jitter.uniform(0.5, 1))
            else:  # A rate limit is the key's, so every call waits.
                self._closed_until = max(self._closed_until, time.monotonic() + answer.retry_after)
        return await self._ask(route, request)

    async def _ask(self, route: str, request: dict[str, Any]) -> HttpAnswer:
        async with self._slots:
            while (wait := self._closed_until - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            try:
                answer = await self._server.send(route, request, self._options.timeout)
            except ServerError as error:
                return error_answer(502, f"The judge at judge.base_url failed. {error}")
        flaw = flaw_of(Incoming(body=answer.body)) if answer.status == 200 else None
        if answer.status == 200 and flaw is None:
            return answer
        said = redact(flaw or answer.body.decode(errors="replace"))  # An error may quote the key.
        if answer.status == 400 and REFUSES_THE_REPLY.search(said) and request.keys() & REPLY_LIMITS:
            # The limit was chosen for another model, and may not fit into this one's context.
            return await self._ask(route, {name: request[name] for name in request.keys() - REPLY_LIMITS})
        status = 422 if flaw == RAN_OUT else answer.status if answer.status >= 400 else 502
        return replace(error_answer(status, f"The judge failed. {said}"), retry_after=answer.retry_after)
