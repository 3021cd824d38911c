"""Find the episode that killed a worker, so that those that only shared the worker are not lost with it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.rollout.pool import Pool
from skyrl_verifiers.types import Failure, JudgeCall, Trajectory, Turn

# Each death costs a new process. So a task is given up once so many of its episodes have proved deadly, and all are
# given up once so many tasks have, unless an episode ends well in between.
MOST_DEADLY_EPISODES, MOST_DEADLY_TASKS = 4, 5


@dataclass(frozen=True)
class Attempt:
    """One playing of a task's episodes."""

    results: list[list[Trajectory] | Failure]
    worker_lost: bool = False
    rescored: Sequence[list[Failure]] = ()
    """For each episode, the failures after which it was scored again."""
    turns: Sequence[list[Turn]] = ()
    judge_calls: Sequence[JudgeCall] = ()


# The second argument says that other suspects share the worker.
Play = Callable[[Pool, bool], Awaitable[Attempt]]


@dataclass(frozen=True)
class Suspect:
    task: Hashable
    name: Hashable
    play: Play
    verdict: asyncio.Future[Attempt | None]


class CrashIsolator:
    """Suspects are played again, away from the rest. If that worker dies too, each half of them is tried alone."""

    def __init__(self, new_pool: Callable[[], Pool]) -> None:
        self._new_pool = new_pool
        self._pool: Pool | None = None
        self._waiting: list[Suspect] = []
        self._trying: asyncio.Task[None] | None = None
        self._deadly_episodes: dict[Hashable, set[Hashable]] = {}
        self._deadly_tasks: set[Hashable] = set()

    async def play(self, task: Hashable, name: Hashable, play: Play) -> Attempt | None:
        """If its worker is lost here too, that is the episode's own doing. None if it is not worth trying."""
        suspect = Suspect(task, name, play, asyncio.get_running_loop().create_future())
        self._waiting.append(suspect)
        if self._trying is None or self._trying.done():
            self._trying = asyncio.create_task(self._try_all())
        return await suspect.verdict

    def forgive(self, task: Hashable = None) -> None:
        """An episode of this task has ended with its worker alive, or a new batch begins."""
        self._deadly_tasks.clear()
        self._deadly_episodes.pop(task, None)

    async def close(self) -> None:
        if self._trying:
            self._trying.cancel()
            await asyncio.gather(self._trying, return_exceptions=True)
        if self._pool:
            await self._pool.close()

    async def _try_all(self) -> None:
        suspects: list[Suspect] = []
        try:
            while self._waiting:
                suspects, self._waiting = self._waiting, []
                self._pool = self._pool or self._new_pool()
                await self._sift(self._pool, suspects)
        except Exception as error:  # It is the callers', as it would be with any other worker.
            for suspect in (*suspects, *self._waiting):
                if not suspect.verdict.done():
                    suspect.verdict.set_exception(error)
        finally:
            for suspect in (*suspects, *self._waiting):
                suspect.verdict.cancel()
            self._waiting = []

    async def _sift(self, pool: Pool, suspects: list[Suspect]) -> None:
        for suspect in suspects:
            if not suspect.verdict.done() and self._is_hopeless(suspect.task):
                suspect.verdict.set_result(None)
        suspects = [suspect for suspect in suspects if not suspect.verdict.done()]
        attempts = await asyncio.gather(*(_attempt(pool, suspect, len(suspects) > 1) for suspect in suspects))
        lost = [suspect for suspect, attempt in zip(suspects, attempts, strict=True) if attempt]
        if lost and len(suspects) > 1:
            for half in _halves(lost):
                await self._sift(pool, half)
        elif lost and not (culprit := lost[0]).verdict.done():
            self._deadly_episodes.setdefault(culprit.task, set()).add(culprit.name)
            self._deadly_tasks.add(culprit.task)
            culprit.verdict.set_result(attempts[0])

    def _is_hopeless(self, task: Hashable) -> bool:
        deadly = self._deadly_episodes.get(task, ())
        return len(deadly) >= MOST_DEADLY_EPISODES or len(self._deadly_tasks) >= MOST_DEADLY_TASKS


def _halves(suspects: list[Suspect]) -> tuple[list[Suspect], list[Suspect]]:
    """Between tasks while there are several, since a deadly task is often so in every sample."""
    tasks = list(dict.fromkeys(suspect.task for suspect in suspects))
    if len(tasks) == 1:
        return suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    first = set(tasks[: len(tasks) // 2])
    return [one for one in suspects if one.task in first], [one for one in suspects if one.task not in first]


async def _attempt(pool: Pool, suspect: Suspect, crowded: bool) -> Attempt | None:
    """The attempt, if its worker was lost. Any other clears the suspect at once."""
    playing = asyncio.ensure_future(suspect.play(pool, crowded))
    try:
        # The verdict is done early if the caller has been cancelled.
        either: list[asyncio.Future[Any]] = [playing, suspect.verdict]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if suspect.verdict.done():
            return None
        if error := playing.exception():
            suspect.verdict.set_exception(error)
        elif playing.result().worker_lost:
            return playing.result()
        else:
            suspect.verdict.set_result(playing.result())
        return None
    finally:
        playing.cancel()
        await asyncio.gather(playing, return_exceptions=True)
