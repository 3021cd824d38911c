"""Start a worker in an environment's virtualenv, and ask it for what needs no model."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from skyrl_verifiers.environments.command import Command, worker_command
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.lacks import lack_in
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.secrets import redact
from skyrl_verifiers.worker.wire import TEARDOWN_SECONDS, Description, TrialResult, encode


class WorkerError(UserError):
    """An environment could not do what a worker asked of it."""

    def __init__(
        self, name: str, cause: str, known: bool = False, flaw: str | None = None, refusal: bool = False
    ) -> None:
        said = f"{cause.rstrip('.')}."
        if not known and (lack := lack_in(cause)):
            said = f"{lack}\nIts error was: {said}"
        elif not known:
            said += " Fix that in the environment, or check its arguments."
        super().__init__(f"The environment '{name}' cannot be used. {said}", flaw if known else "environment_error")
        self.cause = cause
        self.is_final = known
        """Whether the cause is one that we recognise, and that another Verifiers release would not cure."""
        self.is_refusal = refusal
        """Whether the environment itself says that it cannot load."""


def kill_group(pid: int) -> None:
    """End a worker, and whatever the environment started beside it."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class Inspection:
    """A worker that has imported an environment. It takes one of the requests below."""

    def __init__(self, requests: IO[bytes], answers: Iterator[dict[str, Any]], setup: dict[str, Any]) -> None:
        self._requests, self._answers = requests, answers
        self.description = Description.from_json(self.ask(setup))

    def tasks(self, args: dict[str, Any], parts: list[str]) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
        """A header, and the tasks of the first of `parts` that exists."""
        return self.ask({"args": args, "parts": parts}), self._answers

    def play_trial(self, args: dict[str, Any]) -> TrialResult:
        return TrialResult(**self.ask({"args": args, "trial": True}))

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        self._requests.write(encode(request))
        self._requests.flush()
        return next(self._answers)


@contextmanager
def inspecting(
    environment: Environment, modules: list[str] | None = None, *, args: dict[str, Any] | None = None
) -> Iterator[Inspection]:
    """The worker may reach what `args` name. It ends with the block, so endless tasks can be left early."""
    with (
        worker_command(environment, args or {}) as command,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command.argv,
            env=command.variables,
            cwd=command.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[command.sandbox["descriptor"]],
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin is not None and process.stdout is not None
        setup: dict[str, Any] = {"op": "describe", "modules": modules or [environment.module], "roots": command.roots}
        setup["sandbox"] = command.sandbox
        try:
            yield Inspection(process.stdin, _answers(environment.name, process, command, log), setup)
            # Closing its pipes ends a worker through its exit handlers, in which an environment tears down.
            with suppress(OSError, subprocess.TimeoutExpired):
                process.stdout.close()
                process.stdin.close()
                process.wait(TEARDOWN_SECONDS)
        finally:
            kill_group(process.pid)


def worker_error(name: str, message: dict[str, Any], command: Command) -> WorkerError:
    """The error that a worker sent, and how to grant what it lacked."""
    advice = command.advice(message["error"])
    cause = redact(f"{message['error'].rstrip('.')}. {advice}" if advice else message["error"])
    return WorkerError(name, cause, message["known"], message.get("flaw"), message.get("refusal", False))


def _answers(name: str, process: subprocess.Popen[bytes], command: Command, log: IO[bytes]) -> Iterator[dict[str, Any]]:
    assert process.stdout is not None
    for line in process.stdout:
        if not line.endswith(b"\n"):
            break
        message = json.loads(line)
        if "denied" in message:
            if denial := command.denial(message):
                raise WorkerError(name, denial, known=True)
            continue
        if "error" in message:
            raise worker_error(name, message, command)
        if "end" in message:
            return
        yield message
    log.seek(max(0, log.seek(0, os.SEEK_END) - 20_000))
    output = redact(log.read().decode(errors="replace"))[-500:].strip()
    raise WorkerError(name, f"Its process ended with status {process.wait()}. {output}".strip())
