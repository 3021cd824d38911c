"""A scripted vLLM server on loopback, for SkyRL's real `RemoteInferenceClient`."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
import orjson
from aiohttp import web
from skyrl.backends.skyrl_train.inference_servers.generate_wire import pack_routed_experts
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient

from skyrl_verifiers.images import from_url


@dataclass
class Say:
    """A scripted reply. Like vLLM, the server cuts it at `max_tokens`."""

    ids: list
    reason: str = "stop"
    status: int = 200
    logprob: float | None = None
    delay: float = 0.0
    drop: bool = False
    """The connection is cut instead."""


@dataclass
class Sampled:
    prompt: list
    ids: list
    logprobs: list
    body: dict
    session: str


class ScriptedEngine:
    def __init__(self, tokenizer, window):
        self.tokenizer, self.window = tokenizer, window
        self._sampling = self.rendered = 0
        self.pixels_a_token = 32 * 32
        self.play({})

    def play(self, scripts):
        """`scripts` maps a session, `<uid>_<repetition>`, to its replies. Any other call is answered "ok"."""
        self.scripts = {session: list(replies) for session, replies in scripts.items()}
        self.calls, self.finished = [], []
        self.most_at_once = 0

    def say(self, text, **options):
        return Say([*self.tokenizer.encode(text), self.tokenizer.eos_token_id], **options)

    @asynccontextmanager
    async def client(self, **options):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/inference/v1/generate", self._generate)
        app.router.add_post("/skyrl/v1/generate", self._generate)
        app.router.add_post("/v1/chat/completions/render", self._render)
        app.router.add_post("/finish_session", self._finish)
        app.router.add_get("/v1/models", self._models)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        client = RemoteInferenceClient(url, [url], 1, model_name="base", tokenizer=self.tokenizer, **options)
        try:
            yield client
        finally:
            await client.teardown()
            await runner.cleanup()

    async def _models(self, request):
        return web.json_response({"data": [{"id": "base", "max_model_len": self.window}]})

    async def _render(self, request):
        """As for a Qwen-VL. An image's URL stands for its tensors."""
        (part,) = (await request.json())["messages"][0]["content"]
        image, self.rendered = from_url(url := part["image_url"]["url"]), self.rendered + 1
        ids = self.tokenizer.encode(
            "user<|vision_start|>" + "<|image_pad|>" * (image.width * image.height // self.pixels_a_token)
        )
        features = {"mm_hashes": {"image": [image.digest]}, "kwargs_data": {"image": [url]}}
        return web.json_response({"token_ids": ids, "features": features})

    async def _finish(self, request):
        self.finished.append(request.query["session_id"])
        return web.json_response({})

    async def _generate(self, request):
        body, session = await request.json(), request.headers["X-Session-ID"]
        prompt = body["token_ids"]
        if len(prompt) >= self.window:
            return web.json_response({"error": {"message": "over the maximum model length"}}, status=400)
        script = self.scripts.get(session)
        reply = script.pop(0) if script else self.say("ok")
        reply = self.say(reply) if isinstance(reply, str) else reply
        self._sampling += 1
        self.most_at_once = max(self.most_at_once, self._sampling)
        try:
            await asyncio.sleep(reply.delay)
        finally:
            self._sampling -= 1
        if reply.drop:
            request.transport.abort()
            return web.Response()
        if reply.status != 200:
            return web.json_response({"error": {"message": "the engine broke"}}, status=reply.status)
        ids = reply.ids[: min(body["sampling_params"]["max_tokens"], self.window - len(prompt))]
        # No two sampled tokens have the same logprob, so a logprob says which token it belongs to.
        logprobs = [reply.logprob or -(len(self.calls) + (index + 1) / 1024) for index in range(len(ids))]
        self.calls.append(Sampled(prompt, ids, logprobs, body, session))
        choice = {
            "token_ids": ids,
            "finish_reason": reply.reason if ids == reply.ids else "length",
            "logprobs": {"content": [{"logprob": value} for value in logprobs]},
        }
        if request.path.startswith("/skyrl"):  # A token's experts say where it stands, and which call computed it.
            places = range(body["sampling_params"].get("routed_experts_prompt_start", 0), len(prompt) + len(ids) - 1)
            choice["routed_experts"] = pack_routed_experts(np.array([[[place, len(self.calls)]] for place in places]))
            return web.json_response(body=orjson.dumps({"choices": [choice]}))  # SkyRL scans for this very layout.
        return web.json_response({"choices": [choice]})


def trained_tokens(output):
    """Each token under the loss mask, with its whole context and its logprob."""
    rows = zip(
        *(output[key] for key in ("prompt_token_ids", "response_ids", "loss_masks", "rollout_logprobs")), strict=True
    )
    return Counter(
        (tuple(prompt + response[:index]), token, logprob)
        for prompt, response, mask, logprobs in rows
        for index, (token, trained, logprob) in enumerate(zip(response, mask, logprobs, strict=True))
        if trained
    )


def sampled_tokens(calls):
    return Counter(
        (tuple(call.prompt + call.ids[:index]), token, logprob)
        for call in calls
        for index, (token, logprob) in enumerate(zip(call.ids, call.logprobs, strict=True))
    )
