"""What a task has left to teach, judged by one group of its episodes. The group's mean stands in for a critic."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, pvariance

from skyrl_verifiers.algorithms.groups import ByAgent
from skyrl_verifiers.config.methods import CurriculumOptions
from skyrl_verifiers.types import SUCCESS, Trajectory


@dataclass(frozen=True)
class Score:
    value: float
    best: dict[str, float]
    """Each agent's highest reward so far."""


def score(outcome: ByAgent, options: CurriculumOptions, best_before: Mapping[str, float]) -> Score:
    best, values = dict(best_before), []
    for agent, played in outcome.items():
        rewards = [trajectory.reward for trajectory in played]
        best[agent], mean = max(*rewards, best.get(agent, rewards[0])), fmean(rewards)
        if options.score == "learnability":
            values.append(pvariance(_successes(played, options.success_threshold)))
        elif options.score == "positive_advantage":
            values.append(fmean(max(reward - mean, 0) for reward in rewards))
        else:
            values.append(best[agent] - mean)
    return Score(round(fmean(values), 9), best)  # So that equal scores are tied exactly.


def _successes(played: list[Trajectory], threshold: float | None) -> list[float]:
    """Their variance is p(1 - p). With nothing to tell a success by, the rewards' own variance takes its place."""
    if threshold is not None:
        return [float(trajectory.reward >= threshold) for trajectory in played]
    if all(SUCCESS in trajectory.metrics for trajectory in played):
        return [float(trajectory.metrics[SUCCESS] >= 1) for trajectory in played]
    return [trajectory.reward for trajectory in played]
