"""Episodes summed up: with intervals for `check` and `eval`, and as the flat metrics that a run logs.

Failed episodes are only counted. The Python API returns these records, so SkyRL is imported only where it is called.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, pstdev

from skyrl_verifiers.estimates import Estimate, mean_of, pass_at_k, share_of
from skyrl_verifiers.types import SUCCESS, Episode, FailureKind, JudgeCall, Trajectory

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
        return any(self.met(trajectory.reward, trajectory.metrics) for trajectory in episode.trajectories)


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
class JudgeUse:
    calls: int
    unanswered: int
    prompt_tokens: int
    reply_tokens: int
    seconds: float
    """Summed over the calls, which overlap."""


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
    judges: dict[str, JudgeUse]
    """For each other model that the environment asked for."""


def success_rule(episodes: list[Episode], threshold: float | None) -> Success | None:
    """With nothing else to go by, rewards from 0 to 1 are taken to pay 1 for a success."""
    played = trajectories(episodes)
    if threshold is not None or any(SUCCESS in trajectory.metrics for trajectory in played):
        return Success(threshold)
    if not played or not all(0 <= trajectory.reward <= 1 for trajectory in played):
        return None
    return Success(1.0, unearned(episodes) if any(trajectory.reward == 1 for trajectory in played) else ())


def unearned(episodes: Iterable[Episode]) -> tuple[str, ...]:
    """The reward functions and metrics that are 0 in every episode."""
    values = [pair for trajectory in trajectories(episodes) for pair in trajectory.metrics.items()]
    return tuple(sorted({name for name, _ in values} - {name for name, value in values if value}))


def score(episodes: list[Episode], threshold: float | None) -> Scores:
    played, sources = trajectories(episodes), by_source(episodes)
    rewards = by_task(episodes, reward_of)
    # Each environment has its own idea of success, and a mix has one only if all of them do.
    rules = {source: success_rule(own, threshold) for source, own in sources.items() if trajectories(own)}
    known = {source: rule for source, rule in rules.items() if rule and all(rules.values())}
    solved = list(by_task(episodes, lambda one: known[one.data_source].by(one)).values()) if known else []
    samples = max((episode.sample for episode in episodes), default=0) + 1
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples})
    values, calls = _metric_values(played), judge_calls(episodes)
    models = sorted({call.model for call in calls})
    return Scores(
        tasks=len(set(map(task_key, episodes))),
        episodes=len(episodes),
        failed=num_failed(episodes),
        reward=mean_of(rewards.values()) if rewards else None,
        success=share_of(solved) if solved else None,
        success_means=", or ".join(dict.fromkeys(map(str, known.values()))) or None,
        pass_at_k={k: found for k in sizes if (found := pass_at_k(solved, k))},
        metrics={name: summary for name in sorted(values) if (summary := figure(values[name]))},
        truncated=fmean(trajectory.stop_reason != "stop" for trajectory in played) if played else None,
        tokens=figure([trajectory.num_tokens for trajectory in played]),
        turns=figure([trajectory.num_turns for trajectory in played]),
        failures=causes(episodes),
        judges={model: judge_use([call for call in calls if call.model == model]) for model in models},
    )


def rollout_metrics(episodes: list[Episode]) -> dict[str, float]:
    """When SkyRL joins batches it averages the keys with "avg" or "mean" in them, and adds up the others."""
    played = trajectories(episodes)
    metrics: dict[str, float] = {
        "rollout/num_episodes": len(episodes),
        "rollout/num_failed": num_failed(episodes),
        "rollout/num_retries": sum(len(episode.retried) for episode in episodes),
        "rollout/num_reward_errors": sum(bool(trajectory.reward_errors) for trajectory in played),
    }
    if calls := judge_calls(episodes):
        metrics |= {f"judge/{name}": value for name, value in vars(judge_use(calls)).items()}
    if not played:
        return metrics
    from skyrl.train.generators.utils import get_rollout_metrics

    skyrl_metrics = get_rollout_metrics(
        [[token for row in trajectory.rows for token in row.response_ids] for trajectory in played],
        [trajectory.reward for trajectory in played],
        loss_masks=[[bit for row in trajectory.rows for bit in row.loss_mask] for trajectory in played],
    )
    return {
        **skyrl_metrics,
        **metrics,
        "rollout/avg_turns": fmean(trajectory.num_turns for trajectory in played),
        "rollout/avg_rows": fmean(len(trajectory.rows) for trajectory in played),
        "rollout/avg_truncated": fmean(trajectory.stop_reason != "stop" for trajectory in played),
        **{f"environment/{name}/mean": fmean(values) for name, values in _metric_values(played).items()},
        **_solved_groups(episodes),
    }


def evaluation_metrics(episodes: list[Episode], samples: int) -> dict[str, float]:
    """Under the names that SkyRL gives its own."""
    return _under("eval/all", episodes, samples) | metrics_by_source("eval", episodes, samples)


def metrics_by_source(phase: str, episodes: list[Episode], samples: int) -> dict[str, float]:
    from skyrl.train.utils.trainer_utils import sanitize_data_source

    sources: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        sources[sanitize_data_source(episode.data_source)].append(episode)
    parts = (_under(f"{phase}/{source}", own, samples) for source, own in sources.items())
    return {key: value for part in parts for key, value in part.items()}


def _under(prefix: str, episodes: list[Episode], samples: int) -> dict[str, float]:
    from skyrl.train.generators.utils import get_metrics_from_generator_output

    metrics = rollout_metrics(episodes)
    if rewards := [trajectory.reward for trajectory in trajectories(episodes)]:
        uids = [episode.group for episode in episodes for _ in episode.trajectories]
        metrics |= get_metrics_from_generator_output({"rewards": rewards}, uids)
        metrics[f"pass_at_{samples}"] = metrics.pop("pass_at_n")
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def _solved_groups(episodes: list[Episode]) -> dict[str, float]:
    """The share of tasks that some attempt solved. SkyRL's own counts any positive reward as a pass."""
    passed: dict[tuple[str, str], bool] = defaultdict(bool)
    for episode in episodes:
        for trajectory in episode.trajectories:
            if SUCCESS in trajectory.metrics:
                passed[episode.group, trajectory.agent] |= trajectory.metrics[SUCCESS] >= 1
    attempts = max(episode.sample for episode in episodes) + 1
    return {f"environment/{SUCCESS}/pass_at_{attempts}/mean": fmean(passed.values())} if passed else {}


def _metric_values(played: list[Trajectory]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for trajectory in played:
        for name, value in trajectory.metrics.items():
            values[name].append(value)
    return values


def judge_calls(episodes: Iterable[Episode]) -> list[JudgeCall]:
    return [call for episode in episodes for call in episode.judge_calls]


def judge_use(calls: list[JudgeCall]) -> JudgeUse:
    return JudgeUse(
        calls=len(calls),
        unanswered=sum(not call.answered for call in calls),
        prompt_tokens=sum(call.prompt_tokens for call in calls),
        reply_tokens=sum(call.reply_tokens for call in calls),
        seconds=sum(call.seconds for call in calls),
    )


def num_failed(episodes: Iterable[Episode]) -> int:
    return sum(episode.failure is not None for episode in episodes)


def trajectories(episodes: Iterable[Episode]) -> list[Trajectory]:
    return [trajectory for episode in episodes for trajectory in episode.trajectories]


def reward_of(episode: Episode) -> float:
    return fmean(trajectory.reward for trajectory in episode.trajectories)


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


def commonest_failure(episodes: Iterable[Episode]) -> str | None:
    return next((found.cause for found in causes(episodes)), None)
