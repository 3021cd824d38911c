"""Where episodes are played: the gateway and each environment's workers, on one event loop."""

import asyncio
import gc
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.process import WorkerError
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.engine import Sampling
from skyrl_verifiers.rollout.episodes import join_all, rescorings, reward_errors
from skyrl_verifiers.rollout.gateway import Gateway
from skyrl_verifiers.rollout.isolation import Attempt, Quarantine
from skyrl_verifiers.rollout.pool import BLOCKED, Pool, Site, WorkerLost, allow_open_files
from skyrl_verifiers.rollout.session import Policy, Session
from skyrl_verifiers.types import Episode, Failure, Task, Trajectory
from skyrl_verifiers.worker.wire import YOUNG_OBJECTS, Outcome

# For the news of a worker's end to arrive, also from another node.
VERDICT_SECONDS = 0.5
# Ending a worker that the suspects of a block share only halves them, so it is checked long before any times out.
CROWDED_SECONDS = 10.0
# Each episode in play holds a local port, and some systems have no more than this many.
MOST_EPISODES = 16_000


@dataclass(frozen=True)
class Entry:
    """One episode to play."""

    task: Task
    data_source: str
    group: str
    sample: int


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A full collection walks over all of torch, and holds every episode up for half a second."""
    before, *_ = gc.get_threshold()
    if not 0 < before < YOUNG_OBJECTS:  # The user's own choice, or an overlapping batch's.
        yield
        return
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(before)


class Arena:
    """It lasts as long as the task `life`, so an event loop that ends takes the workers with it."""

    def __init__(
        self, policy: Policy, options: RolloutOptions, reporter: Reporter, log: IO[str] | None, site: Site
    ) -> None:
        self._policy, self._reporter, self._log, self._site = policy, reporter, log, site
        self._gateway = Gateway(policy.limits.window, site.host, reporter.warn)
        self._pools: dict[tuple[str, str], Pool] = {}
        self._quarantines: dict[Pool, Quarantine] = {}
        self._have_run: set[tuple[str, str]] = set()
        # Workers inherit the limit on open files, so it is raised before the size of any batch is known.
        self._most_allowed = options.max_concurrent or MOST_EPISODES
        self._most_at_once = allow_open_files(self._most_allowed)
        self._options = replace(options, max_concurrent=self._most_at_once)
        self._asked_for = 0
        self._have_raised: set[str] = set()
        self._slots = asyncio.Semaphore(self._most_at_once)
        self._admitting = asyncio.Lock()
        self._serving = asyncio.Event()
        self.life = asyncio.create_task(self._live())

    async def _live(self) -> None:
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._gateway.serving())
            finally:
                self._serving.set()
            try:
                await asyncio.Future()
            finally:
                await asyncio.gather(*(part.close() for pair in self._quarantines.items() for part in pair))

    async def close(self) -> None:
        self.life.cancel()
        await asyncio.gather(self.life, return_exceptions=True)

    async def pool(self, task: Task) -> Pool:
        """The workers for a task's environment and arguments, started if need be."""
        await self._serving.wait()
        if self.life.done():
            self.life.result()
        key = (task.environment, task.env_args)
        if key not in self._pools:
            job: dict[str, Any] = {
                "args": json.loads(task.env_args or "{}"),
                "base_url": self._gateway.base_url,
                "secret": self._gateway.secret,
                "allow_code": self._options.allow_code_execution,
                "retries": self._options.max_retries,
                "memory_gb": self._options.max_worker_memory_gb,
            }
            environment = find_installed(Store(), task.environment, self._reporter, job["args"])
            pool = self._pools[key] = self._site.pool(environment, job, self._options, self._log)
            alone = replace(self._options, num_workers=1)
            self._quarantines[pool] = Quarantine(partial(self._site.pool, environment, job, alone, self._log))
        return self._pools[key]

    async def play(self, entries: list[Entry], sampling: Sampling, advance: Callable[[], None]) -> list[Episode]:
        """The episodes, in the order of the entries."""

        # A classic rubric scores a group together. A v1 episode stands alone.
        groups: dict[object, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            together = (await self.pool(entry.task)).classic
            groups[(entry.group, entry.task) if together else index].append(index)
        episodes: dict[int, Episode] = {}
        for quarantine in self._quarantines.values():
            quarantine.forgive()

        async def play_group(indices: list[int]) -> None:
            async with AsyncExitStack() as slots:
                async with self._admitting:  # Two groups that each held half of their slots would wait for ever.
                    for _ in indices[: self._most_at_once]:
                        await slots.enter_async_context(self._slots)
                played = await self._play_together([entries[index] for index in indices], sampling)
            for index, episode in zip(indices, played, strict=True):
                episodes[index] = episode
                advance()

        running = [asyncio.create_task(play_group(indices)) for indices in groups.values()]
        self._asked_for += len(entries)
        try:
            self._note_too_few_files()
            with _rare_collections():
                await asyncio.gather(*running)
            self._warn_of_reward_errors(list(episodes.values()))
            return [episodes[index] for index in range(len(entries))]
        finally:
            self._asked_for -= len(entries)
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _warn_of_reward_errors(self, episodes: list[Episode]) -> None:
        """Once for each function. A bug in one looks just like replies that it cannot parse."""
        for name, errors in reward_errors(episodes).items():
            if name not in self._have_raised:
                self._have_raised.add(name)
                self._reporter.warn(
                    f"The reward function '{name}' raised on {errors.total()} of {len(episodes)} episodes, and gave "
                    f"them 0 as Verifiers does. rollout/num_reward_errors counts these. {errors.most_common(1)[0][0]}"
                )

    def _note_too_few_files(self) -> None:
        """Once, when the batches in play first exceed what the limit has room for."""
        if self._most_at_once < min(self._asked_for, self._most_allowed):
            self._most_allowed = room = self._most_at_once
            self._reporter.note(f"The limit on open files allows {room} episodes at once. Raise `ulimit -Hn`.")

    async def _play_together(self, entries: list[Entry], sampling: Sampling) -> list[Episode]:
        """Those that fail are played again. If a rubric compares episodes, they all fail, and so stay together."""
        task, start = entries[0].task, time.monotonic()
        pool = await self.pool(task)
        quarantine, name = self._quarantines[pool], (entries[0].group, entries[0].sample)
        played: dict[int, list[Trajectory]] = {}
        failures: list[list[Failure]] = [[] for _ in entries]
        tries, suspected = 0, False
        places = list(range(len(entries)))
        while places and tries <= self._options.max_retries:
            blocked = suspected and BLOCKED in failures[places[0]][-1].cause
            play = partial(self._attempt, [entries[place] for place in places], sampling, tries, blocked)
            if (attempt := await (quarantine.play(task, name, play) if suspected else play(pool, False))) is None:
                break
            tries += suspected or not attempt.worker_lost  # A shared worker's loss may be another's doing.
            if not (suspected := attempt.worker_lost):
                quarantine.forgive(task)
            for place, result, rescored in zip(places, attempt.results, attempt.rescored, strict=True):
                failures[place] += rescored
                if isinstance(result, Failure):
                    failures[place].append(result)
                else:
                    played[place] = result
            # Where a scorer failed, its worker has already tried the same transcript again.
            places = [place for place in places if place not in played and not failures[place][-1].in_scoring]

        def episode(place: int, entry: Entry) -> Episode:
            failure = None if place in played else failures[place].pop()
            names = task, entry.data_source, entry.group, entry.sample
            return Episode(*names, played.get(place, []), failure, time.monotonic() - start, failures[place])

        return [episode(place, entry) for place, entry in enumerate(entries)]

    async def _attempt(
        self, entries: list[Entry], sampling: Sampling, tries: int, blocked: bool, pool: Pool, crowded: bool
    ) -> Attempt:
        names = [f"{entry.group}_{entry.sample}" for entry in entries]
        sessions = [Session(self._policy, sampling, name, pool.classic, tries) for name in names]
        task, lost = entries[0].task, False
        try:
            with ExitStack() as stack:
                for session in sessions:
                    stack.enter_context(self._gateway.open(session))
                outcomes = await self._outcomes(pool, task, sessions, check_early=blocked and crowded)
        except (WorkerLost, WorkerError) as error:
            # Once the environment has run, a worker that dies as it starts is only one more that is lost.
            if isinstance(error, WorkerError) and (task.environment, task.env_args) not in self._have_run:
                raise
            outcomes, lost = [Outcome(error=str(error))] * len(sessions), True
        finally:
            await asyncio.gather(*(self._policy.engine.finish(session.engine_session) for session in sessions))
        if self.life.cancelling() or self.life.done():
            raise RuntimeError("The generator was closed while a batch was in play.")
        self._have_run.add((task.environment, task.env_args))
        for session in sessions:
            if session.refusal:
                raise session.refusal
        for outcome in outcomes:
            if outcome.fatal:
                raise UserError(outcome.error)
        return Attempt(join_all(sessions, outcomes), lost, list(map(rescorings, sessions, outcomes)))

    async def _outcomes(self, pool: Pool, task: Task, sessions: list[Session], check_early: bool) -> list[Outcome]:
        """Only the environment's own time counts against it: not a worker's start or queue, nor the engine's."""
        started = False

        def start_clock() -> None:
            nonlocal started
            started = True
            for session in sessions:
                session.touch()

        limit = self._options.env_timeout
        playing = asyncio.create_task(pool.play(task.payload, [session.id for session in sessions], start_clock))
        try:
            while not playing.done():
                idle = min(session.idle_seconds() for session in sessions) if started else 0.0
                if idle < limit:
                    await asyncio.wait([playing], timeout=min(limit - idle, CROWDED_SECONDS if check_early else limit))
                    if check_early and started and not playing.done():
                        await pool.check(sessions[0].id)
                    continue
                # If the whole worker is blocked, this may be one of the episodes that only wait for it.
                await pool.check(sessions[0].id)
                await asyncio.wait([playing], timeout=VERDICT_SECONDS)
                if not playing.done() and min(session.idle_seconds() for session in sessions) >= limit:
                    cause = f"The environment was silent for {limit:g} s (rollout.env_timeout)."
                    return [Outcome(error=cause)] * len(sessions)
            return playing.result()
        finally:
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)
