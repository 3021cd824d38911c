"""See each HTTP request that an environment sends, and send it elsewhere if need be.

An environment may name a model's address anywhere and use any client, so this is done in the HTTP libraries themselves.
"""

import importlib
import importlib.util
import json
import urllib.request
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakSet

LONGEST_EXCERPT = 400

OWN_SESSIONS: WeakSet[Any] = WeakSet()
"""The worker's own aiohttp sessions, which carry the policy's calls. They are not routed."""
BODY_READERS: set[Callable[[bytes], None]] = set()
"""Each is shown the body of every request. Those sessions show their own."""


@dataclass(frozen=True)
class Outgoing:
    method: str
    url: str
    headers: Mapping[str, Any]
    body: bytes
    """Empty if it is a stream or a form."""

    @cached_property
    def fields(self) -> dict[str, Any]:
        return json_object(self.body)


@dataclass
class Incoming:
    status: int | None = None
    """None if no answer came."""
    body: bytes = b""
    """Empty if the caller reads it as a stream."""
    error: BaseException | None = None

    @cached_property
    def fields(self) -> dict[str, Any]:
        return json_object(self.body)


@dataclass(frozen=True)
class Route:
    """What becomes of a request. With a `url` it goes there, with these headers and no time limit."""

    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    ended: Callable[[Incoming], None] = lambda incoming: None


Router = Callable[[Outgoing], Route | None]
_routers: list[Router] = []
# One library may send through another, as httpx does with a transport on aiohttp. That is still one request.
_SENDING = ContextVar("sending", default=False)


def route_with(router: Router) -> None:
    """From now on, in place of any earlier one. A request for which it gives None is left alone."""
    if not _routers:
        for name, patch in LIBRARIES.items():
            if importlib.util.find_spec(name.partition(".")[0]):
                patch(importlib.import_module(name))
    _routers[:] = [router]


def show(body: bytes) -> None:
    for read in BODY_READERS:
        read(body)


def _route(method: str, url: object, headers: Any, body: object) -> Route | None:
    if _SENDING.get():
        return None
    data = body.encode(errors="replace") if isinstance(body, str) else body if isinstance(body, bytes) else b""
    show(data)
    return _routers[0](Outgoing(method.upper(), str(url), headers, data))


@contextmanager
def _reporting(route: Route) -> Iterator[Incoming]:
    incoming, token = Incoming(), _SENDING.set(True)
    try:
        yield incoming
    except BaseException as error:  # Also a cancellation, which is how most time limits end a call.
        incoming.error = error
        raise
    finally:
        _SENDING.reset(token)
        route.ended(incoming)


def _patch_httpx(httpx: Any) -> None:
    send, send_async = httpx.Client.send, httpx.AsyncClient.send

    def routed(request: Any, options: dict[str, Any]) -> tuple[Route | None, Any]:
        body = b""
        with suppress(httpx.RequestNotRead):
            body = request.content
        route = _route(request.method, request.url, request.headers, body)
        if route and route.url:
            options["auth"] = None
            no_limit: dict[str, Any] = {"timeout": {}}
            request = httpx.Request(request.method, route.url, headers=route.headers, content=body, extensions=no_limit)
        return route, request

    def note(response: Any, incoming: Incoming) -> Any:
        incoming.status = response.status_code
        with suppress(httpx.ResponseNotRead):
            incoming.body = response.content
        return response

    def sending(client: Any, request: Any, **options: Any) -> Any:
        route, request = routed(request, options)
        if route is None:
            return send(client, request, **options)
        with _reporting(route) as incoming:
            if (response := send(client, request, **options)).is_error:
                response.read()
            return note(response, incoming)

    async def sending_async(client: Any, request: Any, **options: Any) -> Any:
        route, request = routed(request, options)
        if route is None:
            return await send_async(client, request, **options)
        with _reporting(route) as incoming:
            if (response := await send_async(client, request, **options)).is_error:
                await response.aread()
            return note(response, incoming)

    httpx.Client.send, httpx.AsyncClient.send = sending, sending_async


def _patch_requests(requests: Any) -> None:
    send = requests.Session.send

    def sending(session: Any, request: Any, **options: Any) -> Any:
        if (route := _route(request.method, request.url, request.headers, request.body)) is None:
            return send(session, request, **options)
        if route.url:
            request = requests.Request(request.method, route.url, route.headers, data=request.body).prepare()
            options |= {"proxies": {}, "timeout": None}
        with _reporting(route) as incoming:
            response = send(session, request, **options)
            is_stream = options.get("stream") and response.ok
            incoming.status, incoming.body = response.status_code, b"" if is_stream else response.content
            return response

    requests.Session.send = sending


def _patch_aiohttp(aiohttp: Any) -> None:
    send = aiohttp.ClientSession._request

    async def sending(session: Any, method: str, url: Any, **options: Any) -> Any:
        if session in OWN_SESSIONS:
            return await send(session, method, url, **options)
        headers = {**session.headers, **dict(options.get("headers") or {})}
        body = options.get("data") if options.get("json") is None else session.json_serialize(options["json"])
        if (route := _route(method, session._build_url(url), headers, body)) is None:
            return await send(session, method, url, **options)
        if route.url:
            url = route.url
            options |= {"headers": route.headers, "auth": None, "proxy": None, "timeout": aiohttp.ClientTimeout()}
        with _reporting(route) as incoming:
            response = await send(session, method, url, **options)
            incoming.status = response.status
            if response.content_type == "application/json":
                incoming.body = await response.read()
                with warnings.catch_warnings(action="ignore"):  # Nothing else lets the caller still read the stream.
                    response.content.unread_data(incoming.body)
            return response

    aiohttp.ClientSession._request = sending


def _patch_urllib(module: Any) -> None:
    send = module.OpenerDirector.open

    def sending(opener: Any, request: Any, data: Any = None, *args: Any, **options: Any) -> Any:
        request = urllib.request.Request(request) if isinstance(request, str) else request
        if data is not None:
            request.data = data
        headers = dict(request.header_items())
        if (route := _route(request.get_method(), request.full_url, headers, request.data)) is None:
            return send(opener, request, None, *args, **options)
        if route.url:
            request = urllib.request.Request(route.url, request.data, route.headers, method=request.get_method())
            args, options = (), {}
        with _reporting(route) as incoming:
            response = send(opener, request, None, *args, **options)
            incoming.status = response.status
            return response

    module.OpenerDirector.open = sending


LIBRARIES: dict[str, Callable[[Any], None]] = {
    "httpx": _patch_httpx,
    "httpx2": _patch_httpx,
    "requests": _patch_requests,
    "aiohttp": _patch_aiohttp,
    "urllib.request": _patch_urllib,
}


def excerpt(said: object) -> str:
    """What a server said, on one line and short enough for a message."""
    return " ".join(str(said).split())[:LONGEST_EXCERPT]


def json_object(body: bytes) -> dict[str, Any]:
    """Empty if the body is anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(body), dict):
            return value
    return {}
