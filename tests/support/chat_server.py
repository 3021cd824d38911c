"""A scripted OpenAI-compatible chat server on loopback, which gives text and no token ids."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


def said(content, reason="stop", usage=None, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return 200, {"model": "served", "choices": [{"message": message, "finish_reason": reason}], "usage": usage}


def refused(status, text):
    return status, {"error": {"message": text}}


@contextmanager
def chat_server(answer, models=("served",)):
    """`answer` maps a request to a status and a body. Yields the URL, and a list of each chat's key and request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = 200, {"data": [{"id": name} for name in models]}
            self.send(*(listing if self.path == "/v1/models" and models else refused(404, "no such route")))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.headers["Authorization"], request))
            route = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
            self.send(*(answer(request) if self.path == route else refused(404, "no such route")))

        def send(self, status, body):
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()
