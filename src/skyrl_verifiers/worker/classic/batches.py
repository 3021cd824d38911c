"""The methods by which classic releases play and score many rollouts at once, for environments that replace one."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import verifiers as vf

from skyrl_verifiers.worker.classic.apis import HAS_STATES, Row
from skyrl_verifiers.worker.classic.rubrics import is_overridden, members_of

# Of all releases, outermost first. `evaluate` chooses its own tasks, and has no part in training under any of them.
BATCH_METHODS = (
    *("a_generate", "generate", "run_group"),
    *("_run_group_states", "run_rollouts", "run_rollout", "_run_rollout_state"),
)


@dataclass(frozen=True)
class Returned:
    """What such a method says of one rollout."""

    example_id: Any
    reward: Any
    metrics: dict[str, Any]
    completion: Any = None
    """Only if it came in a column beside the states, which may have been left in another order."""


def own_method(env: Any) -> str | None:
    """The outermost of them that the environment replaces, and that this release would call."""
    return next((name for _, name, called in _replaced(env) if called), None)


def skipped_method(env: Any) -> str | None:
    """One that it replaces in vain. If it also replaces one that is called, it was written for several releases."""
    skipped = (f"{type(member).__name__}.{name}" for member, name, _ in _replaced(env))
    return None if own_method(env) else next(skipped, None)


async def call_batch(env: Any, method: str, rows: list[Row], client: Any, model: str) -> list[Returned]:
    """Call `method`, or the public method that leads to it, as the release itself does."""
    args = copy.deepcopy(env.sampling_args)
    if HAS_STATES and method != "generate":
        limits = [nullcontext(), nullcontext()] if _takes_semaphores() else []
        return _read(await env.run_group(rows, client, model, args, *limits))
    if HAS_STATES:
        return _read(await env.generate(rows, client=client, model=model, sampling_args=args))
    from datasets import Dataset

    generate, options = env.generate if method == "generate" else env.a_generate, {}
    if method.startswith("run_") and "interleave_scoring" in inspect.signature(vf.Environment.a_generate).parameters:
        options["interleave_scoring"] = False  # Only then is it called.
    return _read(await generate(Dataset.from_list(rows), client=client, model=model, sampling_args=args, **options))


def _replaced(env: Any) -> Iterator[tuple[Any, str, bool]]:
    """Each member and method, and whether playing a group leads there."""
    routes_groups = "run_group" in vars(vf.EnvGroup)  # Before that, a group calls only its members' `rollout`.
    for name in BATCH_METHODS:
        for member in members_of(env):
            if is_overridden(member, name) and _takes_a_model(getattr(member, name)):
                reached = member is env or (routes_groups and name != "generate")
                yield member, name, reached and _is_called(name)


def _is_called(name: str) -> bool:
    """A `generate` that is no coroutine only starts an event loop."""
    if name == "run_rollout" and HAS_STATES:
        return _takes_semaphores()
    usual = getattr(vf.Environment, name, None)
    return name != "_run_rollout_state" and inspect.iscoroutinefunction(usual)


def _takes_semaphores() -> bool:
    return "gen_sem" in inspect.signature(vf.Environment.run_group).parameters


def _takes_a_model(method: Any) -> bool:
    """Otherwise it only happens to have the name, as `generate` might for making puzzles."""
    parameters = inspect.signature(method).parameters.values() if callable(method) else ()
    return any(item.name in ("client", "model") or item.name.endswith("args") for item in parameters)


def _read(result: Any) -> list[Returned]:
    """From a record for each rollout, or from the columns that `generate` gave up to 0.1.9."""
    if not isinstance(result, list | tuple):
        columns = dict(result)
        if "outputs" not in columns:
            return _read_columns(columns)
        result = columns["outputs"]
    return [Returned(one.get("example_id"), one.get("reward"), one.get("metrics") or {}) for one in result]


def _read_columns(columns: dict[str, Any]) -> list[Returned]:
    states, rewards, completions = (columns[name] for name in ("state", "reward", "completion"))
    if not len(states) == len(rewards) == len(completions):
        raise ValueError(f"It gave {len(states)} states, {len(rewards)} rewards and {len(completions)} completions.")
    whole = {name: values for name, values in columns["metrics"].items() if len(values) == len(states)}
    return [
        Returned(state.get("example_id"), rewards[at], {name: whole[name][at] for name in whole}, completions[at])
        for at, state in enumerate(states)
    ]
