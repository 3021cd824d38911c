"""From rewards to advantages, over the tokens that were sampled and no others."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, stdev

import torch
from skyrl.backends.skyrl_train.utils.ppo_utils import compute_advantages_and_returns, masked_whiten
from skyrl.train.config import AlgorithmConfig
from skyrl.train.generators.base import GeneratorOutput
from torch import Tensor

from skyrl_verifiers.config.methods import TURN_ESTIMATORS, AdvantageOptions

TOKEN_ESTIMATORS = ("gae", "reinforce++", *TURN_ESTIMATORS)
"""Those that read where in its row a reward lies."""
EPSILON = 1e-6
ASYMMETRIC_BOUNDS = (-1.0, 3.0)


def normalised(rewards: Sequence[float], method: str) -> tuple[list[float], float]:
    """One group's rewards by RAGEN's rules, and the factor by which their differences grew."""
    if method == "identity":
        return list(rewards), 1.0
    mean, deviation = fmean(rewards), stdev(rewards) if len(rewards) > 1 else 0.0
    scale = 1.0 if method == "mean" else 1 / (deviation + EPSILON) if deviation > EPSILON else 0.0
    scaled = [(reward - mean) * scale for reward in rewards]
    low, high = ASYMMETRIC_BOUNDS
    return [min(max(reward, low), high) for reward in scaled] if method == "asym_clip" else scaled, scale


def token_rewards(
    output: GeneratorOutput, scores: list[float], sources: dict[str, str], options: AdvantageOptions, by_turn: bool
) -> list[list[float]]:
    """Each row's reward for each token. `scores` are the rows' raw rewards, and `sources` each group's environment."""
    if by_turn and (extras := output.get("step_extras")):
        scores = [score + extra for score, extra in zip(scores, extras, strict=True)]
    # An agent's part in an episode counts once, however many rows it has.
    parts = [(name.instance_id, name.repetition_id) for name in output["trajectory_ids"]]
    groups: dict[Hashable, dict[tuple[str, int], float]] = defaultdict(dict)
    for part, agent, score in zip(parts, output["agents"], scores, strict=True):
        peers = {"task": (part[0], agent), "environment": (sources[part[0]], agent), "batch": None}[options.grouping]
        groups[peers][part] = score
    results: dict[tuple[str, int], tuple[float, float]] = {}
    for members in groups.values():
        totals, scale = normalised(list(members.values()), options.normalization)
        results |= {part: (total, scale) for part, total in zip(members, totals, strict=True)}
    rows = []
    for part, response, turns in zip(parts, output["response_ids"], output["turn_rewards"], strict=True):
        (total, scale), row = results[part], [0.0] * len(response)
        for position, reward in turns[:-1] if by_turn else ():
            row[position] += reward * scale
        row[-1] += total - sum(row)
        rows.append(row)
    return rows


def over_sampled_tokens(
    rewards: Tensor, values: Tensor | None, mask: Tensor, algorithm: AlgorithmConfig, whiten: bool
) -> tuple[Tensor, Tensor]:
    """The advantages and returns of SkyRL's gae or reinforce++, which alone would discount across observations."""
    mask = (mask > 0).to(rewards)
    values = torch.zeros_like(rewards) if values is None or algorithm.advantage_estimator != "gae" else values
    if mask.sum() < 2:  # SkyRL cannot whiten that.
        return (rewards - values) * mask * (not whiten), rewards * mask
    width = int(mask.sum(-1).max())
    places = mask.argsort(dim=-1, stable=True)[:, -width:]  # Each row's sampled tokens, in order, at its right end.
    packed_rewards, packed_values, packed_mask = ((x * mask).gather(-1, places) for x in (rewards, values, mask))
    advantages, returns = compute_advantages_and_returns(
        token_level_rewards=packed_rewards,
        response_mask=packed_mask,
        index=None,
        adv_estimator=algorithm.advantage_estimator,
        config=algorithm,
        values=packed_values,
        gamma=algorithm.gamma,
        lambd=algorithm.lambd,
    )

    def unpacked(packed: Tensor) -> Tensor:
        return torch.zeros_like(rewards).scatter(-1, places, packed.to(rewards)) * mask

    return unpacked(advantages if whiten else returns - packed_values), unpacked(returns)


def whitened(advantages: Tensor, mask: Tensor) -> Tensor:
    return masked_whiten(advantages, mask) * mask if mask.sum() > 1 else torch.zeros_like(advantages)
