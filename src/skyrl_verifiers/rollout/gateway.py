"""The OpenAI-compatible endpoint that environments call. It listens on one address and requires a secret."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import orjson
from aiohttp import web

from skyrl_verifiers.errors import describe
from skyrl_verifiers.rollout import protocol
from skyrl_verifiers.rollout.engine import EngineError
from skyrl_verifiers.rollout.session import OutOfBudget, Session
from skyrl_verifiers.worker import replies
from skyrl_verifiers.worker.limits import LARGEST_REQUEST

# Verifiers v1 sends the id of the trace, which tells the seats of an episode apart.
CONVERSATION_HEADER = "X-Session-ID"
MODEL_FIELD = re.compile(rb'"model":\s*"(\w+)"')


class Gateway:
    def __init__(self, context_window: int | None, host: str = "127.0.0.1") -> None:
        self.secret = secrets.token_urlsafe(24)
        self.base_url = ""
        self._window, self._host = context_window, host
        self._sessions: dict[str, tuple[Session, set[asyncio.Task]]] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=LARGEST_REQUEST, middlewares=[self._require_secret])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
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
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self.secret}".encode()):
            return _error(401, "The key is wrong.", "invalid_api_key")
        return await handler(request)

    async def _models(self, request: web.Request) -> web.Response:
        models = [{"id": name, "object": "model", "max_model_len": self._window} for name in self._sessions]
        return web.json_response({"object": "list", "data": models})

    async def _chat(self, request: web.Request) -> web.Response:
        try:
            if (request.content_length or 0) > LARGEST_REQUEST:  # Without reading it.
                raise web.HTTPRequestEntityTooLarge(LARGEST_REQUEST, request.content_length or 0)
            body = orjson.loads(raw := await request.read())
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"A request may hold {LARGEST_REQUEST >> 20} MiB at most.", "request_too_large")
        except orjson.JSONDecodeError as error:
            return _error(400, self._fail_sender(raw, f"A model call is not valid JSON: {error}"), "invalid_json")
        model = body.get("model") if isinstance(body, dict) else None
        if not isinstance(model, str) or model not in self._sessions:
            return _error(404, f"The model {model!r} is not an episode in play.", "model_not_found")
        session, handlers = self._sessions[model]
        handler = asyncio.current_task()
        assert handler is not None
        handlers.add(handler)
        try:
            call = await session.complete(protocol.parse_request(body), request.headers.get(CONVERSATION_HEADER, ""))
        except OutOfBudget:
            return web.json_response(replies.out_of_tokens(self._window), status=400)
        except Exception as error:
            # Kept on the session, since an environment may swallow the error and score the episode anyway.
            known = isinstance(error, EngineError | protocol.BadRequest)
            session.failure = str(error) if known else f"A model call could not be rendered: {describe(error)}"
            return _error(502 if isinstance(error, EngineError) else 400, session.failure, "call_failed")
        finally:
            handlers.discard(handler)
        tokens = len(call.turn.prompt_ids), len(call.turn.token_ids)
        reply = replies.completion(model, call.number, call.messages[-1], call.turn.finish_reason, tokens)
        if body.get("stream"):
            return web.Response(text=replies.as_event_stream(reply), content_type="text/event-stream")
        return web.Response(body=orjson.dumps(reply), content_type="application/json")

    def _fail_sender(self, request: bytes, cause: str) -> str:
        """Its environment may swallow the error, and score what little was played."""
        for name in MODEL_FIELD.findall(request):
            if name.decode() in self._sessions:
                self._sessions[name.decode()][0].failure = cause
        return cause


def _error(status: int, message: str, code: str) -> web.Response:
    return web.json_response(replies.error_body(message, code), status=status)
