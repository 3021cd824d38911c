"""What we run on another node of the cluster. It imports neither torch nor SkyRL."""

import asyncio
import os
import tempfile
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from skyrl_verifiers.environments.copies import PackedEnvironment, build_copy, find_copy
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.machine import has_module
from skyrl_verifiers.rollout.pool import WorkerLost, WorkerPool, allow_open_files, default_size
from skyrl_verifiers.secrets import Redactor, redact, remember
from skyrl_verifiers.worker.wire import Outcome


@dataclass(frozen=True)
class Survey:
    version: str
    missing_modules: list[str]
    missing_paths: list[str]


def survey(modules: list[str], paths: list[str]) -> Survey:
    return Survey(
        version("skyrl-verifiers"),
        [name for name in modules if not has_module(name)],
        [path for path in paths if not Path(path).exists()],
    )


class Host:
    """A Ray actor that holds one environment's workers. A problem is returned as text, since Ray wraps exceptions."""

    def __init__(self) -> None:
        self._environment: Environment | None = None
        self._pool: WorkerPool | None = None
        self._plays: dict[int, asyncio.Task[list[Outcome]]] = {}
        self._log = tempfile.TemporaryFile("a+", encoding="utf-8")  # noqa: SIM115 - It lasts as long as the actor.
        self._log_read = 0

    async def find(self, environment: Environment, identity: str) -> bool:
        self._environment = await asyncio.to_thread(find_copy, Store(), environment, identity)
        return self._environment is not None

    async def build(self, parcel: PackedEnvironment) -> str | None:
        try:
            self._environment = await asyncio.to_thread(build_copy, Store(), parcel)
        except (UserError, OSError) as error:
            return redact(str(error))
        return None

    async def set_variables(self, variables: dict[str, str], forwarded: list[str], gateway_host: str) -> None:
        """They come as an argument because Ray logs an actor's `runtime_env`."""
        for name in forwarded:
            remember(variables[name], name)
        os.environ.update(variables)
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = ",".join(filter(None, [direct, gateway_host]))

    async def start(self, job: dict[str, Any], size: int | None, episodes: int) -> str | None:
        assert self._environment is not None
        allow_open_files(episodes)
        self._pool = WorkerPool(self._environment, job, size or default_size(), self._log)
        try:
            await self._pool.started()
        except UserError as error:
            return redact(str(error))
        return None

    async def begin(self, ticket: int, payload: str, episode_ids: list[str]) -> None:
        """Returns once a worker turns to the task, which is when the environment's clock starts."""
        assert self._pool is not None
        begun = asyncio.Event()
        self._plays[ticket] = asyncio.create_task(self._pool.play(payload, episode_ids, begun.set))
        self._plays[ticket].add_done_callback(lambda task: begun.set())
        await begun.wait()

    async def outcomes(self, ticket: int) -> list[Outcome] | WorkerLost:
        try:
            outcomes = await self._plays[ticket]
        except WorkerLost as error:
            return WorkerLost(redact(str(error)), error.kind)
        except UserError as error:
            return WorkerLost(redact(str(error)))
        finally:
            self._plays.pop(ticket, None)
        hide = Redactor()
        return [replace(one, error=hide.tree(one.error), traceback=hide.tree(one.traceback)) for one in outcomes]

    async def check(self, episode_id: str) -> None:
        if self._pool:
            await self._pool.check(episode_id)

    async def cancel(self, ticket: int) -> None:
        if play := self._plays.pop(ticket, None):
            play.cancel()

    async def read_log(self) -> str:
        """The whole lines that the workers have printed since the last call."""
        descriptor = self._log.fileno()
        new = os.pread(descriptor, os.fstat(descriptor).st_size - self._log_read, self._log_read)
        lines = new[: new.rfind(b"\n") + 1]
        self._log_read += len(lines)
        return lines.decode(errors="replace")

    async def close(self) -> str:
        """Stop the workers, and return the rest of their log."""
        if self._pool:
            await self._pool.close()
        return await self.read_log()
