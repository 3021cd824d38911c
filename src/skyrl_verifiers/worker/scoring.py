"""Score a transcript again when its scorer fails. Playing anew would favour the replies that score without error."""

import asyncio
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from skyrl_verifiers.worker.judge_calls import keeping_ledger
from skyrl_verifiers.worker.outages import is_outage
from skyrl_verifiers.worker.wire import Fault

LONGEST_PAUSE = 16


class ScorerFailed(Exception):
    """The message is the whole cause."""

    @property
    def fault(self) -> Fault:
        return Fault(str(self), "".join(traceback.format_exception(self.__cause__)) if self.__cause__ else None)


@dataclass
class Scorecard:
    """What went wrong while one episode was scored. The last three fields are for classic rubrics."""

    retries: int
    failure: Fault | None = None
    rescored: list[Fault] = field(default_factory=list)
    state: Any = None
    reward_errors: dict[str, str] = field(default_factory=dict)
    void_metrics: set[str] = field(default_factory=set)
    """Metrics that raised. The 0 that Verifiers records for them means nothing."""


# Those of the episodes that are being scored together.
SCORECARDS: ContextVar[list[Scorecard]] = ContextVar("scorecards")
SCORING = ContextVar("scoring", default=False)


async def rescoring[Score](
    score: Callable[[], Awaitable[Score]], cards: list[Scorecard], undo: Callable[[], None] = lambda: None
) -> Score:
    """Each failure is noted on the cards, and the last is raised. `undo` is called before another try."""
    score = _with_every_call_answered(score)
    # An episode that has already failed is lost, and further tries would only cost time and money.
    for attempt in range(max((card.retries for card in cards if not card.failure), default=0)):
        try:
            return await score()
        except ScorerFailed as failure:
            for card in cards:
                card.rescored.append(failure.fault)
            undo()
            if is_outage(failure):  # A service needs a moment to come back.
                await asyncio.sleep(min(2**attempt, LONGEST_PAUSE))
    try:
        return await score()
    except ScorerFailed as failure:
        for card in cards:
            card.failure = card.failure or failure.fault
        raise


def _with_every_call_answered[Score](score: Callable[[], Awaitable[Score]]) -> Callable[[], Awaitable[Score]]:
    """A scorer whose judge gave no answer has failed, whatever it returned or raised."""
    problem: str | None = None

    async def checked() -> Score:
        nonlocal problem
        # An environment's own batch method is called before it has any episode, and also plays them.
        token = SCORING.set(bool(SCORECARDS.get([])))
        with keeping_ledger() as ledger:
            try:
                return await score()
            finally:
                SCORING.reset(token)
                # One that asks nothing when it is tried again has kept the score that it made up.
                problem = ledger.problem if ledger.asked else problem
                ledger.unanswered.clear()  # They are the scorer's failure, and not that of the play.
                if problem and not isinstance(sys.exception(), asyncio.CancelledError):
                    raise ScorerFailed(problem) from ConnectionError(problem)

    return checked
