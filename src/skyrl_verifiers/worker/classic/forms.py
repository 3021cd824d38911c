"""The ways in which classic releases roll an episode out and score a group.

Their batch calls differ in every few releases, reorder results, validate `answer` as text, and lose a whole group to
one exception. The two steps beneath those calls have had only two shapes, and let each episode name its own model.
"""

import copy
import inspect
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import openai
import verifiers as vf

from skyrl_verifiers.worker.classic.client import MendingClient
from skyrl_verifiers.worker.classic.messages import offer_dicts, with_dicts
from skyrl_verifiers.worker.classic.rubrics import members_of
from skyrl_verifiers.worker.classic.steps import note_copied_rewards, step_rewards
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, OUT_OF_TOKENS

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


class Form(Protocol):
    async def roll_out(self, row: Row, model: str) -> Rollout: ...

    async def score(self, rollouts: list[Rollout]) -> list[RubricScore]: ...


@asynccontextmanager
async def form_for(env: Any, base_url: str, secret: str) -> AsyncIterator[Form]:
    async with _http_client(base_url) as http:
        # The gateway has its own time-outs, and a retried call would be sampled twice.
        client = MendingClient(base_url=base_url, api_key=secret, max_retries=0, timeout=None, http_client=http)
        yield StateForm(env, _wrapped(client, base_url)) if hasattr(env, "run_group") else PromptForm(env, client)


def _http_client(base_url: str) -> AbstractAsyncContextManager[Any]:
    try:
        from skyrl_verifiers.worker.classic.transport import http_client
    except ImportError:  # Not every release depends on both of the libraries that it needs.
        return nullcontext()
    return http_client(base_url)


def _wrapped(client: openai.AsyncOpenAI, base_url: str) -> Any:
    """Later releases take a client of their own."""
    try:
        from verifiers.clients import OpenAIChatCompletionsClient
    except ImportError:
        return client

    class GatewayClient(OpenAIChatCompletionsClient):
        def setup_client(self, config: Any) -> openai.AsyncOpenAI:
            return client

    # An environment may build more clients from this. Left out, these would point at Prime's service with ten retries.
    config = vf.ClientConfig(api_base_url=base_url, api_key_var=GATEWAY_KEY_VARIABLE, max_retries=0, timeout=10.0**6)
    return GatewayClient(config)


def _call(function: Callable[..., Any], **offered: Any) -> Any:
    """Call with those of the arguments that this release names."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in names})


def _is_bad_tool_call(error: Any) -> bool:
    """That is the policy's mistake, and is scored. But a dead sandbox is reported as a tool's error too."""
    tool_error = getattr(vf, "ToolError", ())
    if not isinstance(error, tool_error):
        return False
    cause = getattr(error, "__cause__", None)
    return not isinstance(cause, vf.Error) or _is_bad_tool_call(cause)


class StateForm:
    """0.1.8 and later: a rollout takes a row and returns a state, into which the rubric writes."""

    def __init__(self, env: Any, client: Any) -> None:
        self._env, self._client = env, client
        note_copied_rewards()
        for member in members_of(env):
            if hasattr(member, "env_response"):
                member.env_response = with_dicts(member.env_response)

    async def roll_out(self, row: Row, model: str) -> Rollout:
        state = await self._env.rollout(row, self._client, model, copy.deepcopy(self._env.sampling_args))
        error = state.get("error")
        if error is not None and not _is_bad_tool_call(error):
            raise error if isinstance(error, Exception) else RuntimeError(error)
        offer_dicts(state)
        return Rollout(row, state, [step["response"] for step in state["trajectory"]])

    async def score(self, rollouts: list[Rollout]) -> list[RubricScore]:
        states = [rollout.state for rollout in rollouts]
        await _call(self._env.rubric.score_group, states=states, score_sem=nullcontext())
        return [RubricScore(state["reward"], state["metrics"] or {}, step_rewards(state)) for state in states]


class PromptForm:
    """Up to 0.1.7: a rollout takes the parts of a row, and returns a completion and a state."""

    _latest: ContextVar[list[Any]] = ContextVar("latest")

    def __init__(self, env: Any, client: Any) -> None:
        self._env, self._client = env, client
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
        info = row.get("info") or {}
        info = json.loads(info) if isinstance(info, str) else info
        if getattr(self._env, "oai_tools", None):
            info.setdefault("oai_tools", self._env.oai_tools)
        row = {"answer": "", "task": "default", "example_id": 0, **row, "info": info}
        self._latest.set(latest := list[Any]())
        try:
            ((completion, state),) = await _call(
                self._env.run_rollouts,
                client=self._client,
                model=model,
                sampling_args=copy.deepcopy(self._env.sampling_args),
                use_tqdm=False,
                **_columns([row]),
            )
        except openai.BadRequestError as error:
            if error.code != OUT_OF_TOKENS or not latest:
                raise
            completion, state = latest[0][len(row["prompt"]) :], latest[1]
        return Rollout(row, state, state.get("responses", []), completion)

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
