"""Keep a trial episode from spending the user's money.

An environment may name its judge's address anywhere, so calls are turned aside in the HTTP libraries themselves. A call
to a model gets a scripted verdict. Any other request that could order something from another machine is refused.
"""

import functools
import importlib
import importlib.util
import json
import re
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from skyrl_verifiers.worker import replies

CHAT, VERDICT = "/chat/completions", "1"
LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
MODEL_CALL = re.compile(r"(/completions|/responses|/messages|/embeddings|[gG]enerateContent|/api/(chat|generate))/?$")
REFUSAL = "A trial episode sends nothing to a service that may charge for it."


class StandIn(ThreadingHTTPServer):
    """It serves, and calls are turned aside to it, for the rest of the process's life."""

    def __init__(self, is_policy: Callable[[str, Any], bool]) -> None:
        """`is_policy` knows the policy's own calls by their address and their body."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls = self.refused = 0
        self._is_policy = is_policy
        Thread(target=self.serve_forever, daemon=True).start()
        for name, patch in LIBRARIES.items():
            if importlib.util.find_spec(name.partition(".")[0]):
                patch(importlib.import_module(name), self._instead)

    def _instead(self, method: str, url: str, body: Any) -> str | None:
        """The address that a request goes to instead. Downloads, and the environment's own servers, are left alone."""
        parts = urlsplit(url)
        if method.upper() in ("GET", "HEAD") or parts.port == self.server_port or self._is_policy(url, body):
            return None
        if parts.hostname in (*LOOPBACK, None) and not MODEL_CALL.search(parts.path):
            return None
        self.calls += 1
        self.refused += not parts.path.endswith(CHAT)
        return f"http://127.0.0.1:{self.server_port}{parts.path}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not self.path.endswith(CHAT):
            return send(self, 400, json.dumps(replies.error_body(REFUSAL, "trial_episode")))
        reply = replies.completion("judge", 0, {"role": "assistant", "content": VERDICT}, "stop", (1, 1))
        if re.search(rb'"stream":\s*true', request):
            return send(self, 200, replies.as_event_stream(reply), "text/event-stream")
        return send(self, 200, json.dumps(reply))

    do_PUT = do_PATCH = do_DELETE = do_POST

    def log_message(self, *arguments: Any) -> None:
        """Its lines would bury the environment's own."""


def send(handler: BaseHTTPRequestHandler, status: int, text: str, kind: str = "application/json") -> None:
    data = text.encode()
    handler.send_response(status)
    handler.send_header("Content-Type", kind)
    handler.send_header("Content-Length", str(len(data)))
    handler.end_headers()
    handler.wfile.write(data)


Instead = Callable[[str, str, Any], str | None]


def _patch_httpx(httpx: Any, instead: Instead) -> None:
    def sending(client: Any, request: Any, *, usual: Callable[..., Any], **options: Any) -> Any:
        if url := instead(request.method, str(request.url), None):
            request.url = httpx.URL(url)
        return usual(client, request, **options)

    for client in (httpx.Client, httpx.AsyncClient):
        client.send = functools.partialmethod(sending, usual=client.send)


def _patch_requests(requests: Any, instead: Instead) -> None:
    usual = requests.Session.send

    def sending(session: Any, request: Any, **options: Any) -> Any:
        if url := instead(request.method, request.url, None):
            request.url, options["proxies"] = url, {}
        return usual(session, request, **options)

    requests.Session.send = sending


def _patch_aiohttp(aiohttp: Any, instead: Instead) -> None:
    usual = aiohttp.ClientSession._request

    def requesting(session: Any, method: str, address: Any, **options: Any) -> Any:
        if url := instead(method, str(session._build_url(address)), options.get("json")):
            address, options["proxy"] = url, None
        return usual(session, method, address, **options)

    aiohttp.ClientSession._request = requesting


def _patch_urllib(module: Any, instead: Instead) -> None:
    usual = module.OpenerDirector.open

    def opening(opener: Any, request: Any, data: Any = None, *args: Any, **options: Any) -> Any:
        request = urllib.request.Request(request) if isinstance(request, str) else request
        if url := instead("POST" if data is not None else request.get_method(), request.full_url, None):
            request.full_url = url
        return usual(opener, request, data, *args, **options)

    module.OpenerDirector.open = opening


LIBRARIES: dict[str, Callable[[Any, Instead], None]] = {
    "httpx": _patch_httpx,
    "httpx2": _patch_httpx,
    "requests": _patch_requests,
    "aiohttp": _patch_aiohttp,
    "urllib.request": _patch_urllib,
}
