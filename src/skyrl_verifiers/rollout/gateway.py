"""The endpoint that environments call. It listens on one address and requires a secret."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from typing import Any

from aiohttp import web

from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.images import BadImage
from skyrl_verifiers.reporter import logger
from skyrl_verifiers.rollout import protocol
from skyrl_verifiers.rollout.apis.anthropic import from_messages
from skyrl_verifiers.rollout.apis.responses import from_responses
from skyrl_verifiers.rollout.apis.translated import Translated
from skyrl_verifiers.rollout.chat.format import UnfitChat
from skyrl_verifiers.rollout.fields import overruled, refusal
from skyrl_verifiers.rollout.judge import Judge
from skyrl_verifiers.rollout.policy import PolicyError, TokenPolicy
from skyrl_verifiers.rollout.session import OutOfBudget, Session
from skyrl_verifiers.types import Failure, FailureKind
from skyrl_verifiers.worker import apis, replies
from skyrl_verifiers.worker.limits import LARGEST_REQUEST
from skyrl_verifiers.worker.traffic import json_object
from skyrl_verifiers.worker.wire import (
    CONVERSATION_HEADER,
    EPISODE_HEADER,
    JUDGE_PATH,
    MODEL_FIELD,
    MODEL_NAME,
    REPLIES_PATH,
)

TEXT_ROUTE, MESSAGES_ROUTE, RESPONSES_ROUTE = "/v1/completions", f"/v1{apis.MESSAGES}", f"/v1{apis.RESPONSES}"
# Each route, and how a call to it is read.
ROUTES: dict[str, Callable[[dict[str, Any]], Translated]] = {
    "/v1/chat/completions": Translated,
    TEXT_ROUTE: Translated,
    MESSAGES_ROUTE: from_messages,
    RESPONSES_ROUTE: from_responses,
}
COUNTING = {f"{MESSAGES_ROUTE}/count_tokens": from_messages, f"{RESPONSES_ROUTE}/input_tokens": from_responses}
LONGEST_MODEL_FIELD = 100


class Gateway:
    """An environment may swallow an error and score the episode anyway, so each error is also kept on its session."""

    def __init__(self, host: str = "127.0.0.1", warn: Callable[[str], None] = logger.warning) -> None:
        self.secret = secrets.token_urlsafe(24)
        self.base_url = ""
        self._host, self._warn = host, warn
        self._sessions: dict[str, tuple[Session, set[asyncio.Task]]] = {}
        self._warned_of: set[str] = set()

    @asynccontextmanager
    async def serving(self, judge: Judge | None = None) -> AsyncIterator[None]:
        app = web.Application(middlewares=[self._require_secret])
        app.add_routes([web.post(route, self._call) for route in ROUTES])
        app.add_routes([web.post(route, self._count) for route in COUNTING])
        if judge:
            app.add_routes([web.post(f"/v1{JUDGE_PATH}/{{route:[a-z/]+}}", partial(self._ask_judge, judge))])
        app.add_routes([web.get(f"/v1{REPLIES_PATH}/{{episode}}", self._replies)])
        app.add_routes([web.get("/v1/models", self._models), web.post("/{route:.*}", self._other_route)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, self._host, 0, backlog=4096).start()
            host = f"[{self._host}]" if ":" in self._host else self._host
            self.base_url = f"http://{host}:{runner.addresses[0][1]}/v1"
            yield
        finally:
            await runner.cleanup()

    @contextmanager
    def open(self, session: Session) -> Iterator[None]:
        """Serve calls that give the session's id as their model. Those still running at the end are cancelled."""
        self._sessions[session.id] = (session, set())
        try:
            yield
        finally:
            for handler in self._sessions.pop(session.id)[1]:
                handler.cancel()

    @web.middleware
    async def _require_secret(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        # Anthropic's clients send it in the second.
        given = request.headers.get("Authorization") or f"Bearer {request.headers.get('X-Api-Key', '')}"
        if not secrets.compare_digest(given.encode(errors="replace"), f"Bearer {self.secret}".encode()):
            return _error(401, "The key is wrong.", "invalid_api_key")
        return await handler(request)

    async def _models(self, request: web.Request) -> web.Response:
        sessions = (session for session, _ in self._sessions.values())
        models = [{"id": one.id, "object": "model", "max_model_len": one.policy.window} for one in sessions]
        return web.json_response({"object": "list", "data": models})

    async def _replies(self, request: web.Request) -> web.Response:
        if (episode := request.match_info["episode"]) not in self._sessions:
            return _error(404, "That is not an episode in play.", "model_not_found")
        return web.json_response([call.reply for call in self._sessions[episode][0].calls.values()])

    async def _ask_judge(self, judge: Judge, request: web.Request) -> web.Response:
        """No session records the call, and the wait does not count against the environment."""
        if not (body := json_object(await _read(request))):
            return _error(400, f"A call to the judge must be JSON of {LARGEST_REQUEST >> 20} MiB at most.", "invalid")
        session, _ = self._sessions.get(request.headers.get(EPISODE_HEADER, ""), (None, None))
        with session.waiting() if session else nullcontext():
            answer = await judge(f"/{request.match_info['route']}", body)
        # The call has had its retries, and OpenAI's client would multiply them.
        headers = {"Content-Type": answer.content_type, "X-Should-Retry": "false"}
        return web.Response(status=answer.status, body=answer.body, headers=headers)

    async def _other_route(self, request: web.Request) -> web.Response:
        advice = f"These are served: {', '.join(ROUTES)}."
        return self._refuse_all(f"the route {request.path}", advice, "unknown_url")

    async def _count(self, request: web.Request) -> web.Response:
        """Nothing is sampled, so a failure here is no episode's. They all have one chat format."""
        policy = next((session.policy for session, _ in self._sessions.values()), None)
        if not isinstance(policy, TokenPolicy):
            return _error(404, "Only a model that this run holds can count tokens.", "model_not_found")
        try:
            asked = protocol.parse_request(COUNTING[request.path](json_object(await _read(request))).chat)
            return web.json_response({"input_tokens": len(policy.rules.chat.render(asked.messages, asked.tools))})
        except (protocol.BadRequest, UserError) as error:
            return _error(400, str(error), "invalid")

    async def _call(self, request: web.Request) -> web.Response:
        raw = await _read(request)
        if max(len(raw), request.content_length or 0) > LARGEST_REQUEST:
            cause = f"A model call may hold {LARGEST_REQUEST >> 20} MiB at most."
            return _error(413, self._fail(await _sender(raw, request), cause), "request_too_large")
        try:
            body = protocol.decode(raw)
        except protocol.BadRequest as error:
            return _error(400, self._fail(await _sender(raw, request), str(error)), "invalid_json")
        model = body.get("model") if isinstance(body, dict) else None
        if not isinstance(model, str) or not (name := MODEL_NAME.fullmatch(model)):
            advice = "Give the name that Verifiers passed in. For another model, such as a judge, set judge.model."
            return self._refuse_all(f"the model {str(model)[:100]!r}", advice, "model_not_found")
        if name[1] not in self._sessions:
            return _error(404, f"The model {model!r} is not an episode in play.", "model_not_found")
        session, handlers = self._sessions[name[1]]
        conversation = name[2] or request.headers.get(CONVERSATION_HEADER, "")
        handler = asyncio.current_task()
        assert handler is not None
        handlers.add(handler)
        try:
            reply = await self._complete(session, ROUTES[request.path](body), conversation, request.path == TEXT_ROUTE)
        except OutOfBudget:
            return web.json_response(replies.out_of_tokens(session.policy.window), status=400)
        except Exception as error:
            if isinstance(error, UserError) and not isinstance(error, UnfitChat | BadImage):
                session.refusal = error
            session.failure = failure = _failure(error)
            return _error(502 if failure.kind == FailureKind.POLICY else 400, failure.cause, "call_failed")
        finally:
            handlers.discard(handler)
        if isinstance(answer := apis.answer(request.path, body, reply), str):
            return web.Response(text=answer, content_type="text/event-stream")
        return web.json_response(answer)

    async def _complete(self, session: Session, asked: Translated, conversation: str, plain: bool) -> dict[str, Any]:
        request = protocol.parse_request(asked.chat, plain)
        unseen = {
            f"message.{name}": f"The environment's messages have the field '{name}', which the model is not shown."
            for name in request.unseen
        }
        for name, warning in (
            dict(overruled(request.sampling, session.policy.params)) | unseen | asked.warnings
        ).items():
            if name not in self._warned_of:
                self._warned_of.add(name)
                self._warn(warning)
        call, completion = await session.complete(request, conversation)
        tokens = completion.prompt_tokens, completion.reply_tokens
        answer = replies.text_completion if plain else replies.completion
        reply = answer(asked.chat["model"], call.number, call.reply, call.finish_reason, tokens)
        (choice,) = reply["choices"]  # What follows goes where vLLM puts it.
        if request.logprobs and plain:
            texts, logprobs = ([pair[index] for pair in completion.logprobs] for index in (0, 1))
            choice["logprobs"] = {"tokens": texts, "token_logprobs": logprobs}
        elif request.logprobs:
            content = [
                {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
                for text, logprob in completion.logprobs
            ]
            choice["logprobs"] = {"content": content}
        if request.token_ids and call.turn:
            choice["token_ids"] = call.turn.token_ids
            (choice if plain else reply)["prompt_token_ids"] = call.turn.prompt_ids
        return reply

    def _fail(self, sender: str | None, cause: str) -> str:
        """If a call does not say whose it is, any episode in play may have lost it."""
        for session, _ in self._sessions.values():
            if sender in (None, session.id):
                session.failure = Failure(cause, kind=FailureKind.MODEL_CALL)
        return cause

    def _refuse_all(self, what: str, advice: str, code: str) -> web.Response:
        error = refusal(what, advice)
        for session, _ in self._sessions.values():
            session.refusal = error
        return _error(404, self._fail(None, str(error)), code)


def _failure(error: Exception) -> Failure:
    if isinstance(error, PolicyError):
        return Failure(str(error), kind=FailureKind.POLICY)
    known = isinstance(error, protocol.BadRequest | UserError)
    cause = str(error) if known else f"A model call could not be rendered: {describe(error)}"
    return Failure(cause, kind=FailureKind.MODEL_CALL)


async def _read(request: web.Request) -> bytes:
    """The body, but no more of it than shows that it is too large."""
    if (request.content_length or 0) > LARGEST_REQUEST:
        return b""
    body = bytearray()
    while len(body) <= LARGEST_REQUEST and (chunk := await request.content.readany()):
        body += chunk
    return bytes(body)


async def _sender(text: bytes, request: web.Request) -> str | None:
    """The episode that a call names, in the text that was read or in the rest, which is not kept."""
    while not (found := MODEL_FIELD.search(text)):
        if not (chunk := await request.content.readany()):
            return None
        text = text[-LONGEST_MODEL_FIELD:] + chunk
    return found[1].decode()


def _error(status: int, message: str, code: str) -> web.Response:
    return web.json_response(replies.error_body(message, code), status=status)
