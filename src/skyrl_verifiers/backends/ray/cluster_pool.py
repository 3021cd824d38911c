"""Environment workers on other nodes of the Ray cluster, as seen from the trainer."""

import asyncio
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import IO, Any

import ray
from ray.exceptions import RayError

from skyrl_verifiers.backends.ray import cluster
from skyrl_verifiers.backends.ray.pool_actor import PoolActor, PoolSpec
from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.config.schema import GpuConfig
from skyrl_verifiers.environments import copies
from skyrl_verifiers.environments.access import ALLOW_READ, ALLOW_WRITE
from skyrl_verifiers.environments.confinement.sandboxes import CONFINE
from skyrl_verifiers.environments.environment import Environment
from skyrl_verifiers.environments.variables import ALLOW_VARIABLES, granted_variables
from skyrl_verifiers.errors import UserError, describe
from skyrl_verifiers.rollout.pool import GRACE_SECONDS, Pool, WorkerLost, WorkerPlacement
from skyrl_verifiers.worker.keys import key_variables
from skyrl_verifiers.worker.wire import Outcome

LOG_SECONDS = 2.0
# How long a node that failed, or a new one, may go unnoticed.
REFRESH_SECONDS = 30.0
MOST_CALLS = 100_000


def worker_placement(config: GpuConfig) -> WorkerPlacement:
    if config.worker_nodes == "trainer":
        return WorkerPlacement()
    for name in config.forward_variables:
        if name not in os.environ:
            raise UserError(f"gpu.forward_variables names {name}, which is not set. Export it, or take it out.")
    placement = ClusterPlacement(ray.util.get_node_ip_address(), "the cluster", config=config)
    if not placement.nodes():
        raise UserError(
            f"No node of the cluster fits gpu.worker_nodes={config.worker_nodes}. Give trainer, all, cpu, or the name "
            "of a resource that nodes were started with, as in `ray start --resources '{\"envs\": 1}'`."
        )
    return placement


@dataclass(frozen=True, kw_only=True)
class ClusterPlacement(WorkerPlacement):
    config: GpuConfig
    only: str | None = None
    """The id of the one node to use."""

    def nodes(self) -> list[cluster.Node]:
        wanted = self.config.worker_nodes
        return [
            node
            for node in cluster.nodes()
            if self.only in (None, node.id)
            and (wanted == "all" or (not node.gpus if wanted == "cpu" else wanted in node.resources))
        ]

    def places(self) -> list[WorkerPlacement]:
        return [replace(self, name=f"the node {node.address}", only=node.id) for node in self.nodes()]

    def pool(
        self, environment: Environment, setup: dict[str, Any], options: RolloutOptions, log: IO[str] | None
    ) -> Pool:
        names = [name for name in (*self.config.forward_variables, *key_variables(setup["args"])) if name in os.environ]
        variables = {
            name: os.environ[name] for name in (*names, CONFINE, ALLOW_READ, ALLOW_WRITE) if name in os.environ
        }
        variables[ALLOW_VARIABLES] = ",".join([*granted_variables(), *names])
        spec = PoolSpec(environment, copies.identity(environment), setup, options, variables, names, self.host)
        return ClusterPool(self.nodes, spec, log)


class NodePool:
    """The workers on one node. `packed` is called only if that node lacks the environment."""

    def __init__(self, node: cluster.Node, spec: PoolSpec, packed: Callable[[], Any], log: IO[str] | None) -> None:
        self._node, self._log = node, log
        self._actor: Any = ray.remote(PoolActor).options(**node.pinned, max_concurrency=MOST_CALLS).remote()
        self._tickets = itertools.count()
        self.episode_ids: set[str] = set()
        self.lost = False
        self.starting = asyncio.create_task(self._start(spec, packed))
        self._copying_log = asyncio.create_task(self._copy_log())

    async def _start(self, spec: PoolSpec, packed: Callable[[], Any]) -> str | None:
        """What went wrong, if anything."""
        try:
            copy = await self._actor.prepare.remote(spec)
            problem: str | None = await self._actor.start.remote(spec, copy or packed())
        except UserError as error:
            problem = str(error)
        except RayError as error:
            fix = "If the node is up, install this release of skyrl-verifiers there, and start Ray beside it."
            problem = f"{describe(error)}\n{fix}"
        self.lost = problem is not None
        return problem and f"Workers cannot start on the node {self._node.address}. {problem}"

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]:
        ticket = next(self._tickets)
        self.episode_ids.update(episode_ids)
        try:
            if problem := await asyncio.shield(self.starting):
                raise WorkerLost(problem)
            await self._actor.begin.remote(ticket, payload, episode_ids)
            on_start()
            outcomes = await self._actor.outcomes.remote(ticket)
        except asyncio.CancelledError:
            self._actor.cancel.remote(ticket)
            raise
        except RayError as error:
            self.lost = True
            raise WorkerLost(f"The workers on the node {self._node.address} were lost.") from error
        finally:
            self.episode_ids.difference_update(episode_ids)
        if isinstance(outcomes, WorkerLost):
            raise outcomes
        return outcomes

    async def check(self, episode_id: str) -> None:
        with suppress(RayError):  # `play` hears of that too.
            await self._actor.check.remote(episode_id)

    async def close(self) -> None:
        self.starting.cancel()
        self._copying_log.cancel()
        try:
            with suppress(RayError, TimeoutError):
                self._write(await asyncio.wait_for(self._actor.close.remote(), 2 * GRACE_SECONDS))
        finally:
            ray.kill(self._actor)

    async def _copy_log(self) -> None:
        try:
            while True:
                self._write(await self._actor.read_log.remote())
                await asyncio.sleep(LOG_SECONDS)
        except RayError:
            self.lost = True

    def _write(self, text: str) -> None:
        if text and self._log:
            self._log.writelines(f"[{self._node.address}] {line}\n" for line in text.splitlines())
            self._log.flush()


class ClusterPool:
    """A node that is lost is left out. One that joins, or comes back, is used."""

    def __init__(self, nodes: Callable[[], list[cluster.Node]], spec: PoolSpec, log: IO[str] | None) -> None:
        self.classic = spec.environment.api == "classic"
        self._nodes, self._spec, self._log = nodes, spec, log
        self._packed = cache(lambda: ray.put(copies.pack(spec.environment)))
        self._pools: dict[str, NodePool] = {}
        self._closing: list[asyncio.Task[None]] = []
        self._refresh()

    async def started(self) -> None:
        for problem in await asyncio.gather(*(asyncio.shield(node.starting) for node in self._pools.values())):
            if problem:
                raise UserError(problem)

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]:
        overdue = asyncio.get_running_loop().time() - self._refreshed > REFRESH_SECONDS
        if overdue or all(node.lost for node in self._pools.values()):
            self._refresh()
        usable = [node for node in self._pools.values() if not node.lost]
        if not usable:
            raise WorkerLost("No node that fits gpu.worker_nodes is left in the cluster.")
        # A node that is still building would hold the batch up.
        chosen = min(usable, key=lambda node: (not node.starting.done(), len(node.episode_ids)))
        return await chosen.play(payload, episode_ids, on_start)

    async def check(self, episode_id: str) -> None:
        for node in list(self._pools.values()):
            if episode_id in node.episode_ids:
                await node.check(episode_id)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(node.close() for node in self._pools.values()))

    def _refresh(self) -> None:
        self._refreshed = asyncio.get_running_loop().time()
        for key in [key for key, node in self._pools.items() if node.lost]:
            self._closing.append(asyncio.create_task(self._pools.pop(key).close()))
        for node in self._nodes():
            if node.id not in self._pools:
                self._pools[node.id] = NodePool(node, self._spec, self._packed, self._log)
