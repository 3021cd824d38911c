"""Start a worker in an environment's virtualenv, and run the jobs that need no model."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.files import locked
from skyrl_verifiers.store.environment import Environment
from skyrl_verifiers.worker.wire import encode

LAUNCHER = Path(__file__).parents[1] / "worker" / "launch.py"


class JobError(UserError):
    """An environment could not do what a worker asked of it."""

    def __init__(self, name: str, cause: str, known: bool = False, flaw: str | None = None) -> None:
        advice = "" if known else " Fix that in the environment, or check its arguments."
        message = f"The environment '{name}' cannot be used. {cause.rstrip('.')}.{advice}"
        super().__init__(message, flaw if known else "environment_error")
        self.cause = cause
        self.is_final = known
        """Whether the cause is one that we recognise, and that another Verifiers release would not cure."""


@dataclass(frozen=True)
class Command:
    argv: list[str]
    variables: dict[str, str]


def worker_command(environment: Environment) -> Command:
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    variables["PYTHONHASHSEED"] = "0"  # Otherwise the order of a set of strings differs between processes.
    variables["PATH"] = os.pathsep.join([str(environment.python.parent), os.environ.get("PATH", os.defpath)])
    # Calls to the gateway must not go through the user's proxy.
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1", "localhost"]
    variables["NO_PROXY"] = variables["no_proxy"] = ",".join(filter(None, direct))
    if environment.build:
        variables["VIRTUAL_ENV"] = str(environment.python.parents[1])
        # Without bytecode, imports take three times as long. Compiling all of it at install takes longer still.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
    else:
        variables["PYTHONPATH"] = str(environment.folder)
    return Command([str(environment.python), "-P", str(LAUNCHER)], variables)


@contextmanager
def in_use(environment: Environment) -> Iterator[None]:
    """Keep a later install from deleting the virtualenv under a running worker."""
    if environment.build is None:
        yield
        return
    with locked(environment.build, shared=True):
        yield


def kill_group(pid: int) -> None:
    """End a worker, and whatever the environment started beside it."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


@dataclass(frozen=True)
class Inspection:
    """A worker that has imported an environment."""

    description: dict[str, Any]
    _input: IO[bytes]
    _answers: Iterator[dict[str, Any]]

    def tasks(self, args: dict[str, Any], parts: list[str]) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
        """A header, and the tasks of the first of `parts` that exists. A worker takes one request."""
        return self.ask({"args": args, "parts": parts}), self._answers

    def probe(self, args: dict[str, Any]) -> dict[str, Any]:
        """The problem that a trial episode met, if any, and whether it is tolerable."""
        return self.ask({"args": args, "probe": True})

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        self._input.write(encode(request))
        self._input.flush()
        return next(self._answers)


@contextmanager
def inspecting(
    environment: Environment, modules: list[str] | None = None, *, args: dict[str, Any] | None = None
) -> Iterator[Inspection]:
    """The worker may reach what `args` name. It ends with the block, so endless tasks can be left early."""
    command = worker_command(environment)
    with (
        in_use(environment),
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command.argv,
            env=command.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            assert process.stdin is not None
            process.stdin.write(encode({"op": "describe", "modules": modules or [environment.module]}))
            process.stdin.flush()
            answers = _answers(environment.name, process, log)
            yield Inspection(next(answers), process.stdin, answers)
        finally:
            kill_group(process.pid)


def _answers(name: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> Iterator[dict[str, Any]]:
    assert process.stdout is not None
    for line in process.stdout:
        if not line.endswith(b"\n"):
            break
        message = json.loads(line)
        if "error" in message:
            raise JobError(name, message["error"], message["known"], message.get("flaw"))
        if "end" in message:
            return
        yield message
    log.seek(max(0, log.seek(0, os.SEEK_END) - 500))
    output = log.read().decode(errors="replace").strip()
    raise JobError(name, f"Its process ended with status {process.wait()}. {output}".strip())
