"""The key to a run's vLLM servers. Their admin routes unpickle what they are sent, and environments reach loopback.

vLLM's own `api_key` leaves those routes open. The router is not given the key, since it passes any route on for anyone.
"""

import hmac
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

VARIABLE = "SKYVF_ENGINE_KEY"
HEADER = "x-skyvf-key"
# What comes through the router, which may drop our header.
OPEN_ROUTES = ("/health", "/metrics", "/v1/models", "/finish_session")
# The second is SkyRL's own, which also gives the sampler's support.
SAMPLING_ROUTES = ("/inference/v1/generate", "/skyrl/v1/generate")
# vLLM unpickles or fetches what these fields of a request hold. A prompt of text has none of them.
MEDIA_FIELDS = ("features", "content_parts", "ec_transfer_params")

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]


def headers() -> dict[str, str]:
    """There is no key for engines that the user started."""
    return {HEADER: os.environ[VARIABLE]} if VARIABLE in os.environ else {}


class KeyMiddleware:
    """ASGI middleware. Without the key, a server only says how it is and samples text."""

    def __init__(self, app: Callable[[Event, Receive, Send], Awaitable[None]]) -> None:
        self._app, self._key = app, os.environ[VARIABLE].encode()

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_ROUTES or self._has_key(scope):
            return await self._app(scope, receive, send)
        if scope["path"] in SAMPLING_ROUTES:
            events = [await receive()]
            while events[-1].get("more_body"):
                events.append(await receive())

            async def receive_again() -> Event:
                return events.pop(0) if events else await receive()

            if _is_text_request(b"".join(event.get("body", b"") for event in events)):
                return await self._app(scope, receive_again, send)
        refusal = {"error": {"message": "This request needs the run's key.", "type": "Unauthorized", "code": 401}}
        await send({"type": "http.response.start", "status": 401, "headers": [(b"content-type", b"application/json")]})
        return await send({"type": "http.response.body", "body": json.dumps(refusal).encode()})

    def _has_key(self, scope: Event) -> bool:
        return hmac.compare_digest(dict(scope["headers"]).get(HEADER.encode(), b""), self._key)


def _is_text_request(body: bytes) -> bool:
    try:
        request = json.loads(body)
    except ValueError:
        return False
    return isinstance(request, dict) and not any(map(request.get, MEDIA_FIELDS))
