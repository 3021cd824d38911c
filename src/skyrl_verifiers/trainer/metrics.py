"""Metrics over episodes, for a whole batch and for each environment in it. Failed episodes are only counted."""

from collections import defaultdict

from skyrl.train.generators.utils import get_metrics_from_generator_output
from skyrl.train.utils.trainer_utils import sanitize_data_source

from skyrl_verifiers.rollout.output import rollout_metrics
from skyrl_verifiers.types import Episode


def evaluation_metrics(episodes: list[Episode], samples: int) -> dict[str, float]:
    """Under the names that SkyRL gives its own."""
    return _under("eval/all", episodes, samples) | metrics_by_source("eval", episodes, samples)


def metrics_by_source(phase: str, episodes: list[Episode], samples: int) -> dict[str, float]:
    sources: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        sources[sanitize_data_source(episode.data_source)].append(episode)
    return {
        key: value
        for source, own in sources.items()
        for key, value in _under(f"{phase}/{source}", own, samples).items()
    }


def _under(prefix: str, episodes: list[Episode], samples: int) -> dict[str, float]:
    metrics = rollout_metrics(episodes)
    played = [(episode.group, trajectory.reward) for episode in episodes for trajectory in episode.trajectories]
    if played:
        uids, rewards = map(list, zip(*played, strict=True))
        scores = get_metrics_from_generator_output({"rewards": rewards}, uids)
        scores[f"pass_at_{samples}"] = scores.pop("pass_at_n")
        metrics |= scores
    return {f"{prefix}/{key}": value for key, value in metrics.items()}
