"""A loopback server over the local engine. It answers as vLLM does, and puts each request to vLLM's own classes."""

import asyncio
import copy
import json
import os
import threading
from concurrent.futures import Future

import orjson
import torch
from aiohttp import web
from peft import PeftModel
from skyrl.backends.skyrl_train.inference_servers.generate_wire import pack_sample_support
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest, GenerateTokensResponse
from vllm.sampling_params import SamplingParams

from skyrl_verifiers.backends.local.engine import EngineSettings, LocalEngine
from skyrl_verifiers.backends.local.network import Compute, LanguageModel
from skyrl_verifiers.backends.ray import engine_key
from support.teachers import prompt_logprobs


def validate(body):
    """`GenerateRequest` lets unknown keys vanish, so they are looked for here."""
    assert body.keys() <= GenerateRequest.model_fields.keys()
    GenerateRequest.model_validate(body)
    SamplingParams(**body["sampling_params"])


def refusal(status, message):
    kind = {400: "BadRequestError", 401: "Unauthorized", 404: "NotFoundError", 500: "InternalServerError"}[status]
    return web.json_response(
        {"error": {"message": message, "type": kind, "param": None, "code": status}}, status=status
    )


@web.middleware
async def needing_the_key(request, handler):
    """So that a run fails if one of SkyRL's callers comes without it."""
    is_open = request.path in (*engine_key.OPEN_ROUTES, *engine_key.SAMPLING_ROUTES)
    if is_open or request.headers.get(engine_key.HEADER) == os.environ[engine_key.VARIABLE]:
        return await handler(request)
    return refusal(401, "This request needs the run's key.")


class VllmServer:
    """`args` are those that SkyRL built for vLLM. Each request is noted in `requests.jsonl` in `folder`."""

    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.name = (args.served_model_name or [args.model])[0]
        self.base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        self.window = args.max_model_len or self.base.config.max_position_embeddings
        self.engines, self.models, self.asleep, self.syncs = {}, {}, set(), 0
        self.serve(self.name, self.base)
        self.note_memory()

    def start(self):
        """In a thread, since the trainer blocks its own loop while the workers send weights."""
        url = Future()
        threading.Thread(target=lambda: asyncio.run(self.listen(url)), daemon=True).start()
        return url.result(60)

    async def listen(self, url):
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        app = web.Application(client_max_size=1 << 26, middlewares=[needing_the_key])
        for name in ("sleep", "wake_up", "pause", "resume", "reset_prefix_cache", "take_weights"):
            app.router.add_post(f"/{name}", getattr(self, name))
        for route in engine_key.SAMPLING_ROUTES:
            app.router.add_post(route, self.generate)
        app.router.add_post("/skyrl/v1/load_lora_adapter", self.load_lora_adapter)
        app.router.add_get("/health", self.reset_prefix_cache)
        app.router.add_get("/is_sleeping", self.is_sleeping)
        app.router.add_get("/v1/models", self.list_models)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url.set_result(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await asyncio.Future()

    def serve(self, name, model):
        processed = self.args.logprobs_mode == "processed_logprobs"
        settings = EngineSettings(name, self.window, self.args.max_num_seqs, 32768, processed, self.args.seed)
        policy = LanguageModel(model, Compute(torch.device("cpu"), False, 1024))
        self.models[name], self.engines[name] = model, LocalEngine(policy, self.tokenizer, settings)

    def load(self, name, weights):
        with self.engines[name].model_lock:
            self.models[name].load_state_dict(weights)
        self.syncs += 1

    def note_memory(self):
        marker = self.folder / "engine-holds-the-gpu"
        marker.unlink(missing_ok=True) if "kv_cache" in self.asleep else marker.touch()

    async def generate(self, request):
        body, session = await request.json(), request.headers.get("X-Session-ID", "")
        with_support = request.path.startswith("/skyrl") and body.pop("return_sample_support", False)
        try:
            validate(body)
        except Exception as error:
            return refusal(400, f"vLLM refuses the request: {error!r}")
        if self.asleep:
            return refusal(500, "The engine is asleep.")
        await self.unpaused.wait()
        if body["model"] not in self.engines:
            return refusal(404, f"The model `{body['model']}` does not exist.")
        with (self.folder / "requests.jsonl").open("a") as file:
            file.write(json.dumps({**body, "syncs": self.syncs}) + "\n")
        engine, params = self.engines[body["model"]], dict(body["sampling_params"])
        scores_prompt = params.pop("prompt_logprobs", None) is not None
        if scores_prompt:  # As a teacher is asked. The local engine has no use for these two.
            del params["n"], params["output_kind"]
        try:
            batch = {"prompt_token_ids": [body["token_ids"]], "sampling_params": params, "session_ids": [session]}
            output = await engine.generate(batch | {"return_sample_support": with_support})
        except ValueError as error:
            return refusal(400, str(error))
        finally:
            await engine.finish_session(session)  # So that a reply follows from the request and the weights alone.
        ids, logprobs = output["response_ids"][0], output["response_logprobs"]
        content = logprobs and [{"token_id": i, "logprob": p} for i, p in zip(ids, logprobs[0], strict=True)]
        choice = {"index": 0, "token_ids": ids, "finish_reason": output["stop_reasons"][0]}
        if with_support:
            support = {"rollout_sample_support": pack_sample_support(output["rollout_sample_support"][0])}
            reply = {"choices": [choice | support | {"logprobs": {"content": content}}]}
            return web.json_response(body=orjson.dumps(reply))  # SkyRL's client scans for this very layout.
        scores = prompt_logprobs(self.models[body["model"]], body["token_ids"]) if scores_prompt else None
        choices = [{**choice, "logprobs": content and {"content": content}}]
        reply = GenerateTokensResponse(choices=choices, prompt_logprobs=scores)
        return web.json_response(reply.model_dump(mode="json"))

    async def take_weights(self, request):
        if "weights" in self.asleep:
            return refusal(500, "The weights have no memory to go into.")
        self.load(self.name, torch.load(self.folder / "weights.pt"))
        return web.json_response({})

    async def load_lora_adapter(self, request):
        body = await request.json()
        adapted = PeftModel.from_pretrained(copy.deepcopy(self.base), body["lora_path"])
        if not self.args.enable_lora or adapted.peft_config["default"].r > self.args.max_lora_rank:
            return refusal(400, "LoRA is off, or the adapter's rank is over max_lora_rank.")
        merged = adapted.merge_and_unload()
        if body["lora_name"] not in self.engines:
            self.serve(body["lora_name"], merged)
        self.load(body["lora_name"], merged.state_dict())
        return web.json_response({})

    async def sleep(self, request):
        if not self.args.enable_sleep_mode:
            return refusal(500, "Sleep mode is off.")
        self.asleep = {"weights", "kv_cache"}
        if request.query["level"] == "2":  # That level throws the weights away.
            with self.engines[self.name].model_lock:
                for weight in self.base.parameters():
                    weight.data.zero_()
        self.note_memory()
        return web.json_response({})

    async def wake_up(self, request):
        self.asleep -= set(request.query.getall("tags", self.asleep))
        if not self.asleep:  # SkyRL pauses an engine before its sleep, and counts on this.
            self.unpaused.set()
        self.note_memory()
        return web.json_response({})

    async def is_sleeping(self, request):
        return web.json_response({"is_sleeping": bool(self.asleep)})

    async def pause(self, request):
        self.unpaused.clear()
        return web.json_response({})

    async def resume(self, request):
        self.unpaused.set()
        return web.json_response({})

    async def reset_prefix_cache(self, request):
        return web.json_response({"success": True})

    async def list_models(self, request):
        return web.json_response({"data": [{"id": self.name, "max_model_len": self.window}]})
