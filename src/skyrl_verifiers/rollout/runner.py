"""`Runner.play`: the one way from tasks to episodes, for training, `check`, `eval` and every other command."""

import asyncio
import gc
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any, Self

from skyrl_verifiers.config.judge import JudgeOptions
from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.data.tasks import Item, task_of
from skyrl_verifiers.environments.install import find_installed
from skyrl_verifiers.environments.process import WorkerError
from skyrl_verifiers.environments.releases import scores_groups
from skyrl_verifiers.environments.sandbox.offer import sandbox_settings
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.episodes import join_all, rescorings, reward_errors, zero_truncated
from skyrl_verifiers.rollout.gateway import Gateway
from skyrl_verifiers.rollout.isolation import Attempt, CrashIsolator
from skyrl_verifiers.rollout.judge import judge_for
from skyrl_verifiers.rollout.policy import Policy
from skyrl_verifiers.rollout.pool import Pool, WorkerLost, WorkerPlacement, allow_open_files
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.types import Episode, EpisodeRequest, Failure, FailureKind, JudgeCall, Task, Trajectory, Turn
from skyrl_verifiers.worker.wire import YOUNG_OBJECTS, Outcome

# For the news of a worker's end to arrive, also from another node.
VERDICT_SECONDS = 0.5
# Ending a worker that the suspects of a block share only halves them, so it is checked long before any times out.
CROWDED_SECONDS = 10.0
# Each episode in play holds a local port, and some systems have no more than this many.
MOST_EPISODES = 16_000


def episode_requests(items: Iterable[Item], samples: int) -> list[EpisodeRequest]:
    """A group of so many samples for each of a dataset's items."""
    return [
        EpisodeRequest(task_of(item), item["env_extras"]["data_source"], item["uid"], sample)
        for item in items
        for sample in range(samples)
    ]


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


class Runner:
    """The gateway and each environment's workers, on one event loop.

    They last as long as the task `life`, so an event loop that ends takes the workers with it.
    """

    def __init__(
        self,
        options: RolloutOptions,
        reporter: Reporter,
        log: IO[str] | None,
        placement: WorkerPlacement | None = None,
        judge: JudgeOptions | None = None,
        lazy_judge: bool = False,
    ) -> None:
        self._judge, self._lazy_judge = judge or JudgeOptions(), lazy_judge
        self._reporter, self._log, self._placement = reporter, log, placement or WorkerPlacement()
        self._gateway = Gateway(self._placement.host, reporter.warn)
        self._pools: dict[tuple[str, str], Pool] = {}
        self._isolators: dict[Pool, CrashIsolator] = {}
        self._score_groups: dict[Pool, bool] = {}
        self._have_run: set[tuple[str, str]] = set()
        # Workers inherit the limit on open files, so it is raised before the size of any batch is known.
        self._most_allowed = options.max_concurrent or MOST_EPISODES
        self._most_at_once = allow_open_files(self._most_allowed)
        self._options = replace(options, max_concurrent=self._most_at_once)
        self._asked_for = 0
        self._have_raised: set[str] = set()
        self._warn_once = cache(reporter.warn)
        self._slots = asyncio.Semaphore(self._most_at_once)
        self._admitting = asyncio.Lock()
        self._serving = asyncio.Event()
        self.life = asyncio.create_task(self._live())
        self.life.add_done_callback(lambda life: self._serving.set())  # Whoever waits then hears why it did not start.

    async def _live(self) -> None:
        async with judge_for(self._judge, self._reporter, self._lazy_judge) as judge, self._gateway.serving(judge):
            self._serving.set()
            try:
                await asyncio.Future()
            finally:
                await asyncio.gather(*(part.close() for pair in self._isolators.items() for part in pair))

    async def close(self) -> None:
        self.life.cancel()
        await asyncio.gather(self.life, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def start(self, tasks: Iterable[Task]) -> None:
        """Start the workers now, so that an environment that cannot run is found before anything else is spent."""
        pools = [await self._pool(task) for task in tasks]
        await asyncio.gather(*(pool.started() for pool in pools))

    async def play(
        self,
        requests: list[EpisodeRequest],
        policy: Policy,
        label: str | None = None,
        zero_cut_off: bool = False,
        ended: Callable[[Episode], None] = lambda episode: None,
    ) -> list[Episode]:
        """The episodes, in the order of the requests. Progress is shown under `label`, if there is one.

        With `zero_cut_off`, an episode that a limit ended has the reward 0. `ended` hears of each at once, as played.
        """
        with self._reporter.progress(label, len(requests)) if label else nullcontext(lambda: None) as advance:
            episodes = await self._play_groups(requests, policy, advance, ended)
        self._warn_of_reward_errors(episodes)
        return list(map(zero_truncated, episodes)) if zero_cut_off else episodes

    async def _pool(self, task: Task) -> Pool:
        """The workers for a task's environment and arguments, started if need be."""
        await self._serving.wait()
        if self.life.done():
            self.life.result()
        key = (task.environment, task.env_args)
        if key not in self._pools:
            setup: dict[str, Any] = {
                "args": json.loads(task.env_args or "{}"),
                "base_url": self._gateway.base_url,
                "secret": self._gateway.secret,
                "to_judge": bool(self._judge.base_url or self._judge.model),
                "allow_code": self._options.allow_code_execution,
                "retries": self._options.max_retries,
                "memory_gb": self._options.max_worker_memory_gb,
                "sandbox": sandbox_settings(self._options),
            }
            environment = find_installed(Store(), task.environment, self._reporter, setup["args"])
            pool = self._pools[key] = self._placement.pool(environment, setup, self._options, self._log)
            self._score_groups[pool] = scores_groups(environment.api, environment.verifiers)
            alone = replace(self._options, num_workers=1)
            self._isolators[pool] = CrashIsolator(partial(self._placement.pool, environment, setup, alone, self._log))
        return self._pools[key]

    async def _play_groups(
        self,
        requests: list[EpisodeRequest],
        policy: Policy,
        advance: Callable[[], None],
        ended: Callable[[Episode], None],
    ) -> list[Episode]:
        groups: dict[object, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            together = self._score_groups[await self._pool(request.task)]
            groups[(request.group, request.task) if together else index].append(index)
        episodes: dict[int, Episode] = {}
        for isolator in self._isolators.values():
            isolator.forgive()

        async def play_group(indices: list[int]) -> None:
            async with AsyncExitStack() as slots:
                async with self._admitting:  # Two groups that each held half of their slots would wait for ever.
                    for _ in indices[: self._most_at_once]:
                        await slots.enter_async_context(self._slots)
                played = await self._play_together([requests[index] for index in indices], policy)
            for index, episode in zip(indices, played, strict=True):
                episodes[index] = episode
                ended(episode)
                advance()

        running = [asyncio.create_task(play_group(indices)) for indices in groups.values()]
        self._asked_for += len(requests)
        try:
            self._note_too_few_files()
            with _rare_collections():
                await asyncio.gather(*running)
            return [episodes[index] for index in range(len(requests))]
        finally:
            self._asked_for -= len(requests)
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

    async def _play_together(self, requests: list[EpisodeRequest], policy: Policy) -> list[Episode]:
        """Those that fail are played again. If a rubric compares episodes, they all fail, and so stay together."""
        task, start = requests[0].task, time.monotonic()
        pool = await self._pool(task)
        isolator, name = self._isolators[pool], (requests[0].group, requests[0].sample)
        played: dict[int, list[Trajectory]] = {}
        failures: list[list[Failure]] = [[] for _ in requests]
        turns: dict[int, list[Turn]] = {}
        judge_calls: list[JudgeCall] = []
        tries, suspected = 0, False
        places = list(range(len(requests)))
        while places and tries <= self._options.max_retries:
            blocked = suspected and failures[places[0]][-1].kind == FailureKind.WORKER_BLOCKED
            play = partial(self._attempt, [requests[place] for place in places], policy, tries, blocked)
            if (attempt := await (isolator.play(task, name, play) if suspected else play(pool, False))) is None:
                break
            tries += suspected or not attempt.worker_lost  # A shared worker's loss may be another's doing.
            if not (suspected := attempt.worker_lost):
                isolator.forgive(task)
            judge_calls += attempt.judge_calls
            turns |= zip(places, attempt.turns, strict=True)
            for place, result, rescored in zip(places, attempt.results, attempt.rescored, strict=True):
                failures[place] += rescored
                if isinstance(result, Failure):
                    failures[place].append(result)
                else:
                    played[place] = result
            # Where a scorer failed, its worker has already tried the same transcript again.
            places = [
                place for place in places if place not in played and failures[place][-1].kind != FailureKind.SCORER
            ]

        seconds = time.monotonic() - start

        def episode(place: int, request: EpisodeRequest) -> Episode:
            failure = None if place in played else failures[place].pop()
            names = task, request.data_source, request.group, request.sample
            calls = turns[place], [] if place else judge_calls
            return Episode(*names, played.get(place, []), failure, seconds, failures[place], *calls)

        return [episode(place, request) for place, request in enumerate(requests)]

    async def _attempt(
        self, requests: list[EpisodeRequest], policy: Policy, tries: int, blocked: bool, pool: Pool, crowded: bool
    ) -> Attempt:
        sessions = [Session(policy, request.name, pool.classic, self._options.max_turns, tries) for request in requests]
        task, lost = requests[0].task, False
        try:
            with ExitStack() as stack:
                for session in sessions:
                    stack.enter_context(self._gateway.open(session))
                outcomes = await self._outcomes(pool, task, sessions, check_early=blocked and crowded)
        except (WorkerLost, WorkerError) as error:
            # Once the environment has run, a worker that dies as it starts is only one more that is lost.
            if isinstance(error, WorkerError) and (task.environment, task.env_args) not in self._have_run:
                raise
            kind = error.kind if isinstance(error, WorkerLost) else FailureKind.WORKER_LOST
            for session in sessions:
                session.failure = session.failure or Failure(str(error), kind=kind)
            outcomes, lost = [Outcome()] * len(sessions), True
        finally:
            await asyncio.gather(*(policy.finish(session.episode) for session in sessions))
        if self.life.cancelling() or self.life.done():
            raise RuntimeError("The generator was closed while a batch was in play.")
        self._have_run.add((task.environment, task.env_args))
        for session in sessions:
            if session.refusal:
                raise session.refusal
        for outcome in outcomes:
            for warning in sorted(outcome.warnings):
                self._warn_once(warning)
            if outcome.fatal:
                raise UserError(outcome.error)
        turns = [[call.turn for call in session.calls.values() if call.turn] for session in sessions]
        rescored = list(map(rescorings, sessions, outcomes))
        judge_calls = [JudgeCall(**call) for call in outcomes[0].judge_calls]
        return Attempt(join_all(sessions, outcomes), lost, rescored, turns, judge_calls)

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
