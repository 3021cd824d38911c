"""The outside world as an environment meets it in the census: one server on loopback, which forwards nothing.

As a proxy with a throw-away certificate, it answers the stand-in's URLs and refuses the others. It is also the scripted
judge, an embeddings API, and the scripted policy of the reference.
"""

import hashlib
import json
import os
import re
import ssl
import subprocess
import sys
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from urllib.parse import unquote

from hub import Answer, as_json, hub_answer
from script import MAX_TURNS, as_text, texts
from stand_in import StandIn

from skyrl_verifiers.worker.replies import as_event_stream

JUDGE, POLICY = "/judge/v1", "/policy/v1"
CHAT = "/chat/completions"
JUDGE_MODEL = "scripted-judge"
FULL = {"message": "This model's maximum context length is 1 tokens.", "code": "context_length_exceeded"}
NEW_CERTIFICATE = ("openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1")


class Outside(ThreadingHTTPServer):
    """It serves for the rest of the process's life, and sets the variables that lead the process's children to it."""

    request_queue_size = 256

    def __init__(self, stand_in: StandIn, scratch: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.judges_any_host = False
        """For the reference only. On our side, the product must bring a judge's calls to the judge's address."""
        self.shown_to_judge = list[str]()
        self.refused = Counter[str]()
        self._stand_in, self._scratch = stand_in, scratch
        self._turns, self._hosts, self._lock = Counter[str](), dict[str, ssl.SSLContext](), Lock()
        authority, _ = self._certificate("authority", "-addext", "keyUsage=critical,keyCertSign")
        for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "ALL_PROXY", "NO_PROXY"):
            os.environ.pop(name, None)
            os.environ.pop(name.lower(), None)
        os.environ |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), self.url)
        os.environ |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), authority)
        os.environ["no_proxy"] = "127.0.0.1"
        Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, method: str, address: str, body: bytes) -> Answer:
        url, _, query = address.partition("?")
        files, url = self._stand_in.files, unquote(url)
        with self._lock:
            if url.startswith(POLICY):
                return self._as_policy(json.loads(body))
            if url == f"{JUDGE}/models":
                return as_json({"data": [{"id": JUDGE_MODEL}]})
            if url == JUDGE + CHAT or (self.judges_any_host and url.endswith(CHAT)):
                request = json.loads(body)
                self.shown_to_judge.append("\n".join(texts([one.get("content") for one in request["messages"]])))
                return _completion(request, {"content": self._stand_in.script.verdict(request["messages"])})
            if url.endswith("/embeddings"):
                return _embeddings(json.loads(body))
            if answer := hub_answer(files, url, query, body):
                return answer
            for known, data in files.items():
                if unquote(known) == url and method in ("GET", "HEAD"):
                    return Answer(200, data)
            self.refused[f"{method} {url}"] += 1
        # No client tries again after this status, and none can take this text for its JSON.
        return Answer(404, b"The census has no stand-in for this address.")

    def posing_as(self, host: str) -> ssl.SSLContext:
        with self._lock:
            if host not in self._hosts:
                signed = ("-CA", f"{self._scratch}/authority.pem", "-CAkey", f"{self._scratch}/authority.key")
                names = ("-addext", f"subjectAltName=DNS:{host}", "-addext", "basicConstraints=CA:FALSE")
                self._hosts[host] = context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(*self._certificate("host", *signed, *names))
            return self._hosts[host]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is no fault."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def _certificate(self, name: str, *options: str) -> tuple[str, str]:
        certificate, key = f"{self._scratch}/{name}.pem", f"{self._scratch}/{name}.key"
        command = [*NEW_CERTIFICATE, "-subj", f"/CN=census {name}", "-out", certificate, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key

    def _as_policy(self, request: dict[str, Any]) -> Answer:
        """The model's name is that of a group, a slash, and the episode's number."""
        model = request["model"]
        turn = self._turns[model]
        self._turns[model] += 1
        if turn >= MAX_TURNS:
            return as_json({"error": FULL}, 400)
        reply = self._stand_in.script.reply(int(model.rpartition("/")[2]), turn)
        if isinstance(reply, str) or not request.get("tools"):
            return _completion(request, {"content": as_text(reply)})
        function = {"name": reply["tool"], "arguments": json.dumps(reply.get("arguments", {}), ensure_ascii=False)}
        call = {"id": f"call_{turn + 1}_0", "type": "function", "function": function}
        return _completion(request, {"content": None, "tool_calls": [call]})


def _completion(request: dict[str, Any], message: dict[str, Any]) -> Answer:
    is_chat = "messages" in request
    said = {"message": {"role": "assistant", **message}} if is_chat else {"text": message["content"]}
    body = {
        "id": "scripted",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,
        "model": request.get("model"),
        "choices": [{"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop", **said}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }
    if request.get("stream"):
        return Answer(200, as_event_stream(body).encode(), {"Content-Type": "text/event-stream"})
    return as_json(body)


def _embeddings(request: dict[str, Any]) -> Answer:
    """Equal texts get equal vectors, and others unrelated ones."""
    vectors = [[byte / 128 - 1 for byte in hashlib.sha512(text.encode()).digest()] for text in texts(request["input"])]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return as_json({"object": "list", "model": request["model"], "data": data})


class _Handler(BaseHTTPRequestHandler):
    server: Outside
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    origin = ""
    """Whom the client takes us for, once it has asked for a tunnel."""

    def do_CONNECT(self) -> None:
        if not (target := re.fullmatch(r"([\w.-]+):\d+", self.path)):
            self.send_error(400)
            return
        self.send_response(200)
        self.end_headers()
        self.origin, self.close_connection = f"https://{self.path.removesuffix(':443')}", False
        self.request = self.server.posing_as(target[1]).wrap_socket(self.request, server_side=True)
        self.setup()

    def do_GET(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"] or 0))
        answer = self.server.answer(self.command, self.origin + self.path, request)
        if answer.status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, size = int(part[1]), len(answer.body)
            body = answer.body[start : int(part[2] or size) + 1]
            answer = Answer(
                206, body, answer.headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"}
            )
        self.send_response(answer.status)
        for name, value in {**answer.headers, "Content-Length": str(len(answer.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *arguments: Any) -> None:
        """Its lines would bury the environment's own."""
