"""`python -m support.real_servers RESULTS MODEL`: SkyRL's real server actor, vLLM's real web app and the real router.

Only the engine behind the app is scripted. It notes what each caller gets, and what listens where.
"""

import asyncio
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import ray
from skyrl.backends.skyrl_train.inference_servers import setup, vllm_server_actor

from support import listeners


def serve_tokens(request, *more):
    raise ValueError("An image reached the engine." if request.features else "It reached the engine.")


class Server(vllm_server_actor.VLLMServerActor):
    async def start(self):
        async def init_app_state(engine, state, args):
            state.engine_client, state.log_stats = engine, False
            state.serving_tokens = Mock(serve_tokens=AsyncMock(side_effect=serve_tokens))
            state.serving_render = Mock(render_chat_request=AsyncMock(side_effect=ValueError("It was rendered.")))

        engine = AsyncMock(errored=False, is_sleeping=AsyncMock(return_value=False))
        vllm_server_actor.AsyncLLMEngine = Mock(from_engine_args=Mock(return_value=engine))
        vllm_server_actor.init_app_state = init_app_state
        return await super().start()


def from_a_worker(client):
    """As SkyRL's workers call the servers."""
    from skyrl.backends.skyrl_train.weight_sync.control_plane import SkyrlWeightSyncClient

    sender = SkyrlWeightSyncClient(client.server_urls)
    sender.start_weight_update()
    # And as vLLM's engine does: a spawned process joins Ray anew, with this job's runtime_env, to start its workers.
    context = ray.get_runtime_context()
    with ProcessPoolExecutor(1, get_context("spawn")) as engine:
        token = engine.submit(listeners.in_a_new_job, context.gcs_address, context.runtime_env, "HF_TOKEN").result()
    return asyncio.run(client.is_sleeping()), token


async def with_an_image(client):
    """As the trainer sends them. Each gives the error of whatever it reached."""
    features = {"mm_hashes": {"image": ["a"]}, "mm_placeholders": {"image": [{"offset": 0, "length": 1}]}}
    request = {"prompt_token_ids": [[1]], "sampling_params": {"bad_words": ["a"]}, "mm_features": [features]}
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}
    with_support = replace(client, enable_return_sample_support_set=True).generate(
        request | {"return_sample_support": True}
    )
    calls = client.generate(request), client.render_chat_completion({"json": body}), with_support
    return list(map(str, await asyncio.gather(*calls, return_exceptions=True)))


def without_the_key(url):
    text = {"token_ids": [1], "sampling_params": {}}
    calls = {
        "text": ("/inference/v1/generate", text),
        "media": ("/inference/v1/generate", text | {"content_parts": [{"type": "text", "text": "a"}]}),
        **{route: (f"/{route}", {}) for route in ("sleep", "collective_rpc", "update_weights", "invocations")},
    }
    replies = {name: httpx.post(url + path, json=body, timeout=60) for name, (path, body) in calls.items()}
    return {name: [reply.status_code, reply.json()["error"]["message"]] for name, reply in replies.items()}


if __name__ == "__main__":
    from skyrl_verifiers.backends.ray import cluster, server_patches
    from support import real_servers
    from support.vllm_checks import config

    results, model = Path(sys.argv[1]), sys.argv[2]
    cfg = config([f"trainer.policy.model.path={model}", f"run_dir={results.parent / 'run'}"])
    engine = cfg.generator.inference_engine
    engine.router_init_kwargs = server_patches.router_arguments(engine.router_init_kwargs)
    engine.enable_ray_prometheus_stats = False
    vllm_server_actor.VLLMServerActor = real_servers.Server
    with cluster.connected(cfg):
        client, servers = setup.build_new_inference_client(cfg, None)
        try:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            found = {
                "urls": [client.proxy_url, *client.server_urls],
                "listeners": listeners.listeners(processes),
                "worker": ray.get(ray.remote(num_cpus=0)(real_servers.from_a_worker).remote(client)),
                "image": asyncio.run(with_an_image(client)),
                "server": without_the_key(client.server_urls[0]),
                "router": without_the_key(client.proxy_url),
            }
        finally:
            servers.router.shutdown()
    results.write_text(json.dumps(found))
