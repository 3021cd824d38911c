"""A sandbox that is a container of Podman's or Docker's. Its door speaks as `agent` does, but gives no sockets."""

import errno
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from skyrl_verifiers.environments.sandbox.agent import read_request
from skyrl_verifiers.environments.sandbox.plan import SandboxPlan, await_ready
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.wire import KILLED, SANDBOX_PACKAGES

ENGINES = ("podman", "docker")
REGISTRY = re.compile(r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+)(:\d+)?/")
REPOSITORY = re.compile(r"[a-z0-9][\w.-]*(/[\w.-]+)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII)
ANSWER_SECONDS, DISK_SECONDS = 30, 5
# Ending the engine's client does not end a command, so each leaves its process id where a signal can find it.
COMMAND = '{ echo $$ > "$0"; } 2>/dev/null; cd "${1:-.}" || exit 127; shift; exec env "$@"'
SIGNAL = 'read pid < "$0"; kill -"$1" -"$pid" || kill -"$1" "$pid"'
NO_ANSWER, CANNOT_RUN = 124, 127
TRIES = 3
# Docker hands these to a container from its own settings, and they may hold a password.
PROXIES = [
    name for kind in ("http", "https", "ftp", "all", "no") for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")
]


@cache
def problem(engine: str) -> str | None:
    """Docker's client is often there without its server."""
    if shutil.which(engine) is None:
        return f"{engine} is not on the PATH."
    for _ in range(TRIES):
        if (done := _ask(engine, "info")).returncode != NO_ANSWER:
            return (done.stderr.strip()[-300:] or f"`{engine} info` failed.") if done.returncode else None
    # If it is only busy, other workers use the image, and this one must not go without it.
    raise SandboxFailure(
        f"`{engine} info` does not answer. Restart it, or set rollout.sandbox.runtime=bubblewrap.", True
    )


def full_name(image: str) -> str:
    """With its registry, so that it cannot be read as an option, or as a path such as `dir:/home`."""
    registry = REGISTRY.match(image)
    if not REPOSITORY.fullmatch(image[registry.end() :] if registry else image):
        raise SandboxFailure(f"'{image}' is not the name of an image. Fix it in the environment.", fatal=True)
    return image if registry else f"docker.io/{'' if '/' in image else 'library/'}{image}"


def _ask(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1 if isinstance(error, OSError) else NO_ANSWER, "", str(error))


@contextmanager
def running(plan: SandboxPlan, door: socket.socket, engine: str, image: str) -> Iterator[Callable[[], object]]:
    """Yields, once the container runs, a function that answers at the door until that is closed."""
    container = Container(engine, f"skyvf-{secrets.token_hex(8)}")
    Path(plan.packages).mkdir(parents=True, exist_ok=True)
    argv = [engine, "run", "--rm", "--interactive", "--name", container.name]
    argv += ["--network", "host" if plan.network else "none", "--security-opt", "no-new-privileges"]
    argv += ["--memory", str(plan.memory), "--memory-swap", str(plan.memory), "--pids-limit", str(plan.processes)]
    argv += ["--ulimit", f"fsize={plan.disk}:{plan.disk}", "--volume", f"{plan.packages}:{SANDBOX_PACKAGES}:ro"]
    argv += ["--cap-drop", "NET_RAW"]
    argv += ["--http-proxy=false"] if engine == "podman" else [f"--env={name}=" for name in PROXIES]
    # It ends with its input, and so with this process, however that ends.
    argv += ["--entrypoint", "sh", full_name(image), "-c", "echo ready; read _"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            advice = "To do without the image, set rollout.sandbox.runtime=bubblewrap."
            await_ready(process, f"{engine} cannot run the image {image}. {advice}")
            threading.Thread(target=container.watch_disk, args=(plan.disk,), daemon=True).start()
            yield lambda: container.serve(door)
        finally:
            container.remove()
            process.kill()


class Container:
    def __init__(self, engine: str, name: str) -> None:
        self._engine, self.name = engine, name
        self._removed, self._overflowed = threading.Event(), False

    def serve(self, door: socket.socket) -> None:
        while (message := socket.recv_fds(door, 1, 4))[0]:
            threading.Thread(target=self._call, args=message[1], daemon=True).start()

    def remove(self) -> None:
        self._removed.set()
        _ask(self._engine, "rm", "--force", *(["--time", "0"] if self._engine == "podman" else []), self.name)

    def watch_disk(self, limit: int) -> None:
        """An engine can limit a container's disk only on some file systems."""
        while not self._removed.wait(DISK_SECONDS):
            size = _ask(self._engine, "inspect", "--size", "--format", "{{.SizeRw}}", self.name).stdout.strip()
            if size.isdigit() and int(size) > 2 * limit:  # One file may fill the disk, and cost only its own command.
                self._overflowed = True
                self.remove()

    def _call(self, descriptor: int, *streams: int) -> None:
        with socket.socket(fileno=descriptor) as call, suppress(OSError):
            with ExitStack() as stack:
                for stream in streams:
                    stack.callback(os.close, stream)
                request, pid_file = json.loads(read_request(call)), f"/dev/shm/.{secrets.token_hex(8)}"
                words = [request["folder"], *map("=".join, request["variables"].items()), *request["argv"]]
                # The engine's warnings would reach the policy as the command's own.
                argv = [self._engine, "--log-level=error", "exec", "--interactive", self.name]
                argv += ["sh", "-c", COMMAND, pid_file, *words]
                stdin, stdout, stderr = streams
                try:
                    process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr)
                except (ValueError, OSError) as error:  # The command's own fault: it has a NUL byte, or is too long.
                    if isinstance(error, OSError) and error.errno != errno.E2BIG:
                        raise
                    os.write(stderr, f"The command cannot be started: {error}\n".encode(errors="replace"))
                    call.sendall(b"%d\n" % CANNOT_RUN)
                    return
            threading.Thread(target=self._pass_signals, args=(call.dup(), process, pid_file), daemon=True).start()
            status = process.wait()
            if self._overflowed:
                call.sendall(b"%d\n" % KILLED)
            elif status == 0 or self._is_running():  # Otherwise the status is the engine's, and no answer is given.
                call.sendall(b"%d\n" % (status if status >= 0 else 128 - status))
            call.shutdown(socket.SHUT_RDWR)

    def _pass_signals(self, call: socket.socket, process: subprocess.Popen[bytes], pid_file: str) -> None:
        with call, suppress(OSError):
            while process.returncode is None and (number := call.recv(1)):
                sent = _ask(self._engine, "exec", self.name, "sh", "-c", SIGNAL, pid_file, str(number[0]))
                if sent.returncode:  # The container may have no process to spare.
                    process.kill()

    def _is_running(self) -> bool:
        return _ask(self._engine, "inspect", "--format", "{{.State.Running}}", self.name).stdout.strip() == "true"
