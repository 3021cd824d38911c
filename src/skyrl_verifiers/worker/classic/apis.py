"""The ways in which classic releases roll an episode out and score a group.

Their batch calls differ in every few releases, reorder results, validate `answer` as text, and lose a whole group to
one exception. The two steps beneath those calls have had only two shapes, and let each episode name its own model.
"""

import copy
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import openai
import verifiers as vf

from skyrl_verifiers.worker.classic.messages import offer_dicts, with_dicts
from skyrl_verifiers.worker.classic.rubrics import members_of
from skyrl_verifiers.worker.wire import OUT_OF_TOKENS

COPIES = "skyvf_copied_rewards"
HAS_STATES = hasattr(getattr(vf, "Environment", None), "run_group")

Row = dict[str, Any]


@dataclass(frozen=True)
class RubricScore:
    reward: float
    metrics: dict[str, float]
    steps: Sequence[float | None] = ()
    """The reward of each response, where the environment gave one."""


@dataclass(frozen=True)
class Rollout:
    row: Row
    state: Any
    responses: list[Any]
    completion: Any = None


def _call(function: Callable[..., Any], **offered: Any) -> Any:
    """Call with those of the arguments that this release names."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in names})


def _is_bad_tool_call(error: Any) -> bool:
    """That is the policy's mistake, and is scored. But a dead sandbox is reported as a tool's error too."""
    if not isinstance(error, getattr(vf, "ToolError", ())):
        return False
    cause = getattr(error, "__cause__", None)
    return not isinstance(cause, vf.Error) or _is_bad_tool_call(cause)


class StateApi:
    """0.1.8 and later: a rollout takes a row and returns a state, into which the rubric writes."""

    def __init__(self, env: Any, client: Any) -> None:
        self._env, self.client = env, client
        _note_copied_rewards()
        for member in members_of(env):
            if hasattr(member, "env_response"):
                member.env_response = with_dicts(member.env_response)

    async def roll_out(self, row: Row, model: str) -> Rollout:
        row = self.routed(row)
        return await self.ended(self._env.rollout(row, self.client, model, copy.deepcopy(self._env.sampling_args)), row)

    async def ended(self, rolling: Awaitable[Any], row: Row) -> Rollout:
        state = await rolling
        error = state.get("error")
        if error is not None and not _is_bad_tool_call(error):
            raise error if isinstance(error, Exception) else RuntimeError(error)
        offer_dicts(state)
        return Rollout(row, state, [step["response"] for step in state["trajectory"]], state.get("completion"))

    def as_returned(self, rollout: Rollout) -> Any:
        return rollout.state

    def routed(self, row: Row) -> Row:
        """A row that names its member of an `EnvGroup` as releases before 0.1.14 did, as later ones read it."""
        key = getattr(inspect.getmodule(vf.EnvGroup), "ENV_GROUP_INFO_KEY", None)
        if not (key and isinstance(row.get("task"), str) and row["task"] in getattr(self._env, "env_map", {})):
            return row
        info = {key: row["task"], **_info(row)}
        return {name: value for name, value in row.items() if name != "task"} | {"info": info}

    async def score(self, rollouts: list[Rollout]) -> list[RubricScore]:
        states = [rollout.state for rollout in rollouts]
        await _call(self._env.rubric.score_group, states=states, score_sem=nullcontext())
        return [RubricScore(state["reward"], state["metrics"] or {}, step_rewards(state)) for state in states]


class PromptApi:
    """Up to 0.1.7: a rollout takes the parts of a row, and returns a completion and a state."""

    _latest: ContextVar[list[Any]] = ContextVar("latest")

    def __init__(self, env: Any, client: Any) -> None:
        self._env, self.client = env, client
        for member in members_of(env):
            if hasattr(member, "is_completed"):
                member.is_completed = self._watching(member.is_completed)

    def _watching(self, is_completed: Callable[..., Any]) -> Callable[..., Any]:
        """The oldest releases raise when the context is full. This keeps what is needed to score the episode anyway."""

        async def watched(messages: Any, state: Any, **kwargs: Any) -> Any:
            self._latest.get([])[:] = messages, state
            done = is_completed(messages, state, **kwargs)
            return await done if inspect.isawaitable(done) else done

        return watched

    async def roll_out(self, row: Row, model: str) -> Rollout:
        info = _info(row)
        if getattr(self._env, "oai_tools", None):
            info.setdefault("oai_tools", self._env.oai_tools)
        row = {"answer": "", "task": "default", "example_id": 0, **row, "info": info}

        async def rolling() -> Any:
            (result,) = await _call(
                self._env.run_rollouts,
                client=self.client,
                model=model,
                sampling_args=copy.deepcopy(self._env.sampling_args),
                use_tqdm=False,
                **_columns([row]),
            )
            return result

        return await self.ended(rolling(), row)

    async def ended(self, rolling: Awaitable[Any], row: Row) -> Rollout:
        """`row` is empty if the environment's own code began the rollout."""
        self._latest.set(latest := list[Any]())
        try:
            completion, state = await rolling
        except openai.BadRequestError as error:
            if error.code != OUT_OF_TOKENS or not latest:
                raise
            completion, state = latest[0][len((row or latest[1])["prompt"]) :], latest[1]
        return Rollout(row, state, state.get("responses", []), completion)

    def as_returned(self, rollout: Rollout) -> Any:
        return rollout.completion, rollout.state

    def routed(self, row: Row) -> Row:
        return row

    async def score(self, rollouts: list[Rollout]) -> list[RubricScore]:
        rubric = self._env.rubric
        columns = _columns([rollout.row for rollout in rollouts])
        if "example_ids" not in inspect.signature(rubric.score_rollouts).parameters:
            del columns["example_ids"]
        scores = await rubric.score_rollouts(
            completions=[rollout.completion for rollout in rollouts],
            states=[rollout.state for rollout in rollouts],
            **columns,
        )
        return [
            RubricScore(reward, {name: values[index] for name, values in scores.metrics.items()})
            for index, reward in enumerate(scores.reward)
        ]


def _columns(rows: list[Row]) -> dict[str, list[Any]]:
    return {f"{name}s": [row[name] for row in rows] for name in ("prompt", "answer", "task", "info", "example_id")}


def _info(row: Row) -> dict[str, Any]:
    info = row.get("info") or {}
    return json.loads(info) if isinstance(info, str) else info


def _note_copied_rewards() -> None:
    """A rubric copies the episode's reward onto each step that has none. Those copies are no rewards of the steps."""
    score_group = vf.Rubric.score_group

    @functools.wraps(score_group)
    async def noting(rubric: Any, states: list[Any], *args: Any, **kwargs: Any) -> None:
        await score_group(rubric, states, *args, **kwargs)
        for state in states:
            state.setdefault(COPIES, []).append(state["reward"])

    vf.Rubric.score_group = noting


def step_rewards(state: Any) -> list[float | None]:
    """For each step of a scored episode, what the environment or a reward function gave it."""
    copies = state.get(COPIES, ())
    given = (step.get("reward") for step in state.get("trajectory", ()))
    # A copy is the very object that the rubric summed, so a step's own reward of the same value is kept.
    return [None if reward is None or any(reward is copy for copy in copies) else float(reward) for reward in given]
