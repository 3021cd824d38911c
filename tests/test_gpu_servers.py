"""What a GPU run listens on and whom it serves. `test_gpu_launcher.py` looks at a whole run."""

import json
import os
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from loguru import logger
from skyrl.train.config import SkyRLTrainConfig
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from support.gpus import light_vllm, quiet_variables
from support.packages import run
from support.vllm_checks import config

from skyrl_verifiers.backends.ray import cluster, engine_key, internals, job_secrets
from skyrl_verifiers.errors import UserError

ENGINE = "generator.inference_engine"
KEY = "not-a-real-key-1"
TEXT = {"token_ids": [1], "sampling_params": {}, "features": None}


@pytest.mark.parametrize(
    ("path", "body", "key", "served"),
    [
        ("/update_weights", {}, KEY, True),
        ("/update_weights", {}, None, False),
        ("/update_weights", {}, KEY[:-1], False),
        ("/health/more", {}, None, False),
        ("/health", {}, None, True),
        ("/inference/v1/generate", TEXT, None, True),
        ("/inference/v1/generate", TEXT | {"features": {"kwargs_data": {}}}, None, False),
        ("/inference/v1/generate", [], None, False),
    ],
)
async def test_without_the_key_a_server_only_samples_text(monkeypatch, path, body, key, served):
    async def echo(request):
        return Response(await request.body())

    async def in_pieces():
        for character in json.dumps(body):
            yield character.encode()

    monkeypatch.setenv(engine_key.VARIABLE, KEY)
    app = engine_key.KeyMiddleware(Starlette(routes=[Route("/{path:path}", echo, methods=["POST"])]))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        reply = await client.post(path, content=in_pieces(), headers={engine_key.HEADER: key} if key else {})
    assert (reply.status_code, reply.json() == body) == ((200, True) if served else (401, False))


def test_each_library_is_told_to_use_loopback_on_one_machine_alone(monkeypatch):
    wanted = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name in wanted:
        monkeypatch.delenv(name, raising=False)
    assert cluster.own_variables(loopback=True).items() >= wanted.items()
    assert not cluster.own_variables(loopback=False).keys() & wanted.keys()


def test_no_secret_is_in_what_ray_is_told_of_a_job():
    secret = {"HF_TOKEN": "hf_not_a_real_token", "HF_ENDPOINT": "https://me:not-a-password@mirror.example"}
    told, apart = job_secrets.runtime_env({**secret, "NCCL_DEBUG": "INFO"})
    assert apart == secret
    assert told["env_vars"].keys() == {"NCCL_DEBUG", job_secrets.ENTRY}


def test_the_workers_get_no_token_of_the_trainers_and_no_value_is_logged(monkeypatch):
    mirror = "https://me:not-a-password@mirror.example"
    for name, value in {"HF_ENDPOINT": mirror, "WANDB_API_KEY": KEY, "GRAFANA_API_TOKEN": KEY}.items():
        monkeypatch.setenv(name, value)
    cfg, logged = SkyRLTrainConfig(), []
    cfg.trainer.grafana_annotations.enabled = True
    sink = logger.add(logged.append)
    variables = internals.worker_variables(cfg, lambda: True)
    logger.remove(sink)
    assert variables["HF_ENDPOINT"] == mirror
    assert KEY not in variables.values()
    assert not logged


def test_a_secret_that_a_worker_printed_is_taken_out_of_its_log(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    (log := tmp_path / "infra.log").write_bytes(b"10%\r\xff\nBearer hf_not_a_real_token\nlast")
    job_secrets.redact_log(log)
    assert log.read_bytes() == b"10%\r\xff\nBearer <env:HF_TOKEN>\nlast"


def test_the_router_waits_as_long_as_we_do():
    def limits(*overrides):
        cfg = config(overrides)
        return cfg.rollout.engine_timeout, cfg.generator.inference_engine.router_init_kwargs["request_timeout_secs"]

    routers = f"{ENGINE}.router_init_kwargs.request_timeout_secs=90"
    assert limits() == (3600, 3600)
    assert limits("rollout.engine_timeout=7200.5") == (7200.5, 7201)
    assert limits(routers) == (90, 90)
    with pytest.raises(UserError, match=r"before rollout\.engine_timeout"):
        limits(routers, "rollout.engine_timeout=91")


STORES = """
import multiprocessing, sys, psutil

def listen():
    import torch.distributed as dist

    # As vLLM does it: a store on any free port, which the process group then shares.
    store = dist.TCPStore("127.0.0.1", 0, 1, True, wait_for_workers=False, multi_tenant=True)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{store.port}", rank=0, world_size=1)
    print(*(one.laddr.ip for one in psutil.Process().net_connections() if one.laddr.port == store.port))

if __name__ == "__main__":
    from skyrl_verifiers.backends.ray import server_patches, job_secrets

    server_patches.apply()
    assert not {"torch", "vllm", "skyrl"} & sys.modules.keys()
    multiprocessing.get_context("spawn").Process(target=listen).start()
"""


def test_a_store_listens_on_its_host_alone_even_in_a_spawned_engine(tmp_path):
    (tmp_path / "stores.py").write_text(STORES)
    with quiet_variables() as variables:
        output = run(sys.executable, tmp_path / "stores.py", env=variables).stdout
    assert set(output.splitlines()[-1].split()) == {"127.0.0.1"}


@pytest.mark.slow
def test_skyrls_real_servers_and_router_listen_on_loopback_and_need_the_key(tiny_model, tmp_path):
    with quiet_variables() as variables:
        variables["PYTHONPATH"] += f"{os.pathsep}{light_vllm()}"
        variables |= {"RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "GPU": 1}', "HF_TOKEN": KEY}
        run(sys.executable, "-m", "support.real_servers", tmp_path / "results.json", tiny_model, env=variables)
    found = json.loads((tmp_path / "results.json").read_text())
    sockets = {(address, port) for _, address, port in found["listeners"]}
    assert {address for address, _ in sockets} == {"127.0.0.1"}
    assert {(url.hostname, url.port) for url in map(urlsplit, found["urls"])} <= sockets
    assert found["worker"] == [False, KEY]
    phrases = "An image reached the engine.", "It was rendered.", "requires sampling_params.top_k"
    assert all(map(str.__contains__, found["image"], phrases)), found["image"]
    for replies in (found["server"], found["router"]):
        assert replies.pop("text") == [400, "It reached the engine."]
        assert {status for status, _ in replies.values()} == {401}
