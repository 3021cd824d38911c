"""Play one task against a scripted model. Some environments load under a wrong Verifiers release and fail only then."""

import asyncio
import json
import os
import secrets
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Adapter
from skyrl_verifiers.worker.wire import CALL_PREFIX, GATEWAY_KEY_VARIABLE, OUT_OF_TOKENS

TURNS = 3
SECONDS = 300
REPLY = "<think>Let me try.</think>\n<answer>1</answer>"


def probe(adapter: Adapter, args: dict[str, Any]) -> str | None:
    """What went wrong, if anything."""
    task = next(adapter.tasks(args, ["train", "eval"]).tasks, None)
    if task is None:
        raise UserError("It has no tasks. Check its arguments.")
    os.environ[GATEWAY_KEY_VARIABLE] = secrets.token_urlsafe(24)

    async def play(base_url: str) -> str | None:
        async with adapter.serving(args, base_url, allow_code=False) as play_group, asyncio.timeout(SECONDS):
            outcomes = await play_group(json.dumps(task.payload), ["first", "second"])
        for outcome in outcomes:
            if outcome.error or not any(seat.calls for seat in outcome.seats):
                return outcome.error or "It kept no record of its model calls."
        return None

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        return asyncio.run(play(f"http://127.0.0.1:{server.server_port}/v1"))


class ScriptedModel(BaseHTTPRequestHandler):
    """Gives the same reply a few times, and then says that the context is full."""

    calls: Counter[str] = Counter()  # noqa: RUF012 - One worker runs one probe.

    def do_POST(self) -> None:
        model = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["model"]
        self.calls[model] += 1
        if self.headers["Authorization"] != f"Bearer {os.environ[GATEWAY_KEY_VARIABLE]}":
            self._answer(401, {"error": {"message": "The key is wrong."}})
        elif self.calls[model] > TURNS:
            self._answer(
                400, {"error": {"message": "This model's maximum context length is 1.", "code": OUT_OF_TOKENS}}
            )
        else:
            choice = {"index": 0, "message": {"role": "assistant", "content": REPLY}, "finish_reason": "stop"}
            usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            header = {
                "id": f"{CALL_PREFIX}{self.calls[model]}",
                "object": "chat.completion",
                "created": 0,
                "model": model,
            }
            self._answer(200, {**header, "choices": [choice], "usage": usage})

    def _answer(self, status: int, body: dict[str, Any]) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
