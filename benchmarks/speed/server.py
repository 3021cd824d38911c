"""A stand-in for vLLM's server, in a process of its own: `python server.py MODEL DELAY`. It prints its port."""

import asyncio
import random
import sys
from typing import Any

import orjson
from aiohttp import web
from transformers import AutoTokenizer

WINDOW = 1 << 20
REPLY_TOKENS = 100
WORDS = " the box must go up and then to the left of the wall so that we can push it down on a free goal"


def completion(ids: list[int], reason: str = "stop", logprob: float = -0.6931471824645996) -> bytes:
    content = [{"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []} for token in ids]
    return orjson.dumps({"choices": [{"token_ids": ids, "finish_reason": reason, "logprobs": {"content": content}}]})


class Server:
    def __init__(self, tokenizer: Any, delay: float) -> None:
        self._delay, self._rng = delay, random.Random(0)
        words = tokenizer.encode(WORDS)
        replies = [[*self._rng.choices(words, k=REPLY_TOKENS - 1), tokenizer.eos_token_id] for _ in range(256)]
        self._bodies, self._text = list(map(completion, replies)), tokenizer.decode(replies[0][:-1])
        self._broken = {"abort": completion(words, "abort"), "logprob": completion(words, logprob=-9999.0)}
        self._dropped: set[str] = set()

    async def generate(self, request: web.Request) -> web.Response:
        """A session's id may begin with the name of a fault. A connection is only dropped once."""
        await request.read()
        await asyncio.sleep(self._delay)
        session = request.headers.get("X-Session-ID", "")
        fault = session.partition("-")[0]
        if fault == "500":
            return web.json_response({"error": {"message": "the engine broke"}}, status=500)
        if fault == "drop" and session not in self._dropped and request.transport:
            self._dropped.add(session)
            request.transport.abort()
        body = self._broken.get(fault) or self._rng.choice(self._bodies)
        return web.Response(body=body, content_type="application/json")

    async def chat(self, request: web.Request) -> web.Response:
        """For stock Verifiers, whose harness asks for a stream."""
        delta = {"role": "assistant", "content": self._text}
        chunk = {"id": "reply", "object": "chat.completion.chunk", "created": 0, "model": "base"}
        event = orjson.dumps({**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]})
        return web.Response(body=b"data: %b\n\ndata: [DONE]\n\n" % event, content_type="text/event-stream")

    async def describe(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "base", "max_model_len": WINDOW}]})


async def serve(model: str, delay: str) -> None:
    server = Server(AutoTokenizer.from_pretrained(model), float(delay))
    app = web.Application(client_max_size=1 << 28)
    app.router.add_post("/inference/v1/generate", server.generate)
    app.router.add_post("/v1/chat/completions", server.chat)
    app.router.add_post("/finish_session", server.describe)
    app.router.add_get("/v1/models", server.describe)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
