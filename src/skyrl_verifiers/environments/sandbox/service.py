"""The process that makes one worker's sandboxes: `python -m ... PLAN`, with the worker's socket as its input."""

import json
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from skyrl_verifiers.environments.sandbox import bubblewrap, containers, packages
from skyrl_verifiers.environments.sandbox.plan import SandboxPlan
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.process import SandboxProcess
from skyrl_verifiers.worker.wire import encode

LONGEST_REQUEST = 1 << 16
# Where only containers can run, for an environment that names no image.
DEFAULT_IMAGE = "python:3.11-slim"
ENDING_SECONDS = 10
PROBE = "python -c 'import struct' > file && cat file"

_probing = threading.Lock()


def serve(plan: SandboxPlan, requests: socket.socket) -> None:
    """Until the worker has gone."""
    doors: dict[socket.socket, threading.Thread] = {}

    def attend(door: socket.socket) -> None:
        with door, suppress(OSError):
            try:
                _answer(plan, door)
            except Exception as error:
                door.sendall(encode({"error": str(error), "fatal": isinstance(error, SandboxFailure) and error.fatal}))
        del doors[door]

    while (message := socket.recv_fds(requests, 1, 1))[0]:
        door = socket.socket(fileno=message[1][0])
        doors[door] = thread = threading.Thread(target=attend, args=(door,), daemon=True)
        thread.start()
    for door in list(doors):
        with suppress(OSError):
            door.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + ENDING_SECONDS
    for thread in list(doors.values()):
        thread.join(max(0, deadline - time.monotonic()))


def _answer(plan: SandboxPlan, door: socket.socket) -> None:
    with door.makefile("rb") as lines:
        request = json.loads(lines.readline(LONGEST_REQUEST))
    if "packages" in request:
        door.sendall(
            encode({"folder": packages.installed(Path(plan.packages), request["packages"], request["python"])})
        )
    elif "check" in request:
        working_runtime(plan, for_image=False)
        door.sendall(encode({}))
    else:
        runtime = working_runtime(plan, for_image=bool(request["image"]) and not request["with_environment"])
        with _running(plan, door, runtime, request) as wait:
            door.sendall(encode({"in_image": runtime != "bubblewrap"}))
            wait()


def _running(
    plan: SandboxPlan, door: socket.socket, runtime: str, request: dict[str, Any]
) -> AbstractContextManager[Callable[[], object]]:
    if runtime == "bubblewrap":
        return bubblewrap.running(plan, door, bool(request["with_environment"]))
    if request["with_environment"]:
        raise SandboxFailure("A sandbox for a tool server needs bubblewrap 0.8 or later.", fatal=True)
    return containers.running(plan, door, runtime, request["image"] or DEFAULT_IMAGE)


def working_runtime(plan: SandboxPlan, for_image: bool) -> str:
    """The first that works here."""
    names = [*containers.ENGINES, "bubblewrap"] if for_image else ["bubblewrap", *containers.ENGINES]
    problems = ""
    for name in names if plan.runtime == "auto" else [plan.runtime]:
        with _probing:
            problem = _bubblewrap_problem(json.dumps(vars(plan))) if name == "bubblewrap" else containers.problem(name)
        if problem is None:
            return name
        problems += f"\n  {name}: {problem}"
    raise SandboxFailure(
        f"It runs code in a sandbox, and none can start on this machine:{problems}\nInstall bubblewrap 0.8 or later "
        "and allow user namespaces, or install Podman or Docker. To use Prime's cloud, set "
        "rollout.sandbox.runtime=prime.",
        fatal=True,
    )


@cache
def _bubblewrap_problem(plan: str) -> str | None:
    """Hosts forbid namespaces in many ways, so the only sure test is to run something."""
    ours, theirs = socket.socketpair()
    try:
        with ours, theirs, bubblewrap.running(SandboxPlan(**json.loads(plan)), theirs, False) as wait:
            request = {"argv": ["sh", "-c", PROBE], "variables": {}, "folder": "", "child_seconds": 0}
            result = SandboxProcess(ours, request).communicate(b"", None, 500)
            ours.close()
            wait()
    except (SandboxFailure, OSError) as error:
        return str(error)
    return f"Python does not run in it. {result.texts[1].strip()}" if result.status else None


if __name__ == "__main__":
    serve(SandboxPlan(**json.loads(sys.argv[1])), socket.socket(fileno=0))
