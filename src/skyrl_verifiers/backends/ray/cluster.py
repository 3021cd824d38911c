"""Start a Ray of our own, or join the user's, with what SkyRL's workers need."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
import torch
from ray.exceptions import AuthenticationError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from skyrl.env_vars import SKYRL_RAY_PG_TIMEOUT_IN_S
from skyrl.train.utils.utils import run_p2p_access_check

from skyrl_verifiers import buckets
from skyrl_verifiers.backends.ray import engine_key, job_secrets, server_patches
from skyrl_verifiers.backends.ray.internals import restricted_ray, worker_variables
from skyrl_verifiers.config import placement
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.machine import cluster_address, has_module

NO_REPORTS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Left alone, each library listens on an outer interface that it picks.
ON_LOOPBACK = {"VLLM_HOST_IP": server_patches.LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# A job that has just ended holds its GPUs a little longer.
RELEASE_SECONDS = 20


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    resources: dict[str, float]

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def pinned(self) -> dict[str, Any]:
        """The options of a task or actor that runs here. It reserves nothing, since SkyRL's placement may need all."""
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}


def nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in ray.nodes() if node["Alive"]
    ]


@contextmanager
def connected(cfg: RunConfig) -> Iterator[None]:
    """In place of SkyRL's `initialize_ray`. A Ray of our own ends with the block; of the user's, only our job."""
    address = cluster_address()
    if address and address.startswith("ray://"):
        raise UserError(
            "RAY_ADDRESS is a Ray Client address, through which SkyRL cannot train. Run this on a node of the cluster, "
            "with RAY_ADDRESS=auto."
        )
    loopback = address is None and not _has_engines_elsewhere(cfg)
    own = own_variables(loopback)
    if placement.has_own_engines(get := placement.reading(cfg)) or placement.launches_teacher(get):
        own[engine_key.VARIABLE] = job_secrets.new_secret()
    os.environ.pop("RAY_ENABLE_AUTO_CONNECT", None)  # The workers would inherit our guard against a stray start.
    if address is None:
        os.environ.pop("RAY_ADDRESS", None)
    server_patches.apply()
    with patch.dict(os.environ, own), restricted_ray(loopback):
        variables = worker_variables(cfg, lambda: _peer_access(cfg, address)) | own
        if buckets.is_url(cfg.trainer.ckpt_path):  # Each rank writes its own shard there.
            variables |= {name: value for name, value in os.environ.items() if name.startswith(buckets.VARIABLES)}
        variables["SKYRL_LOG_FILE"] = str(Path(cfg.trainer.log_path) / f"infra-{datetime.now():%y%m%d_%H%M%S}.log")
        # The workers of a Ray that we start inherit our variables.
        sent = {name: value for name, value in variables.items() if address or os.environ.get(name) != value}
        with _session(address, sent):
            check_capacity(cfg)
            yield


def _has_engines_elsewhere(cfg: RunConfig) -> bool:
    """Those must be able to reach our workers for the weights."""
    engine = cfg.generator.inference_engine
    urls = filter(None, [engine.external_proxy_url, *(engine.external_server_urls or [])])
    return any(urlsplit(url).hostname not in ("localhost", server_patches.LOOPBACK, "::1") for url in urls)


def own_variables(loopback: bool) -> dict[str, str]:
    """What we set for every process of the job, unless the user has."""
    own = NO_REPORTS | (ON_LOOPBACK if loopback else {})
    if not has_module("flashinfer_jit_cache"):  # vLLM would compile that sampler as it starts, with a CUDA toolkit.
        own["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    return {name: os.environ.get(name, value) for name, value in own.items()}


@contextmanager
def _session(address: str | None, variables: dict[str, str]) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    # "local", or Ray would join whichever cluster was last started on this machine.
    options: dict[str, Any] = {"address": address} if address else {"address": "local", "include_dashboard": False}
    runtime_env, secret = job_secrets.runtime_env(variables)
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(job_secrets.private_token())
        stack.callback(signal.signal, signal.SIGTERM, on_sigterm)
        stack.callback(ray.shutdown)
        try:
            ray.init(**options, runtime_env=runtime_env)
        except (ConnectionError, ValueError, RuntimeError, AuthenticationError) as error:
            if address is None:
                raise
            raise UserError(
                f"Cannot join the Ray cluster at RAY_ADDRESS={address}. {str(error).strip()}\nStart it with the GPU "
                "runtime's `ray`. If it has a token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN here too. To train on "
                "this machine alone, unset RAY_ADDRESS."
            ) from error
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler exits at once, and ours saves first.
        with job_secrets.shared_with_workers(runtime_env["env_vars"][job_secrets.ENTRY], secret):
            yield


def _peer_access(cfg: RunConfig, address: str | None) -> bool:
    if address is None or torch.cuda.is_available():
        return run_p2p_access_check()
    with _session(address, {}):  # A job's variables are fixed when it starts, so this takes a job of its own.
        check_capacity(cfg)
        if not cfg.gpu.autoscale and all(node.gpus < 2 for node in nodes()):
            return False
        answer = ray.remote(num_gpus=2, num_cpus=0)(run_p2p_access_check).remote()
        if not ray.wait([answer], timeout=SKYRL_RAY_PG_TIMEOUT_IN_S)[0]:
            raise UserError(
                f"No node had two free GPUs within {SKYRL_RAY_PG_TIMEOUT_IN_S} s. Free them, or raise "
                "SKYRL_RAY_PG_TIMEOUT_IN_S."
            )
        return ray.get(answer)


def check_capacity(cfg: RunConfig) -> None:
    if cfg.gpu.autoscale:
        return
    claims, cluster = placement.claims(placement.reading(cfg)), nodes()
    wanted = min(sum(claim.gpus for claim in claims), sum(node.gpus for node in cluster))
    deadline = time.monotonic() + RELEASE_SECONDS
    while (free := int(ray.available_resources().get("GPU", 0))) < wanted and time.monotonic() < deadline:
        time.sleep(0.5)
    check_claims(claims, cluster, free)


def check_claims(claims: list[placement.Claim], cluster: list[Node], free: int) -> None:
    """SkyRL would wait three minutes for a placement that cannot be had, or for ever."""
    wanted, present = sum(claim.gpus for claim in claims), sum(node.gpus for node in cluster)
    shares = ", ".join(f"{claim.gpus} for {claim.holder}" for claim in claims)
    needs = f"This run needs {count(wanted, 'GPU')}: {shares}."
    if wanted > present:
        apart = sum(claim.holder != "the teacher" for claim in claims) > 1
        shared = ", or colocate them with trainer.placement.colocate_all=true" if apart else ""
        raise UserError(
            f"{needs} Ray has {present}. Lower NUM_GPUS or trainer.placement.policy_num_gpus_per_node{shared}. If the "
            "cluster adds nodes on demand, set gpu.autoscale=true."
        )
    if wanted > free:
        raise UserError(f"{needs} Other jobs hold {present - free} of Ray's {present}. Stop them, or use fewer.")
    room = [min(node.gpus, int(node.resources.get("CPU", 0))) for node in cluster]
    if wanted > sum(room):
        raise UserError(f"{needs} SkyRL takes a CPU with each, and Ray has too few. Start it with a higher --num-cpus.")
    for claim in sorted(claims, key=lambda claim: -claim.gpus_per_node):
        for _ in range(claim.nodes):
            if max(room) < claim.gpus_per_node:
                raise UserError(
                    f"No node has {count(claim.gpus_per_node, 'GPU')} left for {claim.holder}. Lower its "
                    "trainer.placement.*_num_gpus_per_node, and raise its *_num_nodes."
                )
            room[room.index(min(left for left in room if left >= claim.gpus_per_node))] -= claim.gpus_per_node
