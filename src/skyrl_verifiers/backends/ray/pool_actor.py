"""The Ray actor that holds an environment's workers on another node. It imports neither torch nor SkyRL."""

import asyncio
import os
import tempfile
from dataclasses import dataclass, replace
from typing import Any

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.environments.copies import PackedEnvironment, build_copy, find_copy
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.rollout.pool import WorkerLost, WorkerPool, allow_open_files, default_size
from skyrl_verifiers.secrets import Redactor, redact, remember
from skyrl_verifiers.worker.wire import Outcome


@dataclass(frozen=True)
class PoolSpec:
    """What a node needs in order to start an environment's workers."""

    environment: Environment
    identity: str
    setup: dict[str, Any]
    options: RolloutOptions
    variables: dict[str, str]
    """They travel here because Ray logs an actor's `runtime_env`."""
    forwarded: list[str]
    """Those of the variables that are the user's own, and so may be secret."""
    gateway_host: str


class PoolActor:
    """It returns its errors, with secrets masked, since Ray would wrap those that it raised."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None
        self._plays: dict[int, asyncio.Task[list[Outcome]]] = {}
        self._log = tempfile.TemporaryFile("a+", encoding="utf-8")  # noqa: SIM115 - It lasts as long as the actor.
        self._log_read = 0

    async def prepare(self, spec: PoolSpec) -> Environment | None:
        """Take on the variables, and return this node's copy of the environment if it has one."""
        for name in spec.forwarded:
            remember(spec.variables[name], name)
        os.environ.update(spec.variables)
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = ",".join(filter(None, [direct, spec.gateway_host]))
        return await asyncio.to_thread(find_copy, Store(), spec.environment, spec.identity)

    async def start(self, spec: PoolSpec, copy: Environment | PackedEnvironment) -> str | None:
        assert spec.options.max_concurrent is not None  # The runner has settled it.
        allow_open_files(spec.options.max_concurrent)
        try:
            if isinstance(copy, PackedEnvironment):
                copy = await asyncio.to_thread(build_copy, Store(), copy)
            self._pool = WorkerPool(copy, spec.setup, spec.options.num_workers or default_size(), self._log)
            await self._pool.started()
        except (UserError, OSError) as error:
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
