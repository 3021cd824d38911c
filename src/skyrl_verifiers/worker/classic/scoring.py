"""What goes wrong while a classic rubric scores, kept for each episode. Verifiers itself turns all of it into 0."""

import logging
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import verifiers as vf

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.classic.programs import MISSING_PROGRAMS, watch_programs
from skyrl_verifiers.worker.outages import is_machinery, is_outage
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard, ScorerFailed, rescoring

# How `MathRubric` says that it gives 0 to an answer that it was too slow to check.
MATH_TIMED_OUT = "Math verification exceeded time limit"

_SWALLOWED: ContextVar[list[BaseException]] = ContextVar("swallowed")


def cards_of(state: Any) -> list[Scorecard]:
    """That of one episode, if this is the state of one. Otherwise those of all that are being scored."""
    return [card for card in SCORECARDS.get() if state is not None and card.state is state] or SCORECARDS.get()


async def run_scorer[Score](
    scorer: str,
    score: Callable[[], Awaitable[Score]],
    cards: list[Scorecard],
    is_failure: Callable[[Exception], bool] = bool,
    pays: Callable[[Score], bool] = bool,
) -> Score | None:
    """None, if it fails every time: the episodes have then failed. An error that is no failure is raised.

    A scorer that missed a program can do without it if its score `pays` something all the same.
    """

    async def attempt() -> Score:
        token = _SWALLOWED.set(swallowed := list[BaseException]())
        programs_token = MISSING_PROGRAMS.set(missing := list[FileNotFoundError]())
        try:
            result = await score()
            swallowed += missing if missing and not pays(result) else []
        except ScorerFailed:
            raise
        except Exception as error:
            if not (swallowed or is_failure(error)):
                raise
            swallowed.append(error)
        finally:
            _SWALLOWED.reset(token)
            MISSING_PROGRAMS.reset(programs_token)
        if swallowed:
            raise ScorerFailed(f"The reward {scorer} raised {describe(swallowed[0])}") from swallowed[0]
        return result

    with suppress(ScorerFailed):
        return await rescoring(attempt, cards)
    return None


def hear_swallowed_failures() -> None:
    """Verifiers' own rubrics catch a broken pool or a time-out, log a line and return 0. That line is all the sign.

    It is heard on the class, since a reward function may use a rubric that is no part of the environment's.
    """

    def get(rubric: Any) -> _Listener:
        return _Listener(rubric, vars(rubric).get("logger") or logging.getLogger(type(rubric).__module__))

    watch_programs()
    vf.Rubric.logger = property(get, lambda rubric, logger: vars(rubric).update(logger=logger))


class _Listener:
    """A rubric's logger."""

    def __init__(self, rubric: Any, logger: logging.Logger) -> None:
        self._rubric, self._logger = rubric, logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def debug(self, message: object, *args: Any, **kwargs: Any) -> None:
        if str(message).startswith(MATH_TIMED_OUT):
            _SWALLOWED.get([]).append(TimeoutError(MATH_TIMED_OUT))
        self._logger.debug(message, *args, **kwargs)

    def warning(self, message: object, *args: Any, **kwargs: Any) -> None:
        error, caller = sys.exception(), sys._getframe(1).f_globals["__name__"]
        if error and caller.startswith("verifiers.") and is_machinery(error):
            _SWALLOWED.get([]).append(error)
            pool = getattr(self._rubric, "executor", None)
            if isinstance(pool, ProcessPoolExecutor) and is_outage(error):  # It would stay broken, or stuck.
                self._rubric.executor = ProcessPoolExecutor(max_workers=1)
                pool.shutdown(wait=False)
        self._logger.warning(message, *args, **kwargs)
