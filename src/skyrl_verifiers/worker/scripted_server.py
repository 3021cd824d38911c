"""The server that answers a trial episode's calls: the policy's, and those that would spend the user's money.

An environment may name its judge's address anywhere, so calls are diverted in the HTTP libraries themselves. A call to
a model gets a scripted verdict. Any other request that could order something from another machine is refused.
"""

import functools
import importlib
import importlib.util
import json
import re
import secrets
import urllib.request
from collections import Counter
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from skyrl_verifiers.worker import replies

TURNS = 3
REPLY = {"role": "assistant", "content": "<think>Let me try.</think>\n<answer>1</answer>"}
VERDICT = {"role": "assistant", "content": "1"}
EPISODES = ("first", "second")
# This one begins with a tool call, which reaches the code that answers calls and runs none of the environment's tools.
CALLS_A_TOOL = "third"
TOOL_CALL = {
    "role": "assistant",
    "content": " ",
    "tool_calls": [{"id": "call_1_0", "type": "function", "function": {"name": "no_such_tool", "arguments": "{}"}}],
}
CHAT, DIVERTED = "/chat/completions", "/diverted"
LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
MODEL_CALL = re.compile(r"(/completions|/responses|/messages|/embeddings|[gG]enerateContent|/api/(chat|generate))/?$")
REFUSAL = "A trial episode sends nothing to a service that may charge for it."


class ScriptedServer(ThreadingHTTPServer):
    """It serves for the rest of the process's life."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _ScriptedHandler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", secrets.token_urlsafe(24)
        self.turns = Counter[str]()
        self.saw_tools = self.diverted = self.refused = False
        Thread(target=self.serve_forever, daemon=True).start()

    def divert_paid_calls(self) -> None:
        for name, patch in LIBRARIES.items():
            if importlib.util.find_spec(name.partition(".")[0]):
                patch(importlib.import_module(name), self._instead)

    def _instead(self, method: str, url: str, body: Any) -> str | None:
        """The address that a request goes to instead. Downloads, and the environment's own servers, are left alone."""
        parts = urlsplit(url)
        # A v1 harness calls the policy by way of one of Verifiers' own servers.
        for_policy = isinstance(body, dict) and body.get("model") in (*EPISODES, CALLS_A_TOOL)
        if method.upper() in ("GET", "HEAD") or parts.port == self.server_port or for_policy:
            return None
        if parts.hostname in (*LOOPBACK, None) and not MODEL_CALL.search(parts.path):
            return None
        self.diverted = True
        self.refused |= not parts.path.endswith(CHAT)
        return f"{self.url}{DIVERTED}{parts.path}"


class _ScriptedHandler(BaseHTTPRequestHandler):
    server: ScriptedServer

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not self.path.startswith(DIVERTED):
            status, body = self._as_policy(json.loads(raw))
        elif self.path.endswith(CHAT):
            status, body = 200, replies.completion("judge", 0, VERDICT, "stop", (1, 1))
        else:
            status, body = 400, replies.error_body(REFUSAL, "trial_episode")
        streamed = status == 200 and re.search(rb'"stream":\s*true', raw)
        data = (replies.as_event_stream(body) if streamed else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_PATCH = do_DELETE = do_POST

    def _as_policy(self, request: replies.Body) -> tuple[int, replies.Body]:
        """The same reply a few times, and then the news that the context is full."""
        server, model = self.server, request["model"]
        if self.headers["Authorization"] != f"Bearer {server.key}":
            return 401, replies.error_body("The key is wrong.", "invalid_api_key")
        server.turns[model] = turn = server.turns[model] + 1
        server.saw_tools |= bool(request.get("tools"))
        if turn > TURNS:
            return 400, replies.out_of_tokens(1)
        message = TOOL_CALL if (model, turn) == (CALLS_A_TOOL, 1) else REPLY
        answer = replies.text_completion if "prompt" in request else replies.completion
        return 200, answer(model, turn, message, "stop", (1, 1))

    def log_message(self, *arguments: Any) -> None:
        """Its lines would bury the environment's own."""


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
