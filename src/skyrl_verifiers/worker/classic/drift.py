"""Where a classic release would quietly play or score an environment otherwise than its author meant."""

import asyncio
import functools
import inspect
import json
from typing import Any

import verifiers as vf

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.classic.rubrics import is_overridden, require_finite, rubrics_of
from skyrl_verifiers.worker.classic.scoring import SCORING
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

    async def score(state: Any) -> None:
        await rubric.score_rollout(state, **limits)
        require_finite(scorer, state["reward"])

    async def score_or_fail(state: Any) -> None:
        """No release scores an error that comes out of this method."""
        scoring = SCORING.get().of(state)
        await scoring.run(scorer, functools.partial(score, state))
        if any(card.failure for card in scoring.cards):
            state["reward"], state["metrics"] = 0.0, {}  # For the rubrics round this one to add up.

    await asyncio.gather(*map(score_or_fail, states))


def routed(env: Any, row: dict[str, Any]) -> dict[str, Any]:
    """A row that names its member of an `EnvGroup` as releases before 0.1.14 did, in the form that later ones read."""
    key = getattr(inspect.getmodule(vf.EnvGroup), "ENV_GROUP_INFO_KEY", None)
    if not (key and isinstance(row.get("task"), str) and row["task"] in getattr(env, "env_map", {})):
        return row
    info = row.get("info") or {}
    info = json.loads(info) if isinstance(info, str) else info
    return {name: value for name, value in row.items() if name != "task"} | {"info": {key: row["task"], **info}}
