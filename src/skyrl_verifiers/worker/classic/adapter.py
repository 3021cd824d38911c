"""Export and play the tasks of a classic Verifiers environment."""

import asyncio
import inspect
import json
import math
import os
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from skyrl_verifiers.errors import UserError, describe, did_you_mean
from skyrl_verifiers.worker.adapter import Play, Tasks, split_argument
from skyrl_verifiers.worker.classic.drift import check_supported, mend_rubrics, routed
from skyrl_verifiers.worker.classic.forms import Form, Rollout, Score, form_for
from skyrl_verifiers.worker.classic.rubrics import SCORING, Scoring, guard_rewards
from skyrl_verifiers.worker.tasks import classic_task
from skyrl_verifiers.worker.wire import CALL_PREFIX, GATEWAY_KEY_VARIABLE, Outcome, SeatOutcome


class ClassicAdapter:
    def __init__(self, load_environment: Callable[..., Any]) -> None:
        self._load_environment = load_environment
        self._parameters = inspect.signature(load_environment).parameters
        self._env: Any = None

    def describe(self) -> dict[str, Any]:
        return {"api": "classic", "split": split_argument(dict(self._parameters))}

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> Tasks:
        env = self._load(args)
        # `get_eval_dataset` would answer with the training set if there were no other.
        sources = {"train": "dataset", "eval": "eval_dataset"}
        parts = [part for part, name in sources.items() if _has(env, name) or _has(env, f"{name}_source")]
        part = next((part for part in wanted if part in parts), None)
        rows = [] if part is None else env.get_dataset() if part == "train" else env.get_eval_dataset()
        return Tasks(map(classic_task, rows), part, parts)

    @asynccontextmanager
    async def serving(
        self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int = 0
    ) -> AsyncIterator[Play]:
        env = self._load(args)
        compares = guard_rewards(env)
        mend_rubrics(env)
        async with form_for(env, base_url, os.environ[GATEWAY_KEY_VARIABLE]) as form:
            yield partial(_play, env, form, compares)

    def _load(self, args: dict[str, Any]) -> Any:
        """A worker is only ever given one set of arguments."""
        if self._env is None:
            self._check(args)
            self._env = self._load_environment(**args)
            check_supported(self._env)
        return self._env

    def _check(self, args: dict[str, Any]) -> None:
        parameters = self._parameters.values()
        named = {item.name: item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
        if missing := [name for name, item in named.items() if item.default is item.empty and name not in args]:
            name = missing[0]
            raise UserError(
                f"""It needs the argument '{name}'. Give it with --env-args '{{"{name}": ...}}' or env.args.{name}."""
            )
        if (unknown := sorted(args.keys() - named)) and len(named) == len(parameters):
            name = unknown[0]
            raise UserError(
                f"It has no argument '{name}'.{did_you_mean(name, named)} It takes: {', '.join(named) or 'none'}."
            )


def _has(env: Any, name: str) -> bool:
    return getattr(env, name, None) is not None


async def _play(env: Any, form: Form, compares: bool, payload: str, episode_ids: list[str]) -> list[Outcome]:
    """Roll a group out, then score together those of its episodes that ended."""

    async def roll_out(episode_id: str) -> Rollout | Outcome:
        try:
            return await form.roll_out(routed(env, json.loads(payload)), episode_id)
        except Exception as error:
            return Outcome(error=describe(error), traceback=traceback.format_exc())

    results = await asyncio.gather(*map(roll_out, episode_ids))
    ended = [result for result in results if isinstance(result, Rollout)]
    SCORING.set(scoring := Scoring(len(ended)))
    scores = iter(await form.score(ended) if ended else [])
    outcomes = [
        result if isinstance(result, Outcome) else _outcome(result, next(scores), scoring) for result in results
    ]
    if scoring.errors and not any(outcome in scoring.errors for outcome in outcomes):
        return [scoring.errors[0]] * len(outcomes)  # The rubric has clamped the NaN away, so any reward may be false.
    return [replace(outcome, relative=compares) for outcome in outcomes]


def _outcome(rollout: Rollout, score: Score, scoring: Scoring) -> Outcome:
    reward, metrics = score
    if reward is None or not math.isfinite(reward):
        return scoring.errors[0] if scoring.errors else Outcome(error=f"The reward is {reward}, not a finite number.")
    ids = [str(getattr(response, "id", "")) for response in rollout.responses]
    calls = sorted({int(name.removeprefix(CALL_PREFIX)) for name in ids if name.startswith(CALL_PREFIX)})
    finite = {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value) and name not in scoring.broken_metrics
    }
    return Outcome([SeatOutcome("agent", float(reward), calls, finite)])
