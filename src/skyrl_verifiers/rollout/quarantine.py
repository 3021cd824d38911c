"""Find the episode that killed a worker, so that those that only shared the worker are not lost with it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from skyrl_verifiers.rollout.pool import Pool
from skyrl_verifiers.rollout.records import Failure, Trajectory

# Enough to single one out of a million. After so many in a row the environment is broken, and each costs a new process.
MOST_DEATHS_IN_A_ROW = 24


@dataclass(frozen=True)
class Attempt:
    """One playing of a task's episodes."""

    results: list[list[Trajectory] | Failure]
    worker_lost: bool = False


Play = Callable[[Pool], Awaitable[Attempt]]


@dataclass(frozen=True)
class Suspect:
    play: Play
    verdict: asyncio.Future[Attempt]


class Quarantine:
    """Suspects are played again by workers of their own. If those die too, each half of the suspects is tried alone."""

    def __init__(self, new_pool: Callable[[], Pool]) -> None:
        self._new_pool = new_pool
        self._pool: Pool | None = None
        self._waiting: list[Suspect] = []
        self._trying: asyncio.Task[None] | None = None
        self._deaths = 0

    async def play(self, play: Play, last: Attempt) -> Attempt:
        """If its worker is lost here too, that is the episode's own doing. `last` stands if trying is hopeless."""
        if self._deaths >= MOST_DEATHS_IN_A_ROW:
            return last
        suspect = Suspect(play, asyncio.get_running_loop().create_future())
        self._waiting.append(suspect)
        if self._trying is None or self._trying.done():
            self._trying = asyncio.create_task(self._try_all())
        return await suspect.verdict

    def forgive(self) -> None:
        """An episode has ended well, so the environment is not wholly broken."""
        self._deaths = 0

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
        except Exception as error:  # It is the callers', as it would be outside the quarantine.
            for suspect in (*suspects, *self._waiting):
                if not suspect.verdict.done():
                    suspect.verdict.set_exception(error)
        finally:
            for suspect in (*suspects, *self._waiting):
                suspect.verdict.cancel()
            self._waiting = []

    async def _sift(self, pool: Pool, suspects: list[Suspect]) -> None:
        suspects = [suspect for suspect in suspects if not suspect.verdict.done()]
        attempts = await asyncio.gather(*(_attempt(pool, suspect) for suspect in suspects))
        lost = [(suspect, attempt) for suspect, attempt in zip(suspects, attempts, strict=True) if attempt]
        self._deaths += bool(lost)
        if len(suspects) == 1 or self._deaths >= MOST_DEATHS_IN_A_ROW:
            for suspect, attempt in lost:
                if not suspect.verdict.done():
                    suspect.verdict.set_result(attempt)
        elif lost:
            left = [suspect for suspect, _ in lost]
            await self._sift(pool, left[: len(left) // 2])
            await self._sift(pool, left[len(left) // 2 :])


async def _attempt(pool: Pool, suspect: Suspect) -> Attempt | None:
    """The attempt, if its worker was lost. Any other clears the suspect at once."""
    playing = asyncio.ensure_future(suspect.play(pool))
    try:
        # The verdict is done early if the caller has been cancelled.
        await asyncio.wait([playing, suspect.verdict], return_when=asyncio.FIRST_COMPLETED)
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
