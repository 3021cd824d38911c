"""The server that answers a trial episode's calls: the policy's, and those that would spend the user's money.

A call to a model gets a scripted verdict. Any other request that could order something from another machine is refused.
"""

import json
import secrets
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from skyrl_verifiers.worker import apis, replies, traffic
from skyrl_verifiers.worker.judge_calls import LOOPBACK, model_called
from skyrl_verifiers.worker.wire import CONVERSATION_MARK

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
REFUSAL = "A trial episode sends nothing to a service that may charge for it."


class ScriptedServer(ThreadingHTTPServer):
    """It serves for the rest of the process's life."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _ScriptedHandler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", secrets.token_urlsafe(24)
        self.turns = Counter[str]()
        self.models: list[str] = []
        self.saw_tools = self.diverted = self.refused = False
        Thread(target=self.serve_forever, daemon=True).start()

    def divert_paid_calls(self) -> None:
        traffic.route_with(self._route)

    def _route(self, request: traffic.Outgoing) -> traffic.Route | None:
        """Downloads, and the environment's own servers, are left alone."""
        parts, model = urlsplit(request.url), model_called(request)
        is_own = parts.hostname in (*LOOPBACK, None) and not model
        episode = str(traffic.json_object(request.body).get("model")).partition(CONVERSATION_MARK)[0]
        for_policy = episode in (*EPISODES, CALLS_A_TOOL)
        if request.method in ("GET", "HEAD") or for_policy or is_own:
            return None
        if model and model not in self.models:
            self.models.append(model)
        self.diverted = True
        self.refused |= not parts.path.endswith(CHAT)
        return traffic.Route(f"{self.url}{DIVERTED}{parts.path}")


class _ScriptedHandler(BaseHTTPRequestHandler):
    server: ScriptedServer

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request, route = traffic.json_object(raw), urlsplit(self.path).path
        if not self.path.startswith(DIVERTED):
            status, body = self._as_policy(request)
        elif self.path.endswith(CHAT):
            status, body = 200, replies.completion("judge", 0, VERDICT, "stop", (1, 1))
        else:
            status, body = 400, replies.error_body(REFUSAL, "trial_episode")
        answer = apis.answer(route, request, body) if status == 200 else body
        streamed = isinstance(answer, str)
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_PATCH = do_DELETE = do_POST

    def _as_policy(self, request: replies.Body) -> tuple[int, replies.Body]:
        """The same reply a few times, and then the news that the context is full."""
        server, model = self.server, request["model"]
        if f"Bearer {server.key}" not in (self.headers["Authorization"], f"Bearer {self.headers['X-Api-Key']}"):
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
