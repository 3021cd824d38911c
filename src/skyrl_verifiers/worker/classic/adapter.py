"""Export and play the tasks of a classic Verifiers environment."""

import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from skyrl_verifiers.errors import UserError, did_you_mean
from skyrl_verifiers.worker.adapter import Play, TaskStream, split_argument
from skyrl_verifiers.worker.classic.drift import check_supported, mend_rubrics
from skyrl_verifiers.worker.classic.forms import form_for
from skyrl_verifiers.worker.classic.groups import GroupPlayer
from skyrl_verifiers.worker.classic.lifecycle import managed
from skyrl_verifiers.worker.classic.rubrics import guard_rewards
from skyrl_verifiers.worker.classic.tools import watch_tools
from skyrl_verifiers.worker.tasks import classic_task
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE

# Through these, in one release or another, an environment can show the model more than a task's prompt.
TURN_METHODS = frozenset(
    {"init_state", "setup_state", "get_prompt_messages", "get_model_response", "env_response", "is_completed"}
    | {"rollout", "run_rollout", "run_group", "_run_rollout_state", "_run_group_states"}
)


class ClassicAdapter:
    def __init__(self, load_environment: Callable[..., Any]) -> None:
        self._load_environment = load_environment
        self._parameters = inspect.signature(load_environment).parameters
        self._env: Any = None

    def describe(self) -> dict[str, Any]:
        return {"api": "classic", "split": split_argument(dict(self._parameters))}

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> TaskStream:
        env = self._load(args)
        # `get_eval_dataset` would answer with the training set if there were no other.
        sources = {"train": "dataset", "eval": "eval_dataset"}
        parts = [part for part, name in sources.items() if _has(env, name) or _has(env, f"{name}_source")]
        part = next((part for part in wanted if part in parts), None)
        rows = [] if part is None else env.get_dataset() if part == "train" else env.get_eval_dataset()
        return TaskStream(map(classic_task, rows), part, parts, single_turn=is_single_turn(env))

    @asynccontextmanager
    async def serving(
        self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int = 0
    ) -> AsyncIterator[Play]:
        env = self._load(args)
        compares = guard_rewards(env)
        mend_rubrics(env)
        watch_tools(env)
        async with form_for(env, base_url, os.environ[GATEWAY_KEY_VARIABLE]) as form, managed(env):
            yield GroupPlayer(env, form, compares, retries).play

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
