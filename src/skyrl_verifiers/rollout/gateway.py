"""The OpenAI-compatible endpoint that environments call. It listens on one address and requires a secret."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import orjson
from aiohttp import web

from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.reporter import logger
from skyrl_verifiers.rollout import protocol
from skyrl_verifiers.rollout.chat.format import UnfitChat
from skyrl_verifiers.rollout.engine import EngineError
from skyrl_verifiers.rollout.fields import refusal
from skyrl_verifiers.rollout.session import OutOfBudget, Session
from skyrl_verifiers.worker import replies
from skyrl_verifiers.worker.limits import LARGEST_REQUEST

# Verifiers v1 sends the id of the trace, which tells the seats of an episode apart.
CONVERSATION_HEADER = "X-Session-ID"
SESSION_ID = re.compile("[0-9a-f]{24}")
MODEL_FIELD = re.compile(rb'"model":\s*"(%b)"' % SESSION_ID.pattern.encode())
LONGEST_MODEL_FIELD = 100


class Gateway:
    """An environment may swallow an error and score the episode anyway, so each error is also kept on its session."""

    def __init__(
        self, window: int | None, host: str = "127.0.0.1", warn: Callable[[str], None] = logger.warning
    ) -> None:
        self.secret = secrets.token_urlsafe(24)
        self.base_url = ""
        self._window, self._host, self._warn = window, host, warn
        self._sessions: dict[str, tuple[Session, set[asyncio.Task]]] = {}
        self._warned_of: set[str] = set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(middlewares=[self._require_secret])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        app.add_routes([web.post("/{route:.*}", self._other_route)])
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
        # Anthropic's clients send it in the second, and are then told by name that their route is not served.
        given = request.headers.get("Authorization") or f"Bearer {request.headers.get('X-Api-Key', '')}"
        if not secrets.compare_digest(given.encode(errors="replace"), f"Bearer {self.secret}".encode()):
            return _error(401, "The key is wrong.", "invalid_api_key")
        return await handler(request)

    async def _models(self, request: web.Request) -> web.Response:
        models = [{"id": name, "object": "model", "max_model_len": self._window} for name in self._sessions]
        return web.json_response({"object": "list", "data": models})

    async def _other_route(self, request: web.Request) -> web.Response:
        return self._refuse_all(f"the route {request.path}", "Only /v1/chat/completions is served.", "unknown_url")

    async def _chat(self, request: web.Request) -> web.Response:
        raw = await _read(request)
        if max(len(raw), request.content_length or 0) > LARGEST_REQUEST:
            cause = f"A model call may hold {LARGEST_REQUEST >> 20} MiB at most."
            return _error(413, self._fail(await _sender(raw, request), cause), "request_too_large")
        try:
            body = protocol.decode(raw)
        except orjson.JSONDecodeError as error:
            cause = f"A model call is not valid JSON: {error}"
            return _error(400, self._fail(await _sender(raw, request), cause), "invalid_json")
        model = body.get("model") if isinstance(body, dict) else None
        if not isinstance(model, str) or not SESSION_ID.fullmatch(model):
            advice = "Give the name that Verifiers passed in. For another model, such as a judge, use another client."
            return self._refuse_all(f"the model {str(model)[:100]!r}", advice, "model_not_found")
        if model not in self._sessions:
            return _error(404, f"The model {model!r} is not an episode in play.", "model_not_found")
        session, handlers = self._sessions[model]
        handler = asyncio.current_task()
        assert handler is not None
        handlers.add(handler)
        try:
            reply = await self._complete(session, body, request.headers.get(CONVERSATION_HEADER, ""))
        except OutOfBudget:
            return web.json_response(replies.out_of_tokens(self._window), status=400)
        except Exception as error:
            if isinstance(error, UserError) and not isinstance(error, UnfitChat):
                session.refusal = error
            known = isinstance(error, EngineError | protocol.BadRequest | UserError)
            session.failure = str(error) if known else f"A model call could not be rendered: {describe(error)}"
            return _error(502 if isinstance(error, EngineError) else 400, session.failure, "call_failed")
        finally:
            handlers.discard(handler)
        if body.get("stream"):
            return web.Response(text=replies.as_event_stream(reply), content_type="text/event-stream")
        return web.Response(body=orjson.dumps(reply), content_type="application/json")

    async def _complete(self, session: Session, body: dict[str, Any], conversation: str) -> dict[str, Any]:
        request = protocol.parse_request(body)
        unseen = {
            f"message.{name}": f"The environment's messages have the field '{name}', which the model is not shown."
            for name in request.unseen
        }
        for name, warning in (session.overruled(request) | unseen).items():
            if name not in self._warned_of:
                self._warned_of.add(name)
                self._warn(warning)
        call = await session.complete(request, conversation)
        tokens = len(call.turn.prompt_ids), len(call.turn.token_ids)
        reply = replies.completion(session.id, call.number, call.reply, call.turn.finish_reason, tokens)
        return protocol.with_tokens(reply, request, call.turn, session.policy.tokenizer)

    def _fail(self, sender: str | None, cause: str) -> str:
        """If a call does not say whose it is, any episode in play may have lost it."""
        for session, _ in self._sessions.values():
            if sender in (None, session.id):
                session.failure = cause
        return cause

    def _refuse_all(self, what: str, advice: str, code: str) -> web.Response:
        error = refusal(what, advice)
        for session, _ in self._sessions.values():
            session.refusal = error
        return _error(404, self._fail(None, str(error)), code)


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
