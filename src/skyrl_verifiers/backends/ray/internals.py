"""The private names of Ray, and of SkyRL's experiment and router, that we rely on, and our ways round their defects.

`tests/test_contracts.py` fails when an upgrade moves a name or mends a defect.
"""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from loguru import logger
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.utils import utils as skyrl_utils

from skyrl_verifiers.buckets import is_url

# SkyRL forwards these for its trainer and its own generators. Our trainer runs in this process.
TRAINER_ONLY = ("WANDB_", "MLFLOW_", "DAYTONA_", "MODAL_", "UV_")


def set_up_trainer(experiment: BasePPOExp) -> None:
    """The first half of `BasePPOExp.run`. The second neither closes the generator nor stops the router."""
    makedirs = os.makedirs

    def unless_a_url(path: Any, *args: Any, **named: Any) -> None:
        if not is_url(str(path)):  # SkyRL would make a folder that is named `s3:`.
            makedirs(path, *args, **named)

    with patch.object(os, "makedirs", unless_a_url):
        experiment._setup_trainer()


def stop_router(experiment: BasePPOExp) -> None:
    if router := experiment._inference_router:
        router.shutdown()


def scrape_only_if_served(cfg: SkyRLTrainConfig) -> None:
    """A Ray without its `default` extra gives -1 for a node's metrics port, and SkyRL fails on connecting to that."""
    if any(node["Alive"] and node["MetricsExportPort"] < 0 for node in ray.nodes()):
        cfg.generator.inference_engine.enable_ray_prometheus_stats = cfg.trainer.enable_ray_gpu_monitor = False


def mute_unfinished_sessions() -> None:
    """Only SkyRL's fork of the router has that route. With any other, its client warns once for every episode."""

    def is_news(record: logging.LogRecord) -> bool:
        return not re.fullmatch(r"finish_session .* returned HTTP 404", record.getMessage())

    logging.getLogger(RemoteInferenceClient.__module__).addFilter(is_news)


def worker_variables(cfg: SkyRLTrainConfig, peer_access: Callable[[], bool]) -> dict[str, str]:
    """What SkyRL sets for its workers. It would log their values, and may start a Ray to ask for peer access."""

    def supported(max_num_gpus_per_node: int) -> bool:
        return max_num_gpus_per_node > 1 and peer_access()

    logger.disable(skyrl_utils.__name__)
    try:
        with patch.object(skyrl_utils, "peer_access_supported", supported):
            variables = skyrl_utils.prepare_runtime_environment(cfg)
    finally:
        logger.enable(skyrl_utils.__name__)
    variables.pop(cfg.trainer.grafana_annotations.token_env_var, None)  # Only SkyRL's own entry point annotates.
    return {name: value for name, value in variables.items() if not name.startswith(TRAINER_ONLY)}


@contextmanager
def restricted_ray(loopback: bool) -> Iterator[None]:
    """In this block Ray uploads no folder, reports no usage and asks no cloud which one it is."""
    # Under `uv run`, Ray would upload the current folder and have each worker build a virtualenv from it.
    variables = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    variables |= {"RAY_USAGE_STATS_ENABLED": os.environ.get("RAY_USAGE_STATS_ENABLED", "0")}
    if loopback:
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    start_api_server = services.start_api_server
    with tempfile.TemporaryDirectory() as home:
        # With statistics off Ray still queries three metadata addresses, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
        Path(home, ".ray").symlink_to(Path.home() / ".ray")  # Its token is there, if it has one.

        def start_in_that_home(*args: Any, **kwargs: Any) -> Any:
            with patch.dict(os.environ, HOME=home):
                return start_api_server(*args, **kwargs)

        with (
            patch.dict(os.environ, variables),
            # Ray read these two variables when it was imported.
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER and not loopback),
            patch.object(services, "start_api_server", start_in_that_home),
        ):
            yield


@contextmanager
def ray_node(head: str | None, cpus: int, folder: str) -> Iterator[str]:
    """A node that joins `head`, or is one. Yields the head's address.

    `ray start` would also open a Ray Client server, and would take fixed ports that another job may hold.
    """
    role: dict[str, Any] = {"gcs_address": head} if head else {"gcs_server_port": 0, "include_dashboard": False}
    address = services.get_node_ip_address(head) if head else services.get_node_ip_address()
    options = RayParams(node_ip_address=address, num_cpus=cpus, temp_dir=folder, dashboard_agent_listen_port=0, **role)
    # With statistics off, a head that no driver started still posts one report.
    silent = {} if os.environ.get("RAY_USAGE_STATS_ENABLED") == "1" else {"RAY_USAGE_STATS_REPORT_URL": "disabled"}
    with restricted_ray(loopback=False), patch.dict(os.environ, silent):
        started = Node(options, head=head is None, shutdown_at_exit=False, spawn_reaper=True)
        try:
            yield started.gcs_address
        finally:
            started.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
