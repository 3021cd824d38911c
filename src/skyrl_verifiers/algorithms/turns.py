"""Advantages that give each turn its own credit. A turn is a run of sampled tokens, and an episode is one row."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from skyrl_verifiers.algorithms.advantages import normalised
from skyrl_verifiers.types import Message

# Rewards come as float32, so equal returns that were summed in another order differ by about this share.
ROUNDING = 1e-6


def turn_spans(mask: Sequence[float]) -> list[slice]:
    spans, start = [], 0
    for sampled, run in groupby(mask, bool):
        end = start + len(list(run))
        if sampled:
            spans.append(slice(start, end))
        start = end
    return spans


def observations(messages: Sequence[Message]) -> list[str]:
    """For each reply, what was said since the one before. The ids of tool calls are left out, as they never recur."""
    found = []
    since: list[tuple[str, object]] = []
    for message in messages:
        if message["role"] == "assistant":
            found.append(repr(since))
            since = []
        else:
            since.append((message["role"], message.get("content")))
    return found


def turn_grpo(rewards: Tensor, mask: Tensor, groups: Sequence[str], gamma: float, by_std: bool) -> Tensor:
    """Each turn's discounted return, compared with those of the same turn of its group's other episodes."""
    spans = [turn_spans(row) for row in mask.tolist()]
    peers = [[(group, turn) for turn in range(len(own))] for group, own in zip(groups, spans, strict=True)]
    return _compared_turns(rewards, spans, peers, gamma, by_std)


def gigpo(
    rewards: Tensor,
    mask: Tensor,
    groups: Sequence[str],
    states: Sequence[Sequence[Hashable]],
    gamma: float,
    weight: float,
    by_std: bool,
) -> Tensor:
    """GRPO's advantage, plus each turn's discounted return compared with those of its group's turns in the same state.

    `states` has one for each reply of each row. Those of replies that the prompt came with are passed over.
    """
    spans = [turn_spans(row) for row in mask.tolist()]
    peers = []
    for group, seen, own in zip(groups, states, spans, strict=True):
        # A reply that the environment added to and had continued is several turns. Those go by their numbers.
        known: Sequence[Hashable] = seen[len(seen) - len(own) :] if len(seen) >= len(own) else range(len(own))
        peers.append([(group, state) for state in known])
    episodes = rewards.new_tensor(_compared(rewards.double().sum(-1).tolist(), groups, by_std))
    return episodes[:, None] * (mask > 0) + weight * _compared_turns(rewards, spans, peers, gamma, by_std)


def bilevel_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, turn_gamma: float, gamma: float, lambd: float
) -> tuple[Tensor, Tensor]:
    """RAGEN's advantages and returns: GAE over the turns' last tokens, and then within each turn, from its return."""
    rows = []
    for earned, value, sampled in zip(rewards.tolist(), values.tolist(), mask.tolist(), strict=True):
        row = [0.0] * len(sampled)
        ahead = 0.0  # What the next turn is worth, by the mixture that lambda gives of its value and its return.
        for span in reversed(turn_spans(sampled)):
            last = span.stop - 1
            row[last] = earned[last] + turn_gamma * ahead - value[last]
            for token in reversed(range(span.start, last)):
                row[token] = earned[token] + gamma * (value[token + 1] + lambd * row[token + 1]) - value[token]
            ahead = sum(earned[span.start : last]) + value[last] + lambd * row[last]  # The sum is any KL penalty.
        rows.append(row)
    advantages = rewards.new_tensor(rows)
    return advantages, (advantages + values) * (mask > 0)


def _compared_turns(
    rewards: Tensor, spans: list[list[slice]], peers: Sequence[Sequence[Hashable]], gamma: float, by_std: bool
) -> Tensor:
    places = [(row, span) for row, own in enumerate(spans) for span in own]
    returns: list[float] = []
    for earned, own in zip(rewards.tolist(), spans, strict=True):
        backwards = accumulate((sum(earned[span]) for span in reversed(own)), lambda later, now: now + gamma * later)
        returns += reversed(list(backwards))
    names = [name for own in peers for name in own]
    advantages = torch.zeros_like(rewards)
    for place, advantage in zip(places, _compared(returns, names, by_std), strict=True):
        advantages[place] = advantage
    return advantages


def _compared(returns: Sequence[float], names: Sequence[Hashable], by_std: bool) -> list[float]:
    """Each less the mean of those with the same name. One that has no peer gets 0."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        members[name].append(index)
    results = [0.0] * len(returns)
    for indices in members.values():
        own = [returns[index] for index in indices]
        if max(own) - min(own) > ROUNDING * max(map(abs, own)):
            for index, result in zip(indices, normalised(own, "mean_std" if by_std else "mean")[0], strict=True):
                results[index] = result
    return results
