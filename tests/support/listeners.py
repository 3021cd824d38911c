"""What the processes that a test has started listen on, and whom their Ray serves."""

import os
from contextlib import suppress
from ipaddress import ip_address
from types import SimpleNamespace

import grpc
import psutil
import ray
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc


def listeners(processes):
    """The name, address and port of each listening socket."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    address = ip_address(connection.laddr.ip)
                    address = getattr(address, "ipv4_mapped", None) or address
                    found.append((process.name(), str(address), connection.laddr.port))
    return found


def ray_answer(address, token):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            ask = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).GetClusterId
            ask(gcs_service_pb2.GetClusterIdRequest(), metadata=metadata, timeout=60)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def in_a_new_job(address, runtime_env, variable):
    ray.init(address, runtime_env=runtime_env)
    return ray.get(ray.remote(num_cpus=0)(lambda: os.environ[variable]).remote())


def look_at(processes):
    """For a run with a Ray of its own."""
    commands = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            commands += process.cmdline()
            if process.name() == "raylet":
                variables = process.environ()
                (address,) = (word.split("=")[1] for word in process.cmdline() if word.startswith("--gcs-address="))
    tokens = {"no token": None, "another": "0" * 64, "its own": variables.get("RAY_AUTH_TOKEN")}
    answers = {name: ray_answer(address, token) for name, token in tokens.items()}
    return SimpleNamespace(
        listeners=listeners(processes), commands=" ".join(commands), variables=variables, answers=answers
    )
