"""Local sandboxes behind the methods of Prime's sandbox clients."""

import secrets
import sys
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.episodes import noted
from skyrl_verifiers.worker.sandbox.link import SandboxFailure
from skyrl_verifiers.worker.sandbox.process import CommandResult, SandboxProcess, in_thread, off_loop
from skyrl_verifiers.worker.sandbox.sandbox import FETCHES, NO_NETWORK, Sandbox

USE_THE_CLOUD = "To use Prime's cloud, set rollout.sandbox.runtime=prime."
SHELL = ["sh", "-c", 'command -v bash > /dev/null && exec bash -c "$0"; exec sh -c "$0"']
# A sandbox stays up without it.
IDLES = "tail -f /dev/null"
# Past this many, those that ended with their episodes and were never deleted are forgotten.
MOST_RENTALS = 20_000


class PrimeReply(SimpleNamespace):
    """In place of one of Prime's models, whose fields differ from release to release."""

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return dict(vars(self))


@dataclass
class Rental:
    sandbox: Sandbox
    description: dict[str, Any]
    log: str = ""
    used: bool = False
    """Whether it has had a command or a file that may be the policy's."""
    jobs: dict[str, Future[CommandResult]] = field(default_factory=dict)


# As in the cloud, any client can reach any sandbox.
_rentals: dict[str, Rental] = {}


def _primes(name: str, otherwise: type) -> Any:
    """Prime's own class, which is what an environment catches or tests for."""
    modules = (sys.modules.get(module) for module in ("prime_sandboxes", "prime_cli.api.sandbox"))
    return next((getattr(module, name) for module in modules if hasattr(module, name)), otherwise)


def _error(name: str, *args: Any) -> Exception:
    return _primes(name, RuntimeError)(*args)


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise noted(SandboxFailure(f"The environment calls `{name}`, which a local sandbox lacks. {USE_THE_CLOUD}", True))


class LocalApiClient:
    """Environments make one only to hand it to a sandbox client. It needs no key, and sends nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_refuse, name)


class LocalSandboxClient(LocalApiClient):
    def create(self, request: Any) -> PrimeReply:
        asked = request.model_dump()
        if asked.get("gpu_count"):
            raise noted(SandboxFailure(f"It asks for a sandbox with a GPU. {USE_THE_CLOUD}", fatal=True))
        if (asked.get("memory_gb") or 0) > link.settings["memory_gb"]:
            link.warn(
                f"The environment asks for sandboxes of {asked['memory_gb']} GB. Raise rollout.sandbox.memory_gb."
            )
        variables = {**(asked.get("environment_vars") or {}), **(asked.get("secrets") or {})}
        sandbox = Sandbox(asked.get("docker_image") or "", {name: str(value) for name, value in variables.items()})
        if len(_rentals) > MOST_RENTALS:
            self.bulk_delete([name for name, rental in [*_rentals.items()] if rental.sandbox.closed])
        name, now = f"local-{secrets.token_hex(8)}", datetime.now(UTC)
        _rentals[name] = rental = Rental(sandbox, {**asked, "id": name, "created_at": now, "started_at": now})
        if (start := asked.get("start_command")) and start != IDLES:
            argv = [*SHELL, start] if isinstance(start, str) else [start["executable"], *start["args"]]
            process = sandbox.start(argv, sandbox.provide_for(argv[-1], is_own=True))
            in_thread(_watch_start, rental, process, argv[-1], sandbox.before_policy)
        return self.get(name)

    def get(self, sandbox_id: str) -> PrimeReply:
        rental = _rental(sandbox_id)
        status = "TERMINATED" if rental.sandbox.closed else "RUNNING"
        return PrimeReply(**rental.description, status=status, error_type=None, error_message=None, exit_code=None)

    def wait_for_creation(self, sandbox_id: str, *args: Any, **kwargs: Any) -> None:
        with _running(sandbox_id).in_use():
            pass

    def bulk_wait_for_creation(self, sandbox_ids: list[str], *args: Any, **kwargs: Any) -> dict[str, str]:
        return {name: self.get(name).status for name in sandbox_ids}

    def get_logs(self, sandbox_id: str) -> str:
        return _rental(sandbox_id).log

    def delete(self, sandbox_id: str) -> dict[str, Any]:
        if rental := _rentals.pop(sandbox_id, None):
            rental.sandbox.close()
        return {"id": sandbox_id, "status": "TERMINATED"}

    def bulk_delete(self, sandbox_ids: list[str] | None = None, labels: Any = None, **kwargs: Any) -> PrimeReply:
        names = [*(sandbox_ids or ()), *(one.id for one in (self.list(labels=labels).sandboxes if labels else ()))]
        return PrimeReply(succeeded=[self.delete(name)["id"] for name in names], failed=[], message="")

    def execute_command(
        self,
        sandbox_id: str,
        command: str,
        working_dir: Any = None,
        env: dict[str, str] | None = None,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> PrimeReply:
        sandbox = _running(sandbox_id)
        seconds, before_policy = min(timeout or sandbox.seconds, sandbox.seconds), sandbox.before_policy
        result = _finish(sandbox, _start(sandbox_id, command, working_dir, env), command, seconds, before_policy)
        if result.timed_out:
            sandbox.note_time_out(seconds)
            raise _error("CommandTimeoutError", sandbox_id, command, seconds)
        return _reply(result)

    def run_background_job(
        self, sandbox_id: str, command: str, timeout: float = 900, working_dir: Any = None, env: Any = None, **_: Any
    ) -> PrimeReply:
        return self.execute_command(sandbox_id, command, working_dir, env, timeout)

    def start_background_job(
        self, sandbox_id: str, command: str, working_dir: Any = None, env: Any = None, **kwargs: Any
    ) -> PrimeReply:
        before_policy = (sandbox := _running(sandbox_id)).before_policy
        process, name = _start(sandbox_id, command, working_dir, env), secrets.token_hex(4)
        _rental(sandbox_id).jobs[name] = in_thread(_finish, sandbox, process, command, None, before_policy)
        return PrimeReply(job_id=name, sandbox_id=sandbox_id)

    def get_background_job(self, sandbox_id: str, job: Any, *args: Any, **kwargs: Any) -> PrimeReply:
        if not (future := _rental(sandbox_id).jobs[job.job_id]).done():
            return PrimeReply(job_id=job.job_id, completed=False, exit_code=None, stdout=None, stderr=None)
        return _reply(future.result(), job_id=job.job_id)

    def upload_bytes(self, sandbox_id: str, file_path: str, file_bytes: bytes, *args: Any, **kwargs: Any) -> PrimeReply:
        try:
            _in_use(sandbox_id).write(file_path, file_bytes)
        except OSError as error:
            raise _error("APIError", str(error)) from None
        reply = _primes("FileUploadResponse", PrimeReply)
        return reply(success=True, path=file_path, size=len(file_bytes), timestamp=datetime.now(UTC))

    def upload_file(self, sandbox_id: str, file_path: str, local_file_path: str, *args: Any, **_: Any) -> PrimeReply:
        return self.upload_bytes(sandbox_id, file_path, Path(local_file_path).read_bytes())

    def download_file(self, sandbox_id: str, file_path: str, local_file_path: str, *args: Any, **kwargs: Any) -> None:
        data = _read(sandbox_id, file_path)
        Path(local_file_path).parent.mkdir(parents=True, exist_ok=True)
        Path(local_file_path).write_bytes(data)

    def read_file(
        self, sandbox_id: str, file_path: str, timeout: Any = None, offset: int | None = None, length: int | None = None
    ) -> PrimeReply:
        part = (data := _read(sandbox_id, file_path))[offset:][:length]
        sizes = {"size": len(part), "total_size": len(data), "offset": offset, "truncated": part != data}
        return PrimeReply(content=part.decode(errors="replace"), **sizes)

    def close(self) -> None:
        """A client holds nothing."""

    aclose = clear_auth_cache = close

    def list(self, *args: Any, labels: Any = None, **kwargs: Any) -> PrimeReply:
        running = (name for name, rental in [*_rentals.items()] if not rental.sandbox.closed)
        found = [one for one in map(self.get, running) if {*(labels or ())} <= {*(vars(one).get("labels") or ())}]
        return PrimeReply(sandboxes=found, total=len(found), page=1, per_page=len(found), has_next=False)


class AsyncLocalSandboxClient:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._client = LocalSandboxClient()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(off_loop, getattr(self._client, name))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass


def _rental(sandbox_id: str) -> Rental:
    if (rental := _rentals.get(sandbox_id)) is None:
        raise _error("APIError", f"HTTP 404: There is no sandbox {sandbox_id}.")
    return rental


def _running(sandbox_id: str) -> Sandbox:
    return _rental(sandbox_id).sandbox


def _in_use(sandbox_id: str) -> Sandbox:
    rental = _rental(sandbox_id)
    rental.used |= not rental.sandbox.before_policy
    return rental.sandbox


def _start(sandbox_id: str, command: str, folder: Any, variables: dict[str, str] | None) -> SandboxProcess:
    sandbox = _in_use(sandbox_id)
    variables = {name: str(value) for name, value in (variables or {}).items()} | sandbox.provide_for(command)
    return sandbox.start([*SHELL, command], variables, str(folder or ""))


def _finish(
    sandbox: Sandbox, process: SandboxProcess, command: str, seconds: float | None, before_policy: bool
) -> CommandResult:
    sandbox.check_set_up(command, result := sandbox.finish(process, seconds), before_policy)
    return result


def _reply(result: CommandResult, **more: Any) -> PrimeReply:
    stdout, stderr = result.texts
    return PrimeReply(stdout=stdout, stderr=stderr, exit_code=result.status, completed=True, **more)


def _read(sandbox_id: str, path: str) -> bytes:
    try:
        return _running(sandbox_id).read(path)
    except FileNotFoundError as error:
        message = str(error)
    raise _error("SandboxFileNotFoundError", message)


def _watch_start(rental: Rental, process: SandboxProcess, command: str, before_policy: bool) -> None:
    """The start command prepares the sandbox. Once the policy's commands have run, they may be what ended it."""
    result = rental.sandbox.finish(process, None)
    rental.log = "".join(result.texts)
    lacks_network = bool(FETCHES.search(command)) and not link.settings["network"]
    if 0 < result.status <= 128 and (lacks_network or not rental.used):
        cause = f"A sandbox's start command failed with status {result.status}. {rental.log.strip()[-500:]}"
        fatal = lacks_network and before_policy and not rental.used
        rental.sandbox.broken = rental.sandbox.failed(f"{cause} {NO_NETWORK}" if lacks_network else cause, fatal)
