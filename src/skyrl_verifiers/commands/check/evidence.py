"""What a check has seen of one environment, and what it concludes."""

from collections import defaultdict
from dataclasses import dataclass, field

from skyrl_verifiers.algorithms.groups import PLACES, spreads
from skyrl_verifiers.rollout.extras import ORACLE
from skyrl_verifiers.rollout.scores import TaskKey, reward_of
from skyrl_verifiers.types import Episode, Message

ERROR, WARNING = "error", "warning"
ANSWER = "task_answer"
"""The baseline that replies with the task's own answer, if the reward is seen to read it."""
NEVER_SUCCEEDS = "never_succeeds"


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
    can_mutate: bool = False
    broken_baselines: str | None = None
    answers_unread: bool = False
    """Whether the tasks' answers were tried, and in no form earned more than wrong ones."""


def attempt_of(episode: Episode) -> Played:
    trajectory = episode.trajectories[0]
    return Played(reward_of(episode), trajectory.metrics, replies_in(trajectory.messages), trajectory.num_tokens)


def for_a_weak_model(evidence: Evidence) -> str:
    others = "warm_start.data imitates your chats, and warm_start.teacher.base_url a stronger model"
    source = "warm_start.steps imitates the oracle" if ORACLE in evidence.baselines else others
    return (
        f"Begin with supervised training ({source}; see docs/supervised.md), set trainer.policy.model.path to a "
        "stronger model, or choose easier tasks with env.args."
    )


def groups_with_signal(episodes: list[Episode]) -> tuple[int, int]:
    """How many groups have rewards that differ, and how many could be compared."""
    deviations = [round(spread.std, PLACES) for spread in spreads(episodes).values()]
    return sum(deviation > 0 for deviation in deviations), len(deviations)


def replies_in(messages: list[Message]) -> list[str]:
    return [message["content"] for message in messages if message["role"] == "assistant"]
