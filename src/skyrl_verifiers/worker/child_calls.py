"""Bring the model calls of an environment's child processes to the run's judge, by the variables that clients read.

They come to a server in the worker, which sends them on as calls of the worker's own. So they are watched like those.
"""

import json
import os
import secrets
import subprocess
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.error import HTTPError

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.judge_calls import JUDGE_ROUTE, refuse_call
from skyrl_verifiers.worker.replies import error_body
from skyrl_verifiers.worker.traffic import Outgoing
from skyrl_verifiers.worker.wire import JUDGE_PATH

ADDRESS_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL")
OPENAI = "https://api.openai.com/v1"


def redirect_children(gateway: str) -> None:
    """The worker's own variables stay as they are, since its code may read them to choose a provider for a key."""
    server, start = ChildServer(gateway), subprocess.Popen.__init__

    def starting(process: Any, *args: Any, env: Any = None, **options: Any) -> None:
        given = os.environ if env is None else env
        # An address that was set for this child may be how a harness reaches the policy.
        if all(given.get(name) in (None, os.environ.get(name)) for name in ADDRESS_VARIABLES):
            env = {**given, **dict.fromkeys(ADDRESS_VARIABLES, server.url)}
        start(process, *args, env=env, **options)  # type: ignore[call-overload]

    subprocess.Popen.__init__ = starting  # type: ignore[method-assign, assignment]


def _provider_of(authorization: str | None) -> str | None:
    """Only if that is certain. Some clients read `OPENAI_API_BASE` and others ignore it, so it must not differ."""
    usual = (os.environ.get("OPENAI_BASE_URL") or OPENAI).rstrip("/")
    agrees = (os.environ.get("OPENAI_API_BASE") or usual).rstrip("/") == usual
    return usual if agrees and authorization == f"Bearer {os.environ.get('OPENAI_API_KEY')}" else None


class ChildServer(ThreadingHTTPServer):
    """Its secret is in its address. In a key's variable, a child could send it to any provider."""

    request_queue_size = 1024

    def __init__(self, gateway: str) -> None:
        super().__init__(("127.0.0.1", 0), _ChildHandler)
        self.gateway, self.prefix = gateway, f"/{secrets.token_urlsafe(24)}"
        self.url = f"http://127.0.0.1:{self.server_port}{self.prefix}"
        Thread(target=self.serve_forever, daemon=True).start()


class _ChildHandler(BaseHTTPRequestHandler):
    server: ChildServer

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            with self._send_on(body or None) as answer:
                status, kind, data = answer.status, answer.headers.get_content_type(), answer.read()
        except OSError as error:
            status, kind = 502, "application/json"
            data = json.dumps(error_body(describe(error), "judge_failed")).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Should-Retry", "false")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def _send_on(self, body: bytes | None) -> Any:
        if (path := self.path.removeprefix(self.server.prefix)) == self.path:
            raise PermissionError("The address is wrong.")
        headers, key = {"Content-Type": self.headers["Content-Type"] or ""}, self.headers["Authorization"]
        if route := JUDGE_ROUTE.search(path.partition("?")[0]):
            url, proxies = self.server.gateway + JUDGE_PATH + route[1], dict[str, str]()
        elif provider := _provider_of(key):  # Such as embeddings. They go where they would have.
            url, proxies = provider + path, urllib.request.getproxies()
        else:
            call = Outgoing(self.command, f"http://127.0.0.1{path}", headers, body or b"")
            refuse_call(call, f"The judge does not serve {path}. Give the client its provider's address.")
        request = urllib.request.Request(url, body, headers, method=self.command)
        if not route:
            request.add_unredirected_header("Authorization", key)
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(request)
        except HTTPError as error:
            return error

    def log_message(self, *arguments: Any) -> None:
        """Its lines would hold the secret."""
