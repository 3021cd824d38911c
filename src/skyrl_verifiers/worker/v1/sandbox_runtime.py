"""A local sandbox as a v1 runtime. It starts when it is first used, so an agent that only chats has none."""

import asyncio
import io
import re
import signal
import socket
import threading
import tomllib
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf

from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.episodes import noted
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.process import CHUNK, CommandResult, SandboxProcess, in_thread, off_loop
from skyrl_verifiers.worker.sandbox.relay import LOOPBACK, Relay
from skyrl_verifiers.worker.sandbox.sandbox import LARGEST_FILE, Sandbox, packages_folder
from skyrl_verifiers.worker.wire import ALLOW_NETWORK, SANDBOX_PACKAGES

SCRIPT_HEADER = re.compile(r"(?ms)^# /// script$(.*?)^# ///$")
TIMED_OUT = "\nThe command was stopped after {:g} s.\n"
TOOLS_ENDED = "error: the tool server has ended"
CHOOSE_A_HARNESS = (
    "A task names an image, and its agent names no harness. Set env.args.AGENT.harness.id=bash to give the policy a "
    "shell in it, or choose the harness 'null' for a plain chat."
)
NEEDS_THE_NETWORK = (
    f"A harness or a script in a container needs the network. Set {ALLOW_NETWORK}=1, or do without the image by "
    "setting rollout.sandbox.runtime=bubblewrap."
)

_by_port: dict[int | None, "SandboxRuntime"] = {}


def tool_sandbox(url: str) -> "SandboxRuntime | None":
    """Where a tool server runs, if that is a sandbox of one episode's own."""
    parts = urlsplit(url)
    return _by_port.get(parts.port) if parts.hostname == LOOPBACK else None


class LocalSandboxConfig(vf.DockerConfig):
    """Verifiers' runtimes are a closed set. As a container's, this config takes a task's image and folder."""

    image: str = ""
    denied_a_shell: bool = False
    """Whether the agent has a plain chat only because nobody chose its harness."""


class SandboxRuntime(vf.Runtime):
    with_environment = False
    """Whether it sees the environment's virtualenv, as it must to run one of its tool servers."""

    def __init__(self, config: Any, name: str | None, info: Any) -> None:
        super().__init__(name)
        self.config, self.info = config.model_copy(update={"workdir": config.workdir or "/app"}), info
        self.sandbox: Sandbox | None = None
        self._starting = threading.RLock()
        self._host_ports: set[int] = set()
        self._relays: dict[int, Relay] = {}
        self._exposed: dict[int, Relay] = {}
        self._tool_servers: dict[SandboxProcess, Future[None]] = {}
        self._reaches_host = self._ended = False

    async def start(self) -> None:
        self.info.id = self.name
        if self.config.image and getattr(self.config, "denied_a_shell", False):
            raise noted(SandboxFailure(CHOOSE_A_HARNESS, fatal=True))

    def started(self) -> Sandbox:
        with self._starting:
            if self._ended:
                raise vf.SandboxError("The sandbox has been stopped.")
            if self.sandbox is None:
                self._check_config()
                self.sandbox = Sandbox(self.config.image, {}, self.with_environment)
                if (made := self.sandbox.run(["mkdir", "-p", "--", self.config.workdir])).status:
                    cause = f"A sandbox cannot have the folder {self.config.workdir}. {made.texts[1].strip()}"
                    raise self.sandbox.unusable(f"{cause} Give the task or its runtime another workdir.", fatal=True)
            return self.sandbox

    def _check_config(self) -> None:
        if getattr(self.config, "gpu", None):
            raise noted(SandboxFailure("It asks for a sandbox with a GPU. Give its agent a runtime.", fatal=True))
        if link.settings["network"] and getattr(self, "network_restricted", False):
            message = f"Its tasks restrict the network, and a sandbox has all of it or none. Unset {ALLOW_NETWORK}."
            raise noted(SandboxFailure(message, fatal=True))

    async def teardown(self) -> None:
        if self.sandbox is None and self._starting.acquire(blocking=False):  # Most have nothing to wait for.
            self._ended = True
            self._starting.release()
        if self.sandbox or not self._ended:
            await off_loop(self.cleanup)

    def cleanup(self) -> None:
        with self._starting:
            self._ended = True
            for port in [port for port, runtime in [*_by_port.items()] if runtime is self]:
                del _by_port[port]
            for relay in (*self._relays.values(), *self._exposed.values()):
                relay.close()
            if self.sandbox:
                self.sandbox.close()

    def _start(
        self, argv: list[str], env: dict[str, str], child_seconds: float = 0, is_own: bool | None = False
    ) -> SandboxProcess:
        """A harness's arguments may hold the prompt, and a `pip install` in that is no command of the environment's."""
        sandbox = self.started()
        variables = {**getattr(self, "env", {}), **env, **sandbox.provide_for(_text(argv), is_own)}
        return sandbox.start(argv, variables, self.config.workdir, child_seconds)

    async def _finish(self, process: SandboxProcess, seconds: float | None) -> CommandResult:
        try:
            return await off_loop(self.started().finish, process, seconds)
        except asyncio.CancelledError:
            process.signal(signal.SIGKILL)
            raise

    async def run(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        sandbox = await off_loop(self.started)
        seconds, before_policy = sandbox.seconds, sandbox.before_policy
        result = await self._finish(await off_loop(self._start, argv, env, is_own=None), seconds)
        if result.timed_out:
            sandbox.note_time_out(seconds)
        if result.status or result.stderr:
            await off_loop(sandbox.check_set_up, _text(argv), result, before_policy)
        stdout, stderr = result.texts
        return vf.ProgramResult(result.status, stdout, stderr + TIMED_OUT.format(seconds) * result.timed_out)

    async def run_program(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        """A harness, which lasts as long as its episode. If its own children are the policy's commands, they do not."""
        await off_loop(self.reach_host)
        child_seconds = link.settings["command_timeout"] if argv[0].startswith(SANDBOX_PACKAGES) else 0
        result = await self._finish(await off_loop(self._start, argv, env, child_seconds), None)
        # A signal came from the policy's commands, or from a limit that they went over. What was played is scored.
        return vf.ProgramResult(0 if result.status > 128 else result.status, *result.texts)

    async def open_process(self, argv: list[str], env: dict[str, str]) -> "LiveProcess":
        await off_loop(self.reach_host)
        return LiveProcess(self.started(), await off_loop(self._start, argv, env))

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        # The shell stays, since a tool server ends with its parent.
        process = await off_loop(self._start, ["sh", "-c", '"$@" > "$0" 2>&1; exit', log, *argv], env)
        sandbox = self.started()

        def watch() -> None:
            with suppress(SandboxFailure, ProcessLookupError):  # A failure has been noted for the episode.
                sandbox.finish(process, None)

        ended = in_thread(watch)
        if "vf_tool_" in log:  # As Verifiers names a tool server's.
            self._tool_servers[process] = ended

    async def tool_result(self, call: Coroutine[Any, Any, Any]) -> Any:
        """The policy's code may end a tool server in here, or keep it busy. Either is answered, and so scored."""
        if any(ended.done() for ended in self._tool_servers.values()):
            call.close()
            return TOOLS_ENDED
        calling, seconds = asyncio.create_task(call), self.started().seconds
        ends = [asyncio.wrap_future(ended) for ended in self._tool_servers.values()]
        try:
            done, _ = await asyncio.wait([calling, *ends], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                self.started().note_time_out(seconds)
                for process in self._tool_servers:
                    process.signal(signal.SIGKILL)
                return TOOLS_ENDED + TIMED_OUT.format(seconds)
            if calling in done and calling.exception() and ends:  # The news of its end may be a moment behind.
                await asyncio.wait(ends, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            answered = calling in done and not calling.exception()
            return calling.result() if answered or not any(end.done() for end in ends) else TOOLS_ENDED
        finally:
            calling.cancel()
            await asyncio.gather(calling, return_exceptions=True)

    async def read(self, path: str, max_bytes: int | None = None) -> bytes:
        limit = LARGEST_FILE if max_bytes is None else max_bytes
        try:
            data = await off_loop(lambda: self.started().read(path, self.config.workdir, limit + 1))
        except FileNotFoundError as error:
            raise vf.SandboxError(str(error)) from None
        if len(data) > limit:
            raise vf.SandboxError(f"The file {path} has more than {limit} bytes.")
        return data

    _read = read

    async def write(self, path: str, data: bytes) -> None:
        await off_loop(lambda: self.started().write(path, data, self.config.workdir))

    async def prepare_uv_script(
        self, script: str | bytes, env: dict[str, str] | None = None, *, activate: bool = True
    ) -> list[str]:
        """Verifiers would install a script's packages from inside the sandbox, anew for each episode."""
        if (await off_loop(self.started)).in_image:
            await off_loop(self.reach_host)
            return await super().prepare_uv_script(script, env, activate=activate)
        text = script if isinstance(script, str) else script.decode()
        header = SCRIPT_HEADER.search(text)
        needs = tomllib.loads(re.sub(r"(?m)^# ?", "", header[1])).get("dependencies", []) if header else []
        try:
            folder = await off_loop(packages_folder, tuple(needs))
        except SandboxFailure as failure:
            raise noted(SandboxFailure(f"A script's packages cannot be installed. {failure}")) from None
        await self.write(path := f"/tmp/script-{hash(text):x}.py", text.encode())
        activated = ["sh", "-c", 'export VIRTUAL_ENV="$0" PATH="$0/bin:$PATH"; exec "$@"', folder] if activate else []
        return [*activated, f"{folder}/bin/python", path]

    def host_url(self, url: str) -> str:
        """It stays the same, so that a harness in the worker can use it too."""
        if (parts := urlsplit(url)).hostname in (LOOPBACK, "localhost") and parts.port:
            self._host_ports.add(parts.port)
            if self._reaches_host:
                self.reach_host()
        return url

    def reach_host(self) -> None:
        """Let programs in the sandbox reach the servers that Verifiers has named for them, and no others."""
        with self._starting:
            sandbox, self._reaches_host = self.started(), True
            if link.settings["network"]:
                return
            if sandbox.in_image:
                raise noted(SandboxFailure(NEEDS_THE_NETWORK, fatal=True))
            for port in self._host_ports - self._relays.keys():
                self._relays[port] = Relay(sandbox.new_socket(), port, socket.socket, port)

    async def expose(self, port: int) -> str:
        if not link.settings["network"] and port not in self._exposed:
            self._exposed[port] = Relay(socket.socket(), 0, (await off_loop(self.started)).new_socket, port)
        port = self._exposed[port].port if port in self._exposed else port
        if self._tool_servers and self.started().rented:  # Another episode may be what ends a shared one.
            _by_port[port] = self
        return f"http://{LOOPBACK}:{port}"

    async def worker_url(self, url: str) -> str:
        """How a harness in the worker reaches a tool server, which may be in the sandbox."""
        if (parts := urlsplit(url)).hostname not in (LOOPBACK, "localhost") or parts.port in self._host_ports:
            return url
        return url.replace(f"http://{parts.netloc}", await self.expose(parts.port or 80), 1)


def _text(argv: list[str]) -> str:
    """A command as the environment's code would have it."""
    return argv[2] if len(argv) == 3 and argv[1] in ("-c", "-lc") else " ".join(argv)


class LiveProcess:
    """Verifiers' `RuntimeProcess`."""

    def __init__(self, sandbox: Sandbox, process: SandboxProcess) -> None:
        def wait() -> int:
            with sandbox.in_use(), process.stdin:
                return process.wait()

        self._process, self._status = process, in_thread(wait)
        self.stdout, self.stderr = _chunks(process.stdout), _chunks(process.stderr)

    async def write(self, data: bytes) -> None:
        await off_loop(self._process.stdin.write, data)

    async def wait(self) -> int:
        with suppress(ProcessLookupError):
            return await asyncio.wrap_future(self._status)
        return 128 + signal.SIGKILL

    async def poll(self) -> int | None:
        return await self.wait() if self._status.done() else None

    async def terminate(self) -> None:
        self._process.signal(signal.SIGTERM)

    async def kill(self) -> None:
        self._process.signal(signal.SIGKILL)


async def _chunks(pipe: io.FileIO) -> AsyncIterator[bytes]:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    try:
        while chunk := await reader.read(CHUNK):
            yield chunk
    finally:
        transport.close()
