"""The rewards that an environment sets on the steps of a trajectory, from 0.1.8 on."""

import functools
from typing import Any

import verifiers as vf

COPIES = "skyvf_copied_rewards"


def note_copied_rewards() -> None:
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
