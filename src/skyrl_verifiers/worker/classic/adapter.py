"""Export and play the tasks of a classic Verifiers environment."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import Play, TaskStream, refuse_unknown, split_argument
from skyrl_verifiers.worker.classic.apis import HAS_STATES, PromptApi, StateApi
from skyrl_verifiers.worker.classic.batches import BATCH_METHODS, own_method, skipped_method
from skyrl_verifiers.worker.classic.client import gateway_client, keeps_text_as_messages
from skyrl_verifiers.worker.classic.groups import GroupPlayer
from skyrl_verifiers.worker.classic.lifecycle import managed
from skyrl_verifiers.worker.classic.own_groups import OwnGroupPlayer
from skyrl_verifiers.worker.classic.rubrics import guard_rewards, keep_own_scoring, members_of
from skyrl_verifiers.worker.classic.tools import watch_tools
from skyrl_verifiers.worker.tasks import classic_task
from skyrl_verifiers.worker.wire import TrialResult

# Through these, in one release or another, an environment can show the model more than a task's prompt.
TURN_METHODS = frozenset(
    {"init_state", "setup_state", "get_prompt_messages", "get_model_response", "env_response", "is_completed"}
    | {"rollout", *BATCH_METHODS}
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
        plain = _is_plain(env)
        return TaskStream((classic_task(row, plain) for row in rows), part, parts, single_turn=is_single_turn(env))

    def prepare(self, args: dict[str, Any]) -> None:
        self._load(args)

    @asynccontextmanager
    async def serving(self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int) -> AsyncIterator[Play]:
        env = self._load(args)
        compares = guard_rewards(env)
        keep_own_scoring(env)
        watch_tools(env)
        async with gateway_client(base_url, _is_plain(env)) as client, managed(env):
            api = StateApi(env, client) if HAS_STATES else PromptApi(env, client)
            if method := own_method(env):
                yield OwnGroupPlayer(env, api, method, retries).play
            else:
                yield GroupPlayer(env, api, compares, retries).play

    def misfit(self) -> TrialResult:
        """A sign that it was written for another release, although it plays under this one without an error."""
        gets_lists = _is_plain(self._env) and keeps_text_as_messages()
        if skipped := skipped_method(self._env):
            problem = f"This release does not call {skipped} to play a group, so that code has no part in the rewards."
            return TrialResult(problem, tolerable=True, misfits=1 + gets_lists)
        if gets_lists:
            # A test such as `answer in completion` would raise nothing, and never hold.
            problem = "It uses the completions API, and only earlier releases give its replies to it as strings."
            return TrialResult(problem, tolerable=True, worked_around=True)
        return TrialResult()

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
    # These are scored where we do not look, and would get the reward of an empty rubric.
    if any(kind.__module__.startswith("verifiers.v1") for kind in type(env).__mro__):
        raise UserError(
            "It is written for the old v1 API of verifiers 0.1.14, which cannot be trained on. Use a version of it "
            "for the classic API or for verifiers 0.4.0, or an argument such as v1=false if it has one."
        )


def _is_plain(env: Any) -> bool:
    """Whether it uses the completions API. A group says that it chats, whatever its members do."""
    players = (member for member in members_of(env) if not hasattr(member, "env_map"))
    kinds = {getattr(member, "message_type", "chat") for member in players}
    if len(kinds) > 1:
        raise UserError("Some of its members chat, and some use the completions API. List them apart, in env.mix.")
    return kinds == {"completion"}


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
