"""Export and play the tasks of a classic Verifiers environment."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Play, TaskStream, refuse_unknown, split_argument
from skyrl_verifiers.worker.classic.apis import PromptApi, StateApi
from skyrl_verifiers.worker.classic.client import gateway_client
from skyrl_verifiers.worker.classic.groups import GroupPlayer
from skyrl_verifiers.worker.classic.lifecycle import managed
from skyrl_verifiers.worker.classic.rubrics import guard_rewards, is_overridden, keep_own_scoring, members_of
from skyrl_verifiers.worker.classic.tools import watch_tools
from skyrl_verifiers.worker.tasks import NOT_A_CHAT, classic_task

BATCH_CALLS = ("run_group", "_run_group_states", "a_generate")
# Through these, in one release or another, an environment can show the model more than a task's prompt.
TURN_METHODS = frozenset(
    {"init_state", "setup_state", "get_prompt_messages", "get_model_response", "env_response", "is_completed"}
    | {"rollout", "run_rollout", "run_group", "_run_rollout_state", "_run_group_states"}
)


class ClassicAdapter:
    api = "classic"

    def __init__(self, load_environment: Callable[..., Any]) -> None:
        self._load_environment = load_environment
        self._parameters = inspect.signature(load_environment).parameters
        self._env: Any = None
        self.split = split_argument(dict(self._parameters))

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> TaskStream:
        env = self._load(args)
        # `get_eval_dataset` would answer with the training set if there were no other.
        sources = {"train": "dataset", "eval": "eval_dataset"}
        parts = [part for part, name in sources.items() if _has(env, name) or _has(env, f"{name}_source")]
        part = next((part for part in wanted if part in parts), None)
        rows = [] if part is None else env.get_dataset() if part == "train" else env.get_eval_dataset()
        return TaskStream(map(classic_task, rows), part, parts, single_turn=is_single_turn(env))

    @asynccontextmanager
    async def serving(self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int) -> AsyncIterator[Play]:
        env = self._load(args)
        compares = guard_rewards(env)
        keep_own_scoring(env)
        watch_tools(env)
        async with gateway_client(base_url) as client, managed(env):
            api = StateApi(env, client) if hasattr(env, "run_group") else PromptApi(env, client)
            yield GroupPlayer(env, api, compares, retries).play

    def _load(self, args: dict[str, Any]) -> Any:
        """A worker is only ever given one set of arguments."""
        if self._env is None:
            self._check(args)
            self._env = self._load_environment(**args)
            for member in members_of(self._env):
                _check_supported(member)
        return self._env

    def _check(self, args: dict[str, Any]) -> None:
        parameters = self._parameters.values()
        named = {item.name: item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
        if missing := [name for name, item in named.items() if item.default is item.empty and name not in args]:
            name = missing[0]
            raise UserError(
                f"""It needs the argument '{name}'. Give it with --env-args '{{"{name}": ...}}' or env.args.{name}."""
            )
        if len(named) == len(parameters):
            refuse_unknown(args, list(named))


def _check_supported(env: Any) -> None:
    if getattr(env, "message_type", "chat") != "chat":
        raise UserError(NOT_A_CHAT)
    # These are scored where we do not look, and would get the reward of an empty rubric.
    if any(kind.__module__.startswith("verifiers.v1") for kind in type(env).__mro__):
        raise UserError(
            "It is written for the old v1 API of verifiers 0.1.14, which cannot be trained on. Use a version of it "
            "for the classic API or for verifiers 0.4.0, or an argument such as v1=false if it has one."
        )
    if replaced := [name for name in BATCH_CALLS if is_overridden(env, name)]:
        raise UserError(
            f"It replaces Verifiers' `{replaced[0]}`, but episodes are played through `rollout` and scored through the "
            "rubric, so its rewards could be wrong. Move that code into one of those."
        )


def is_single_turn(env: Any) -> bool:
    """True for a `SingleTurnEnv`, also of a subclass, that takes its turn as Verifiers wrote it."""
    classes = type(env).__mro__
    base = next((one for one in reversed(classes) if one.__name__ == "SingleTurnEnv"), None)
    if base is None:
        return False
    added = [item for one in classes if one not in base.__mro__ for item in vars(one).items()]
    # `@vf.setup` marks a method of any name.
    sets_up = any(inspect.isfunction(value) and getattr(value, "setup", False) for _, value in added)
    return not sets_up and TURN_METHODS.isdisjoint([*dict(added), *vars(env)])


def _has(env: Any, name: str) -> bool:
    return getattr(env, name, None) is not None
