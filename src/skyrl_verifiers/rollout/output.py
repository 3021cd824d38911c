"""Episodes as the `GeneratorOutput` that SkyRL's trainers take."""

import math
from collections import defaultdict
from statistics import mean
from typing import Any

import numpy as np
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from skyrl.train.generators.base import GeneratorOutput, TrajectoryID

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import Image, images_in
from skyrl_verifiers.rollout.scores import rollout_metrics
from skyrl_verifiers.types import Episode, Row, Trajectory, TurnReward

FAILED = "error"
"""The stop reason of a failed episode's row."""
ROUTES = "rollout_expert_indices"
FORKED = "does not only add to its history, since the environment or the chat template rewrote or forked it"


def generator_output(
    episodes: list[Episode], filler_id: int, step_wise: bool, mask_truncated: bool, top_k: int | None = None
) -> GeneratorOutput:
    """Rows in the order of the episodes. `agents` is ours, and names each row's agent. So are `turn_rewards`, and
    `step_extras`, by which those exceed the row's reward.

    SkyRL needs a row for every episode. A failed one gets a masked token and its group's mean reward, which leaves
    the group's baseline where it was. With `top_k`, each row has the sampler's support.
    """
    filler = Row([filler_id], [filler_id], [0], [0.0])
    stand_ins = _stand_in_rewards(episodes)
    apart = _sources_with_steps_apart(episodes)
    output: dict[str, Any] = defaultdict(list)
    every_row: list[Row] = []
    for episode, names in zip(episodes, trajectory_ids(episodes), strict=True):
        if not step_wise:
            require_one_row(episode)
        failed = Trajectory("", stand_ins[episode.group], [], FAILED, 0, 0, {}, [])
        for name, trajectory in zip(names, episode.trajectories or [failed], strict=True):
            rows = trajectory.rows or [filler]
            every_row += rows
            masked = mask_truncated and trajectory.stop_reason != "stop"
            extra = _steps_sum(trajectory) if episode.data_source in apart or _differs_from_steps(trajectory) else 0.0
            for row, turn_rewards in zip(rows, _turn_rewards(trajectory, extra, len(rows)), strict=True):
                output["prompt_token_ids"].append(row.prompt_ids)
                output["response_ids"].append(row.response_ids)
                output["loss_masks"].append([0] * len(row.loss_mask) if masked else row.loss_mask)
                output["rollout_logprobs"].append(row.logprobs)
                # On every row, not only the last: SkyRL's zero-variance filter compares rows.
                output["rewards"].append(trajectory.reward)
                output["stop_reasons"].append(trajectory.stop_reason)
                output["trajectory_ids"].append(name)
                output["is_last_step"].append(row is rows[-1])
                output["agents"].append(trajectory.agent)
                output["turn_rewards"].append(turn_rewards)
                output["step_extras"].append(extra)
    if some := next((row.routes for row in every_row if row.routes), None):
        # A row that is not trained needs routes too, and any will do.
        output[ROUTES] = [np.concatenate(row.routes or [some[0][:1]]) for row in every_row]
    if top_k:
        known = (support for row in every_row for support in row.supports.values())
        like = next(known, CompactSampleSupport.empty(0, top_k))
        output["rollout_sample_support"] = [_support_of(row, like) for row in every_row]
    return {
        **output,
        "is_last_step": output["is_last_step"] if step_wise else None,
        "rollout_metrics": rollout_metrics(episodes),
    }


def trajectory_ids(episodes: list[Episode]) -> list[list[TrajectoryID]]:
    """For each episode, an id for each of its agents, or one if it failed. Later agents count on from the samples."""
    stride = max(episode.sample for episode in episodes) + 1
    return [
        [
            TrajectoryID(episode.group, episode.sample + index * stride)
            for index in range(len(episode.trajectories) or 1)
        ]
        for episode in episodes
    ]


def images_of_rows(output: GeneratorOutput) -> list[list[Image]]:
    rows = zip(output["prompt_token_ids"], output["response_ids"], strict=True)
    return [images_in(prompt + response) for prompt, response in rows]


def lend_routes(outputs: list[GeneratorOutput]) -> None:
    """SkyRL joins outputs only if all have routes or none has, and one whose episodes all failed has none."""
    if some := next((output[ROUTES] for output in outputs if output.get(ROUTES)), None):
        for output in outputs:
            output[ROUTES] = output.get(ROUTES) or [some[0][:1]] * len(output["response_ids"])


def _support_of(row: Row, like: CompactSampleSupport) -> CompactSampleSupport:
    """A token that was not sampled has an empty one."""
    blocks, end = list[CompactSampleSupport](), 0
    for start, support in row.supports.items():
        blocks += like.empty_like(start - end), support
        end = start + len(support)
    return CompactSampleSupport.concat([*blocks, like.empty_like(len(row.response_ids) - end)])


def _steps_sum(trajectory: Trajectory) -> float:
    return math.fsum(turn.reward for turn in trajectory.turn_rewards)


def _differs_from_steps(trajectory: Trajectory) -> bool:
    same = math.isclose(_steps_sum(trajectory), trajectory.reward, rel_tol=1e-6, abs_tol=1e-6)
    return bool(trajectory.turn_rewards) and not same


def _sources_with_steps_apart(episodes: list[Episode]) -> set[str]:
    """The classic environments whose rubric does not just add up the steps' rewards.

    One episode cannot tell. If its reward met its steps' sum by chance, it would be paid less than a worse episode.
    """
    return {
        episode.data_source
        for episode in episodes
        for trajectory in episode.trajectories
        if _differs_from_steps(trajectory) and not trajectory.reward_errors
    }


def _turn_rewards(trajectory: Trajectory, extra: float, num_rows: int) -> list[list[tuple[int, float]]]:
    """For each row, places in its response and what they earned. Together they are the reward and `extra`.

    The last turn gets whatever no turn accounts for, which is all of it if the environment gives no turn rewards.
    """
    by_row: list[list[tuple[int, float]]] = [[] for _ in range(num_rows)]
    if trajectory.rows:
        end = TurnReward(num_rows - 1, len(trajectory.rows[-1].response_ids) - 1, 0.0)
        *earlier, last = trajectory.turn_rewards or [end]
        for turn in earlier:
            by_row[turn.row].append((turn.position, turn.reward))
        by_row[last.row].append((last.position, trajectory.reward + extra - sum(turn.reward for turn in earlier)))
    return by_row


def _stand_in_rewards(episodes: list[Episode]) -> dict[str, float]:
    """Each group's mean reward, or the batch's if the whole group failed. `mean` is exact for equal rewards."""
    rewards: dict[str, list[float]] = {episode.group: [] for episode in episodes}
    for episode in episodes:
        rewards[episode.group] += [trajectory.reward for trajectory in episode.trajectories]
    overall = mean([reward for group in rewards.values() for reward in group] or [0.0])
    return {group: mean(values) if values else overall for group, values in rewards.items()}


def why_several_rows(episode: Episode) -> str | None:
    if len(episode.trajectories) > 1:
        return f"has several trainable agents ({', '.join(trajectory.agent for trajectory in episode.trajectories)})"
    return FORKED if episode.trajectories and len(episode.trajectories[0].rows) > 1 else None


def require_one_row(episode: Episode) -> None:
    if cause := why_several_rows(episode):
        raise UserError(
            f"An episode of {episode.data_source} {cause}, so it needs several rows. Set "
            "generator.step_wise_trajectories=true."
        )
