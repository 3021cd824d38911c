"""How the rewards of each task's samples are spread, and RAGEN's rules for which groups to train on."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean, stdev

from skyrl_verifiers.config.methods import FilterOptions
from skyrl_verifiers.types import Episode, Trajectory

# Deviations that agree to so many places are tied, so that rounding errors rank nothing.
PLACES = 9
LINEAR_SLACK = 0.01

ByAgent = dict[str, list[Trajectory]]
"""One group's episodes, by agent."""


@dataclass(frozen=True)
class Spread:
    """The raw rewards of one task's samples."""

    std: float
    """The sample standard deviation."""
    max: float
    mean: float


def comparable(episodes: Iterable[Episode]) -> dict[str, ByAgent]:
    """For each group, the agents that were played at least twice. A failed episode has no part in any."""
    groups: dict[str, ByAgent] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        for trajectory in episode.trajectories:
            groups[episode.group][trajectory.agent].append(trajectory)
    return {
        group: enough
        for group, agents in groups.items()
        if (enough := {agent: played for agent, played in agents.items() if len(played) > 1})
    }


def spreads(episodes: Iterable[Episode]) -> dict[str, Spread]:
    """Of raw rewards. Agents are not compared with each other: a group has the mean of its agents' figures."""
    result = {}
    for group, agents in comparable(episodes).items():
        rewards = [[trajectory.reward for trajectory in played] for played in agents.values()]
        result[group] = Spread(fmean(map(stdev, rewards)), fmean(map(max, rewards)), fmean(map(fmean, rewards)))
    return result


def spread_metrics(prefix: str, groups: Iterable[Spread]) -> dict[str, float]:
    rows = [asdict(spread) for spread in groups]
    return {prefix + name: fmean(row[name] for row in rows) for name in rows[0]} if rows else {}


def kept_groups(deviations: Mapping[str, float], options: FilterOptions, batch_size: int) -> set[str]:
    """Of tied groups, the earlier is kept."""
    rounded = {group: round(value, PLACES) for group, value in deviations.items()}
    candidates = [group for group, value in rounded.items() if value > 0 or options.include_zero]
    ranked = sorted(candidates, key=rounded.__getitem__, reverse=options.name != "std_rev")
    if options.name == "top_p":
        return set(ranked[: _nucleus([rounded[group] for group in ranked], options)])
    return set(ranked[: options.most_kept(batch_size)])


def _nucleus(descending: list[float], options: FilterOptions) -> int:
    """The length of the shortest prefix that holds `top_p` of the whole."""
    if options.top_p >= 1 or not descending:
        return len(descending)
    if options.mode == "softmax":
        masses = [math.exp(value - descending[0]) for value in descending]
        wanted = options.top_p * sum(masses)
    else:
        masses = [value for value in descending if value > 0]
        wanted = options.top_p * sum(masses) - LINEAR_SLACK
    before = itertools.accumulate(masses[:-1], initial=0.0) if masses else ()
    return sum(round(total - wanted, PLACES) < 0 for total in before)
