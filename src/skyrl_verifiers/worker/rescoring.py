"""Score a transcript again when its scorer fails. Playing anew would favour the replies that score without error."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable

from skyrl_verifiers.worker.outages import is_outage
from skyrl_verifiers.worker.wire import Fault

LONGEST_PAUSE = 16


class ScorerFailed(Exception):
    """The message is the whole cause."""

    @property
    def fault(self) -> Fault:
        return Fault(str(self), "".join(traceback.format_exception(self.__cause__)) if self.__cause__ else None)


async def rescoring[Score](score: Callable[[], Awaitable[Score]], retries: int, note: Callable[[Fault], None]) -> Score:
    """`note` is told of each failure that is followed by another try. The last is raised."""
    for attempt in range(retries):
        try:
            return await score()
        except ScorerFailed as failure:
            note(failure.fault)
            if is_outage(failure):  # A service needs a moment to come back.
                await asyncio.sleep(min(2**attempt, LONGEST_PAUSE))
    return await score()
