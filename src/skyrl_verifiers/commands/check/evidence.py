"""What a check has seen of one environment, and what it concludes."""

from collections import defaultdict
from dataclasses import dataclass, field

from skyrl_verifiers.algorithms.groups import PLACES, spreads
from skyrl_verifiers.rollout.scores import TaskKey
from skyrl_verifiers.types import Episode, Message

ERROR, WARNING = "error", "warning"


@dataclass(frozen=True)
class Finding:
    severity: str
    """An error means that training would fail, or be pointless."""
    code: str
    message: str
    """The cause, and then the setting that fixes it."""
    environment: str | None = None


@dataclass(frozen=True)
class Played:
    """How a trivial reply or a baseline did on a task."""

    reward: float
    metrics: dict[str, float]
    replies: list[str]
    tokens: int


@dataclass
class Evidence:
    episodes: list[Episode] = field(default_factory=list)
    roomy_limit: int | None = None
    """The longer reply limit with which some tasks were played again, if replies were often cut off."""
    roomy_episodes: list[Episode] = field(default_factory=list)
    fixed_reply: list[int] | None = None
    """The model's own, so that it has any format that the reward asks for."""
    scripted: dict[str, list[Episode]] = field(default_factory=lambda: defaultdict(list))
    """The episodes of each scripted player."""
    baselines: dict[str, dict[TaskKey, Played]] = field(default_factory=lambda: defaultdict(dict))
    oracle_tokens: int = 0
    """In the oracle's longest reply."""
    broken_baselines: str | None = None


def groups_with_signal(episodes: list[Episode]) -> tuple[int, int]:
    """How many groups have rewards that differ, and how many could be compared."""
    deviations = [round(spread.std, PLACES) for spread in spreads(episodes).values()]
    return sum(deviation > 0 for deviation in deviations), len(deviations)


def replies_in(messages: list[Message]) -> list[str]:
    return [message["content"] for message in messages if message["role"] == "assistant"]
