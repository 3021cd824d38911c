"""Where a classic release would quietly play or score an environment otherwise than its author meant."""

import asyncio
import functools
import inspect
import json
import math
from collections.abc import Callable
from typing import Any

import verifiers as vf

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.classic.rubrics import SCORING, is_overridden, rubrics_of
from skyrl_verifiers.worker.tasks import NOT_A_CHAT

BATCH_CALLS = ("run_group", "_run_group_states", "a_generate")
# Up to 0.1.7 all scoring went through these.
OLD_SCORING = ("score_rollouts", "call_reward_func")


def check_supported(env: Any) -> None:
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
    for member in getattr(env, "env_map", {}).values():
        check_supported(member)


def mend_rubrics(env: Any) -> None:
    """From 0.1.8 on. Raises TypeError if only an older release would run a rubric's own code."""
    if not hasattr(vf.Rubric, "score_group"):
        return
    for rubric in dict.fromkeys(rubrics_of(env)):
        if hasattr(rubric, "judge_prompt") and hasattr(rubric, "judge"):
            rubric.judge = _with_dict_prompt(rubric.judge)
            if "judge" in rubric.class_objects:
                rubric.class_objects["judge"] = rubric.judge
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

    async def score(state: Any) -> None:
        try:
            await rubric.score_rollout(state, **limits)
        except Exception as error:
            SCORING.get().note(error, f"{type(rubric).__name__}.score_rollout")
            state["reward"], state["metrics"] = math.nan, {}

    await asyncio.gather(*map(score, states))


def _with_dict_prompt(judge: Callable[..., Any]) -> Callable[..., Any]:
    """`JudgeRubric` shows its judge an empty question unless the last message is a dict."""
    if not inspect.iscoroutinefunction(judge) or judge.__module__.partition(".")[0] != "verifiers":
        return judge

    @functools.wraps(judge)
    async def mended(prompt: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(prompt, list):
            prompt = [item if isinstance(item, dict) else item.model_dump() for item in prompt]
        return await judge(prompt, *args, **kwargs)

    return mended


def routed(env: Any, row: dict[str, Any]) -> dict[str, Any]:
    """A row that names its member of an `EnvGroup` as releases before 0.1.14 did, in the form that later ones read."""
    key = getattr(inspect.getmodule(vf.EnvGroup), "ENV_GROUP_INFO_KEY", None)
    if not (key and isinstance(row.get("task"), str) and row["task"] in getattr(env, "env_map", {})):
        return row
    info = row.get("info") or {}
    info = json.loads(info) if isinstance(info, str) else info
    return {name: value for name, value in row.items() if name != "task"} | {"info": {key: row["task"], **info}}
