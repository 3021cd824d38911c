"""Score a v1 trace again when its scorer fails, while the trace's runtime is still there."""

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.scoring import SCORECARDS, ScorerFailed, rescoring
from skyrl_verifiers.worker.v1.internals import take_over_scoring
from skyrl_verifiers.worker.v1.release_internals import reward_parts


def score_persistently(env: Any) -> None:
    """An episode is scored in two places: each trace by its task, and then all of them by the environment."""
    finalize = env.finalize

    async def score_episode(task: vf.Task, episode: vf.Episode) -> None:
        await persist(lambda: finalize(task, episode), [trace for trace in episode.traces if trace.ok])

    take_over_scoring(score_trace)
    env.finalize = score_episode


async def score_trace(
    usual: Callable[..., Awaitable[None]], trace: vf.Trace, runtime: vf.Runtime, seconds: float | None
) -> None:
    async def score() -> None:
        try:
            async with asyncio.timeout(seconds):
                await usual(trace, runtime)
        except TimeoutError as error:
            raise vf.TaskError("The scoring ran out of time.") from error

    await persist(score, [trace])


def unusable_reward(trace: vf.Trace) -> str | None:
    for name, _, value in reward_parts(trace):
        if value is None or not math.isfinite(value):
            return f"The reward '{name}' is {value}, not a finite number."
    return None


async def persist(score: Callable[[], Awaitable[Any]], traces: list[vf.Trace]) -> None:
    before = [({name: copy.copy(one) for name, one in trace.rewards.items()}, dict(trace.metrics)) for trace in traces]

    async def attempt() -> None:
        try:
            await score()
        except Exception as error:
            raise ScorerFailed(describe(error)) from error
        if cause := next(filter(None, map(unusable_reward, traces)), None):
            raise ScorerFailed(cause)

    def undo() -> None:
        for trace, (rewards, metrics) in zip(traces, before, strict=True):  # A scorer may add to what is there.
            trace.rewards, trace.metrics = copy.deepcopy(rewards), dict(metrics)

    try:
        await rescoring(attempt, SCORECARDS.get([]), undo)
    except ScorerFailed as failure:
        if (error := failure.__cause__) is not None:
            raise error from error.__cause__  # Verifiers records it as it would have.
