"""The worker processes of one environment, as seen from the trainer."""

import asyncio
import itertools
import json
import os
import resource
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol

import psutil

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.environments.command import Command, worker_command
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.process import WorkerError, kill_group, worker_error
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.log_filter import redacting
from skyrl_verifiers.secrets import remember
from skyrl_verifiers.types import FailureKind
from skyrl_verifiers.worker.wire import TEARDOWN_SECONDS, Outcome, encode

LONGEST_LINE = 1 << 30
# How long a worker gets to clean up, or to show that its event loop still turns.
GRACE_SECONDS = 5.0
# An episode holds a few sockets in each process, and some systems allow only 256 open files by default.
OPEN_FILES_AN_EPISODE = 16
# What must be left for each, with an engine's server in this process too, and for everything else.
LEAST_FILES_AN_EPISODE, OTHER_FILES = 6, 96
MEMORY_SECONDS = 0.5
BLOCKED = "was ended, as something had blocked its event loop for too long (rollout.env_timeout)"


class WorkerLost(Exception):
    """The process ended with work in hand."""

    def __init__(self, message: str, kind: FailureKind = FailureKind.WORKER_LOST) -> None:
        super().__init__(message)
        self.kind = kind


def default_size() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cores // 4))


def allow_open_files(episodes: int) -> int:
    """Raise the limit as far as is needed and allowed, and return how many of the episodes it has room for."""
    wanted = 1024 + OPEN_FILES_AN_EPISODE * episodes
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return episodes if soft < 0 else max(1, min(episodes, (soft - OTHER_FILES) // LEAST_FILES_AN_EPISODE))


class Pool(Protocol):
    classic: bool

    async def started(self) -> None: ...

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]: ...

    async def check(self, episode_id: str) -> None:
        """End the worker that has this episode, unless its event loop still turns."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class WorkerPlacement:
    """Where workers run. This one is the trainer's own machine."""

    host: str = "127.0.0.1"
    """The address at which they reach the gateway."""
    name: str = "this machine"

    def places(self) -> list["WorkerPlacement"]:
        """One for each of its machines."""
        return [self]

    def pool(
        self, environment: Environment, setup: dict[str, Any], options: RolloutOptions, log: IO[str] | None
    ) -> Pool:
        return WorkerPool(environment, setup, options.num_workers or default_size(), log)


class Worker:
    """One process. It lives as long as the task `life`, so it also ends with the event loop."""

    def __init__(self, environment: Environment, setup: dict[str, Any], log: IO[str] | None) -> None:
        self._name = environment.name
        self._ready: asyncio.Future[asyncio.subprocess.Process] = asyncio.get_running_loop().create_future()
        self._waiting: dict[int, asyncio.Future[list[Outcome]]] = {}
        self._in_line: OrderedDict[int, Callable[[], None]] = OrderedDict()
        self._kill_timers: dict[int, asyncio.TimerHandle] = {}
        self._denials: dict[int, str] = {}
        self._answered = asyncio.Event()
        self._cause: str | None = None
        self.episode_ids: set[str] = set()
        self._numbers = itertools.count()
        self.load = 0
        self.ended = False
        self.life = asyncio.create_task(self._live(environment, setup, log))

    async def started(self) -> asyncio.subprocess.Process:
        return await asyncio.shield(self._ready)

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]:
        number = next(self._numbers)
        self.load += 1
        self.episode_ids.update(episode_ids)
        try:
            process = await self.started()
            if self.ended:
                raise WorkerLost(f"The worker of '{self._name}' has ended.")
            self._waiting[number] = asyncio.get_running_loop().create_future()
            _send(process, {"id": number, "payload": payload, "episodes": episode_ids})
            self._in_line[number] = on_start
            if len(self._in_line) == 1:
                on_start()
            return await self._waiting[number]
        except asyncio.CancelledError:
            if number in self._waiting and not self.ended:
                # A worker that cannot even acknowledge this is stuck, and would stall every later episode.
                _send(process, {"id": number, "cancel": True})
                self._kill_timers[number] = asyncio.get_running_loop().call_later(GRACE_SECONDS, self.end, BLOCKED)
            raise
        finally:
            self._leave_line(number)
            self._waiting.pop(number, None)
            self._denials.pop(number, None)
            self.load -= 1
            self.episode_ids.difference_update(episode_ids)

    def _leave_line(self, number: int) -> None:
        """The first in line already has its clock running, so that a blocked worker is always noticed."""
        was_first = next(iter(self._in_line), None) == number
        self._in_line.pop(number, None)
        if was_first and self._in_line:
            next(iter(self._in_line.values()))()

    async def check(self) -> None:
        if not self.ended:
            self._answered.clear()
            _send(await self.started(), {"ping": True})
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), GRACE_SECONDS)
                return
            self.end(BLOCKED)
        await asyncio.wait([self.life])

    def end(self, cause: str | None = None) -> None:
        if not self.ended:
            self.ended, self._cause = True, cause
            self.life.cancel()

    async def _watch_memory(self, pid: int, limit_gb: float | None) -> None:
        limit = limit_gb or psutil.virtual_memory().total / 2e9
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            while process.memory_info().rss <= limit * 1e9:
                await asyncio.sleep(MEMORY_SECONDS)
                if process.name() in ("bwrap", "sh"):  # The worker is its grandchild.
                    process = min(process.children(), key=psutil.Process.create_time, default=process)
            self.end(f"outgrew {limit:.3g} GB (rollout.max_worker_memory_gb)")

    async def _live(self, environment: Environment, setup: dict[str, Any], log: IO[str] | None) -> None:
        cause = "could not start"
        remember(setup["secret"])
        try:
            with ExitStack() as stack:
                command = stack.enter_context(worker_command(environment, setup["args"], setup.get("sandbox")))
                process = await asyncio.create_subprocess_exec(
                    *command.argv,
                    env=command.variables,
                    cwd=command.folder,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=stack.enter_context(redacting(log)),
                    limit=LONGEST_LINE,
                    pass_fds=[command.sandbox["descriptor"]],
                    start_new_session=True,
                )
                watching = asyncio.create_task(self._watch_memory(process.pid, setup.get("memory_gb")))
                try:
                    place = {"roots": command.roots, "sandbox": command.sandbox}
                    _send(process, {"op": "serve", "modules": [environment.module], **setup, **place})
                    await self._read(process, command)
                finally:
                    self.ended = True
                    watching.cancel()
                    cause = f"ended with status {await self._stop(process)}"
        except UserError as error:
            self._ready.set_exception(error)
        except OSError as error:
            cause = f"could not start ({error})"
        finally:
            self.ended = True
            self._fail_all(self._cause or cause)

    async def _read(self, process: asyncio.subprocess.Process, command: Command) -> None:
        assert process.stdout is not None
        while (line := await process.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            if "ready" in message:
                self._ready.set_result(process)
            elif "error" in message:
                if not self._ready.done():
                    self._ready.set_exception(worker_error(self._name, message, command))
                return
            elif "denied" in message:
                if denial := command.denial(message):
                    if not self._ready.done():
                        self._ready.set_exception(WorkerError(self._name, denial, known=True))
                        return
                    # A thread of the environment's own does not say which episode it works for.
                    numbers = self._waiting.keys() if message["id"] is None else self._waiting.keys() & {message["id"]}
                    self._denials |= dict.fromkeys(numbers, denial)
            elif "pong" in message:
                self._answered.set()
            elif "begun" in message:
                if on_start := self._in_line.get(message["id"]):
                    on_start()
                self._leave_line(message["id"])
            elif "cancelled" in message:
                self._kill_timers.pop(message["id"]).cancel()
            elif (waiter := self._waiting.get(message["id"])) and not waiter.done():
                outcomes, denial = map(Outcome.from_json, message["outcomes"]), self._denials.get(message["id"])
                waiter.set_result([Outcome(error=denial) if denial else _advised(one, command) for one in outcomes])

    async def _stop(self, process: asyncio.subprocess.Process) -> int:
        """Closing its input asks the worker to shut its tool servers down and leave."""
        assert process.stdin is not None
        for timer in self._kill_timers.values():
            timer.cancel()
        try:
            process.stdin.close()
            with suppress(TimeoutError):
                seconds = GRACE_SECONDS + (0 if self._cause else TEARDOWN_SECONDS)
                await asyncio.wait_for(process.wait(), seconds if self._ready.done() else 0.2)
        finally:
            kill_group(process.pid)
            status = await process.wait()
        return status

    def _fail_all(self, cause: str) -> None:
        if not self._ready.done():
            self._ready.set_exception(WorkerError(self._name, f"Its worker {cause}"))
        self._ready.exception()  # Nobody may be waiting, and asyncio would report it as lost.
        kind = FailureKind.WORKER_BLOCKED if cause == BLOCKED else FailureKind.WORKER_LOST
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_exception(WorkerLost(f"The worker of '{self._name}' {cause}.", kind))


def _advised(outcome: Outcome, command: Command) -> Outcome:
    advice = outcome.error and command.advice(outcome.error)
    return replace(outcome, error=f"{outcome.error} {advice}") if advice else outcome


def _send(process: asyncio.subprocess.Process, message: dict[str, Any]) -> None:
    assert process.stdin is not None
    process.stdin.write(encode(message))


class WorkerPool:
    """Workers stay warm between batches, and one that has died is replaced when it is next needed."""

    def __init__(self, environment: Environment, setup: dict[str, Any], size: int, log: IO[str] | None) -> None:
        self.classic = environment.api == "classic"
        self._start = lambda: Worker(environment, setup, log)
        self._workers = [self._start() for _ in range(size)]
        self._ending: list[Worker] = []

    async def started(self) -> None:
        await asyncio.gather(*(worker.started() for worker in self._workers))

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]:
        self._ending = [worker for worker in (*self._workers, *self._ending) if worker.ended and not worker.life.done()]
        self._workers = [self._start() if worker.ended else worker for worker in self._workers]
        return await min(self._workers, key=lambda worker: worker.load).play(payload, episode_ids, on_start)

    async def check(self, episode_id: str) -> None:
        for worker in (*self._workers, *self._ending):
            if episode_id in worker.episode_ids:
                await worker.check()

    async def close(self) -> None:
        for worker in self._workers:
            if not worker.life.cancelling():
                worker.end()
        await asyncio.gather(*(worker.life for worker in (*self._workers, *self._ending)), return_exceptions=True)
