"""Export and play the tasks of a classic Verifiers environment."""

import asyncio
import inspect
import json
import math
import os
import traceback
import typing
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from skyrl_verifiers.errors import UserError, describe, did_you_mean
from skyrl_verifiers.worker.adapter import SPLIT_ARGUMENTS, Play, Task, Tasks
from skyrl_verifiers.worker.classic.forms import Form, Rollout, Score, form_for
from skyrl_verifiers.worker.classic.rubrics import SCORING, Scoring, guard_rewards
from skyrl_verifiers.worker.wire import CALL_PREFIX, GATEWAY_KEY_VARIABLE, Outcome, SeatOutcome

# Columns that say where a row stands.
LABELS = ("example_id", "id", "src_id")


class ClassicAdapter:
    def __init__(self, load_environment: Callable[..., Any]) -> None:
        self._load_environment = load_environment
        self._parameters = inspect.signature(load_environment).parameters

    def describe(self) -> dict[str, Any]:
        name = next((name for name in SPLIT_ARGUMENTS if name in self._parameters), None)
        if name is None:
            return {"api": "classic", "split": None}
        parameter = self._parameters[name]
        default = parameter.default if isinstance(parameter.default, str) else None
        choices = [choice for choice in typing.get_args(parameter.annotation) if isinstance(choice, str)]
        return {"api": "classic", "split": {"name": name, "default": default, "choices": choices}}

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> Tasks:
        env = self._load(args)
        # `get_eval_dataset` would answer with the training set if there were no other.
        sources = {"train": "dataset", "eval": "eval_dataset"}
        parts = [part for part, name in sources.items() if _has(env, name) or _has(env, f"{name}_source")]
        part = next((part for part in wanted if part in parts), None)
        rows = [] if part is None else env.get_dataset() if part == "train" else env.get_eval_dataset()
        return Tasks(map(_task, rows), part, parts)

    @asynccontextmanager
    async def serving(self, args: dict[str, Any], base_url: str, allow_code: bool) -> AsyncIterator[Play]:
        env = self._load(args)
        yield partial(_play, form_for(env, base_url, os.environ[GATEWAY_KEY_VARIABLE]), guard_rewards(env))

    def _load(self, args: dict[str, Any]) -> Any:
        named = {
            name: item
            for name, item in self._parameters.items()
            if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
        }
        for name in [name for name, item in named.items() if item.default is item.empty and name not in args]:
            raise UserError(
                f"""It needs the argument '{name}'. Give it with --env-args '{{"{name}": ...}}' or env.args.{name}."""
            )
        for name in args.keys() - named if len(named) == len(self._parameters) else ():
            raise UserError(
                f"It has no argument '{name}'.{did_you_mean(name, named)} It takes: {', '.join(named) or 'none'}."
            )
        env = self._load_environment(**args)
        if getattr(env, "message_type", "chat") != "chat":
            raise UserError("Its prompts are plain strings for the completions API, and only chats can be trained on.")
        return env


def _has(env: Any, name: str) -> bool:
    return getattr(env, name, None) is not None


def _task(row: dict[str, Any]) -> Task:
    if not isinstance(row["prompt"], list):
        raise UserError("Its prompts are plain strings for the completions API, and only chats can be trained on.")
    prompt = [{"role": message["role"], "content": _text(message.get("content"))} for message in row["prompt"]]
    for name, value in row.items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise UserError(
                f"Its column '{name}' cannot be stored ({error}). Only text environments are supported."
            ) from error
    content = {name: value for name, value in row.items() if name not in LABELS}
    return Task(prompt or [{"role": "user", "content": ""}], row, content)


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    if any(part.get("type") != "text" for part in content):
        raise UserError("Its prompts hold images, and only text can be trained on. Choose a text environment.")
    return "\n".join(part["text"] for part in content)


async def _play(form: Form, compares: bool, payload: str, episode_ids: list[str]) -> list[Outcome]:
    """Roll a group out, then score together those of its episodes that ended."""

    async def roll_out(episode_id: str) -> Rollout | Outcome:
        try:
            return await form.roll_out(json.loads(payload), episode_id)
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
    # The others' rewards would be relative to a group that is not the one trained on.
    failure = next((outcome for outcome in outcomes if outcome.error), None)
    return [failure] * len(outcomes) if compares and failure else outcomes


def _outcome(rollout: Rollout, score: Score, scoring: Scoring) -> Outcome:
    reward, metrics = score
    if reward is None or not math.isfinite(reward):
        return scoring.errors[0] if scoring.errors else Outcome(error=f"The reward is {reward}, not a finite number.")
    ids = [str(getattr(response, "id", "")) for response in rollout.responses]
    calls = sorted({int(name.removeprefix(CALL_PREFIX)) for name in ids if name.startswith(CALL_PREFIX)})
    finite = {
        name: float(value) for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)
    }
    return Outcome([SeatOutcome("agent", float(reward), calls, finite)])
