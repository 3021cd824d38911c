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
from skyrl_verifiers.backends.ray.host import Host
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
    placement = ClusterPlacement(ray.util.get_node_ip_address(), "the cluster", config)
    if not placement.nodes():
        raise UserError(
            f"No node of the cluster fits gpu.worker_nodes={config.worker_nodes}. Give trainer, all, cpu, or the name "
            "of a resource that nodes were started with, as in `ray start --resources '{\"envs\": 1}'`."
        )
    return placement


@dataclass(frozen=True)
class ClusterPlacement(WorkerPlacement):
    config: GpuConfig | None = None
    only: str | None = None
    """The id of the one node to use."""

    def nodes(self) -> list[cluster.Node]:
        assert self.config is not None
        wanted = self.config.worker_nodes
        return [
            node
            for node in cluster.nodes()
            if self.only in (None, node.id)
            and (wanted == "all" or (not node.gpus if wanted == "cpu" else wanted in node.resources))
        ]

    def places(self) -> list[WorkerPlacement]:
        return [replace(self, name=f"the node {node.address}", only=node.id) for node in self.nodes()]

    def pool(self, environment: Environment, job: dict[str, Any], options: RolloutOptions, log: IO[str] | None) -> Pool:
        assert self.config is not None
        names = [name for name in (*self.config.forward_variables, *key_variables(job["args"])) if name in os.environ]
        variables = {
            name: os.environ[name] for name in (*names, CONFINE, ALLOW_READ, ALLOW_WRITE) if name in os.environ
        }
        variables[ALLOW_VARIABLES] = ",".join([*granted_variables(), *names])
        parcel = cache(lambda: ray.put(copies.pack(environment)))
        order = Order(environment, copies.identity(environment), parcel, job, options, variables, names, self.host)
        return ClusterPool(self.nodes, order, log)


@dataclass(frozen=True)
class Order:
    """What a node needs in order to start an environment's workers."""

    environment: Environment
    identity: str
    parcel: Callable[[], Any]
    """Packed only if a node lacks the environment."""
    job: dict[str, Any]
    options: RolloutOptions
    variables: dict[str, str]
    forwarded: list[str]
    """Those of the variables that are the user's own, and so may be secret."""
    gateway_host: str


class NodeWorkers:
    def __init__(self, node: cluster.Node, order: Order, log: IO[str] | None) -> None:
        self._node, self._log = node, log
        self._host: Any = ray.remote(Host).options(**node.pinned, max_concurrency=MOST_CALLS).remote()
        self._tickets = itertools.count()
        self.load = 0
        self.episode_ids: set[str] = set()
        self.lost = False
        self.starting = asyncio.create_task(self._start(order))
        self._copying_log = asyncio.create_task(self._copy_log())

    async def _start(self, order: Order) -> str | None:
        """What went wrong, if anything."""
        host, problem = self._host, None
        try:
            await host.set_variables.remote(order.variables, order.forwarded, order.gateway_host)
            if not await host.find.remote(order.environment, order.identity):
                problem = await host.build.remote(order.parcel())
            options = order.options
            problem = problem or await host.start.remote(order.job, options.num_workers, options.max_concurrent)
        except UserError as error:
            problem = str(error)
        except RayError as error:
            fix = "If the node is up, install this release of skyrl-verifiers there, and start Ray beside it."
            problem = f"{describe(error)}\n{fix}"
        self.lost = problem is not None
        return problem and f"Workers cannot start on the node {self._node.address}. {problem}"

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]:
        ticket = next(self._tickets)
        self.load += 1
        self.episode_ids.update(episode_ids)
        try:
            if problem := await asyncio.shield(self.starting):
                raise WorkerLost(problem)
            await self._host.begin.remote(ticket, payload, episode_ids)
            on_start()
            outcomes = await self._host.outcomes.remote(ticket)
        except asyncio.CancelledError:
            self._host.cancel.remote(ticket)
            raise
        except RayError as error:
            self.lost = True
            raise WorkerLost(f"The workers on the node {self._node.address} were lost.") from error
        finally:
            self.load -= 1
            self.episode_ids.difference_update(episode_ids)
        if isinstance(outcomes, WorkerLost):
            raise outcomes
        return outcomes

    async def check(self, episode_id: str) -> None:
        with suppress(RayError):  # `play` hears of that too.
            await self._host.check.remote(episode_id)

    async def close(self) -> None:
        self.starting.cancel()
        self._copying_log.cancel()
        try:
            with suppress(RayError, TimeoutError):
                self._write(await asyncio.wait_for(self._host.close.remote(), 2 * GRACE_SECONDS))
        finally:
            ray.kill(self._host)

    async def _copy_log(self) -> None:
        try:
            while True:
                self._write(await self._host.read_log.remote())
                await asyncio.sleep(LOG_SECONDS)
        except RayError:
            self.lost = True

    def _write(self, text: str) -> None:
        if text and self._log:
            self._log.writelines(f"[{self._node.address}] {line}\n" for line in text.splitlines())
            self._log.flush()


class ClusterPool:
    """A node that is lost is left out. One that joins, or comes back, is used."""

    def __init__(self, nodes: Callable[[], list[cluster.Node]], order: Order, log: IO[str] | None) -> None:
        self.classic = order.environment.api == "classic"
        self._nodes, self._order, self._log = nodes, order, log
        self._workers: dict[str, NodeWorkers] = {}
        self._closing: list[asyncio.Task[None]] = []
        self._refresh()

    async def started(self) -> None:
        for problem in await asyncio.gather(*(asyncio.shield(node.starting) for node in self._workers.values())):
            if problem:
                raise UserError(problem)

    async def play(self, payload: str, episode_ids: list[str], on_start: Callable[[], None]) -> list[Outcome]:
        overdue = asyncio.get_running_loop().time() - self._refreshed > REFRESH_SECONDS
        if overdue or all(node.lost for node in self._workers.values()):
            self._refresh()
        usable = [node for node in self._workers.values() if not node.lost]
        if not usable:
            raise WorkerLost("No node that fits gpu.worker_nodes is left in the cluster.")
        # A node that is still building would hold the batch up.
        chosen = min(usable, key=lambda node: (not node.starting.done(), node.load))
        return await chosen.play(payload, episode_ids, on_start)

    async def check(self, episode_id: str) -> None:
        for node in list(self._workers.values()):
            if episode_id in node.episode_ids:
                await node.check(episode_id)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(node.close() for node in self._workers.values()))

    def _refresh(self) -> None:
        self._refreshed = asyncio.get_running_loop().time()
        for key in [key for key, node in self._workers.items() if node.lost]:
            self._closing.append(asyncio.create_task(self._workers.pop(key).close()))
        for node in self._nodes():
            if node.id not in self._workers:
                self._workers[node.id] = NodeWorkers(node, self._order, self._log)
