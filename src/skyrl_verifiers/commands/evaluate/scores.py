"""The figures of some episodes, with intervals. Failed episodes are only counted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, pstdev

from skyrl_verifiers.rollout.output import SUCCESS
from skyrl_verifiers.runs.statistics import Estimate, mean_of, pass_at_k, share_of
from skyrl_verifiers.types import Episode, FailureKind, Trajectory

THRESHOLD_KEY = "curriculum.success_threshold"

TaskKey = tuple[str, str]


@dataclass(frozen=True)
class Success:
    """What counts as solving a task: a reward of at least `threshold`, or without one the environment's metric."""

    threshold: float | None
    unearned: tuple[str, ...] = ()
    """If the threshold is a guess, what casts doubt on it: one of these may be the reward for an answer."""

    def __str__(self) -> str:
        if self.threshold is None:
            return f"the {SUCCESS} metric"
        doubt = f" (a guess: nothing earned {', '.join(self.unearned)}; see {THRESHOLD_KEY})" if self.unearned else ""
        return f"a reward of {self.threshold:g} or more{doubt}"

    def met(self, reward: float, metrics: dict[str, float]) -> bool:
        return metrics.get(SUCCESS, 0) >= 1 if self.threshold is None else reward >= self.threshold

    def by(self, episode: Episode) -> bool:
        return any(self.met(seat.reward, seat.metrics) for seat in episode.trajectories)


@dataclass(frozen=True)
class Figure:
    mean: float
    std: float
    min: float
    max: float


@dataclass(frozen=True)
class Cause:
    cause: str
    episodes: int
    in_scoring: bool
    traceback: str | None


@dataclass(frozen=True)
class Scores:
    tasks: int
    episodes: int
    failed: int
    reward: Estimate | None
    success: Estimate | None
    success_means: str | None
    pass_at_k: dict[int, Estimate]
    metrics: dict[str, Figure]
    """Each reward function, unweighted, and each metric."""
    truncated: float | None
    tokens: Figure | None
    turns: Figure | None
    failures: list[Cause]


def success_rule(episodes: list[Episode], threshold: float | None) -> Success | None:
    """With nothing else to go by, rewards from 0 to 1 are taken to pay 1 for a success."""
    played = seats(episodes)
    if threshold is not None or any(SUCCESS in seat.metrics for seat in played):
        return Success(threshold)
    if not played or not all(0 <= seat.reward <= 1 for seat in played):
        return None
    return Success(1.0, unearned(episodes) if any(seat.reward == 1 for seat in played) else ())


def unearned(episodes: Iterable[Episode]) -> tuple[str, ...]:
    """The reward functions and metrics that are 0 in every episode."""
    values = [pair for seat in seats(episodes) for pair in seat.metrics.items()]
    return tuple(sorted({name for name, _ in values} - {name for name, value in values if value}))


def score(episodes: list[Episode], threshold: float | None) -> Scores:
    played, sources = seats(episodes), by_source(episodes)
    rewards = by_task(episodes, reward_of)
    # Each environment has its own idea of success, and a mix has one only if all of them do.
    rules = {source: success_rule(own, threshold) for source, own in sources.items() if seats(own)}
    known = {source: rule for source, rule in rules.items() if rule and all(rules.values())}
    solved = list(by_task(episodes, lambda one: known[one.data_source].by(one)).values()) if known else []
    samples = max((episode.sample for episode in episodes), default=0) + 1
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples})
    values = defaultdict(list)
    for seat in played:
        for name, value in seat.metrics.items():
            values[name].append(value)
    return Scores(
        tasks=len(set(map(task_key, episodes))),
        episodes=len(episodes),
        failed=sum(episode.failure is not None for episode in episodes),
        reward=mean_of(rewards.values()) if rewards else None,
        success=share_of(solved) if solved else None,
        success_means=", or ".join(dict.fromkeys(map(str, known.values()))) or None,
        pass_at_k={k: found for k in sizes if (found := pass_at_k(solved, k))},
        metrics={name: summary for name in sorted(values) if (summary := figure(values[name]))},
        truncated=fmean(seat.stop_reason != "stop" for seat in played) if played else None,
        tokens=figure([seat.num_tokens for seat in played]),
        turns=figure([seat.num_turns for seat in played]),
        failures=causes(episodes),
    )


def seats(episodes: Iterable[Episode]) -> list[Trajectory]:
    return [seat for episode in episodes for seat in episode.trajectories]


def reward_of(episode: Episode) -> float:
    return fmean(seat.reward for seat in episode.trajectories)


def task_key(episode: Episode) -> TaskKey:
    return episode.data_source, episode.task.task_id


def by_task[Value](episodes: Iterable[Episode], value: Callable[[Episode], Value]) -> dict[TaskKey, list[Value]]:
    """A value for each episode that did not fail."""
    found = defaultdict(list)
    for episode in episodes:
        if episode.trajectories:
            found[task_key(episode)].append(value(episode))
    return dict(found)


def by_source(episodes: Iterable[Episode]) -> dict[str, list[Episode]]:
    found = defaultdict(list)
    for episode in episodes:
        found[episode.data_source].append(episode)
    return dict(found)


def source_name(data_source: str) -> str:
    return data_source.removeprefix("verifiers/")


def figure(values: list[float]) -> Figure | None:
    return Figure(fmean(values), pstdev(values), min(values), max(values)) if values else None


def causes(episodes: Iterable[Episode]) -> list[Cause]:
    """The commonest first."""
    failures = [episode.failure for episode in episodes if episode.failure]
    by_cause = {failure.cause: failure for failure in failures}
    return [
        Cause(cause, count, by_cause[cause].kind == FailureKind.SCORER, by_cause[cause].traceback)
        for cause, count in Counter(failure.cause for failure in failures).most_common()
    ]
