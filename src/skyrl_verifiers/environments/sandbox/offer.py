"""Offer sandboxes to a worker. Their service starts only when the worker first asks for something."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.environments.access import environment_folders
from skyrl_verifiers.environments.confinement.view import PACKAGE, cache_folder, python_paths
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.sandbox.plan import SandboxPlan
from skyrl_verifiers.environments.store import default_root
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.wire import ALLOW_NETWORK

SERVICE = "skyrl_verifiers.environments.sandbox.service"


def sandbox_settings(options: RolloutOptions) -> dict[str, Any]:
    """The keys and the grant together, as they travel to each node."""
    if (network := os.environ.get(ALLOW_NETWORK) or "0") not in ("0", "1"):
        raise UserError(f"{ALLOW_NETWORK} is '{network}'. Give 1 to let sandboxes use the network, or 0.")
    seconds = options.sandbox.command_timeout or options.env_timeout / 3
    return {**asdict(options.sandbox), "command_timeout": seconds, "network": network == "1"}


@contextmanager
def offering_sandboxes(environment: Environment, settings: dict[str, Any]) -> Iterator[int]:
    """Yields the descriptor for the worker to inherit. Every sandbox has ended when the block has."""
    ours, theirs = socket.socketpair()

    def serve() -> None:
        with ours:  # If the service ends, the worker's requests fail and do not wait.
            if ours.recv(1, socket.MSG_PEEK):
                argv = [sys.executable, "-P", "-m", SERVICE, json.dumps(vars(_plan(environment, settings)))]
                # This copy of the package, whatever the current folder has become. Ctrl-C is not for the service.
                subprocess.run(argv, stdin=ours.fileno(), env=_finding_this_package(), start_new_session=True)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    with theirs:
        try:
            yield theirs.fileno()
        finally:
            with suppress(OSError):
                theirs.shutdown(socket.SHUT_RDWR)
            thread.join()


def _finding_this_package() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGE.parent), os.getenv("PYTHONPATH")]))}


def _plan(environment: Environment, settings: dict[str, Any]) -> SandboxPlan:
    folders = environment_folders(environment)
    return SandboxPlan(
        runtime=settings["runtime"],
        network=settings["network"],
        memory=int(settings["memory_gb"] * 1e9),
        disk=int(settings["disk_gb"] * 1e9),
        processes=settings["max_processes"],
        packages=str(default_root() / "sandbox-packages" / cache_folder(environment).name),
        environment=[str(path) for path in python_paths(environment)],
        private=[str(path) for path in (default_root(), Path.home(), Path.cwd(), *folders)],
    )
