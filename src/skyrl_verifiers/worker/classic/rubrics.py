"""Guard each reward function. An error that the reply provoked scores 0, as in Verifiers; a failure is no reward."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, get_origin

import verifiers as vf

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.classic.scoring import cards_of, hear_swallowed_failures, run_scorer
from skyrl_verifiers.worker.outages import is_machinery
from skyrl_verifiers.worker.scoring import SCORECARDS, ScorerFailed

GROUP_PARAMETERS = frozenset({"states", "prompts", "completions", "answers", "tasks", "infos"})
# Up to 0.1.7 all scoring went through these.
OLD_SCORING = ("score_rollouts", "call_reward_func")


def guard_rewards(env: Any) -> bool:
    """True if any function or rubric scores a whole group."""
    hear_swallowed_failures()
    compares = False
    for rubric in rubrics_of(env):
        compares |= is_overridden(rubric, "score_group") or is_overridden(rubric, "score_rollouts")
        functions, weights = _functions(rubric)
        for index, (function, weight) in enumerate(zip(functions, weights, strict=False)):
            compares |= bool(weight) and _scores_a_group(function)
            functions[index] = _guarded(function, only_a_metric=not weight)
    return compares


def keep_own_scoring(env: Any) -> None:
    """From 0.1.8 on. Raises TypeError if only an older release would run a rubric's own code."""
    if not hasattr(vf.Rubric, "score_group"):
        return
    for rubric in dict.fromkeys(rubrics_of(env)):
        if is_overridden(rubric, "score_group"):
            continue
        skipped = [name for name in OLD_SCORING if is_overridden(rubric, name)]
        if is_overridden(rubric, "score_rollout"):
            if "completion" in inspect.signature(rubric.score_rollout).parameters:
                skipped.append("score_rollout")
            rubric.score_group = functools.partial(_score_each, rubric)
        if skipped:
            raise TypeError(f"this release never calls {type(rubric).__name__}.{skipped[0]}")


async def _score_each(rubric: Any, states: list[Any], **limits: Any) -> None:
    """Verifiers' `score_group` does not call a rubric's own `score_rollout`."""
    scorer = f"rubric {type(rubric).__name__}"

    async def score(state: Any) -> Any:
        await rubric.score_rollout(state, **limits)
        require_finite(scorer, state["reward"])
        return state["reward"]

    async def score_or_fail(state: Any) -> None:
        """No release scores an error that comes out of this method."""
        await run_scorer(scorer, functools.partial(score, state), cards := cards_of(state), pays=_pays)
        if any(card.failure for card in cards):
            state["reward"], state["metrics"] = 0.0, {}  # For the rubrics round this one to add up.

    await asyncio.gather(*map(score_or_fail, states))


def gives_rewards(env: Any) -> bool:
    """False if its rubrics hold only metrics."""
    return any(
        any(_functions(rubric)[1]) or is_overridden(rubric, "score_group") or is_overridden(rubric, "score_rollout")
        for rubric in rubrics_of(env)
    )


def rubrics_of(holder: Any) -> Iterator[Any]:
    """Rubrics nest, and so do environments."""
    for rubric in filter(None, [getattr(holder, "rubric", None), *getattr(holder, "rubrics", ())]):
        yield rubric
        yield from rubrics_of(rubric)
    for env in getattr(holder, "env_map", {}).values():
        yield from rubrics_of(env)


def members_of(env: Any) -> list[Any]:
    """The environment, and those in it if it is a group."""
    inner = (member for child in getattr(env, "env_map", {}).values() for member in members_of(child))
    return list({id(member): member for member in (env, *inner)}.values())


def is_overridden(holder: Any, name: str) -> bool:
    """Whether a method is the environment's own, and not that of Verifiers."""
    method = getattr(holder, name, None)
    return method is not None and getattr(method, "__module__", "").partition(".")[0] != "verifiers"


def is_finite(reward: Any) -> bool:
    return reward is not None and math.isfinite(reward)


def require_finite(scorer: str, *rewards: Any) -> None:
    for reward in rewards:
        if not is_finite(reward):
            raise ScorerFailed(f"The reward {scorer} gave {reward}, not a finite number.")


def _functions(rubric: Any) -> tuple[list[Callable[..., Any]], list[float]]:
    functions = getattr(rubric, "funcs", None) or getattr(rubric, "reward_funcs", [])
    return functions, getattr(rubric, "weights", None) or getattr(rubric, "reward_weights", [])


def _scores_a_group(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    returns = signature.return_annotation
    return bool(GROUP_PARAMETERS & signature.parameters.keys()) or list in (returns, get_origin(returns))


def _guarded(function: Callable[..., Any], only_a_metric: bool) -> Callable[..., Any]:
    # Rubrics may share a list of functions, or one function under different weights.
    function = getattr(function, "skyvf_unguarded", function)
    for_group, signature = _scores_a_group(function), inspect.signature(function)
    parameters = list(signature.parameters.values())
    takes_state = any(item.name == "state" or item.kind == item.VAR_KEYWORD for item in parameters)

    async def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = function(*args, **kwargs)
            result = await result if inspect.isawaitable(result) else result
        except SystemExit as error:  # From a reply that was run as code. It would end the worker.
            raise RuntimeError(describe(error)) from None
        result = list(result) if for_group or isinstance(result, list) else float(result)
        if not only_a_metric:
            require_finite(f"function '{guarded.__name__}'", *_listed(result))
        return result

    @functools.wraps(function)
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        state = kwargs.get("state") if takes_state else kwargs.pop("state", None)
        if (all_cards := SCORECARDS.get(None)) is None:  # The environment calls it from a thread of its own.
            return await call(args, kwargs)
        name, cards = guarded.__name__, cards_of(state)
        void = {name} if only_a_metric else set()
        try:
            scoring = functools.partial(call, args, kwargs)
            result = await run_scorer(f"function '{name}'", scoring, cards, is_machinery, _pays)
        except Exception as error:
            for card in cards:
                card.reward_errors[name] = describe(error)
                card.void_metrics |= void
            raise  # The release now scores it in its own way.
        if all(map(is_finite, _listed(result))):
            return result
        # The episode has failed, or a metric does not apply to it. Even at weight 0, a NaN would spoil the sum.
        for card in cards:
            card.void_metrics |= void
        return [0.0] * len(all_cards) if for_group else 0.0

    if not takes_state:  # The state tells which episode a call is for.
        state = inspect.Parameter("state", inspect.Parameter.KEYWORD_ONLY, default=None)
        guarded.__signature__ = signature.replace(parameters=[*parameters, state])  # type: ignore[attr-defined]
    guarded.skyvf_unguarded = function  # type: ignore[attr-defined]
    return guarded


def _pays(result: Any) -> bool:
    return any(is_finite(reward) and reward > 0 for reward in _listed(result))


def _listed(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]
