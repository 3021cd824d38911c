"""The values that pass between the parts of a rollout."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """A Parquet row's `verifiers` column."""

    environment: str
    env_args: str
    task_id: str
    payload: str


@dataclass(frozen=True)
class Turn:
    """One call to the engine: exactly what it was given, and exactly what it sampled."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str

    def __post_init__(self) -> None:
        if len(self.token_ids) != len(self.logprobs):
            raise ValueError(f"{len(self.token_ids)} sampled tokens came with {len(self.logprobs)} logprobs")


@dataclass(frozen=True)
class Row:
    """One sequence to train on. The last three fields have one length."""

    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class TurnReward:
    """What one turn earned, and where its last sampled token is: `rows[row].response_ids[position]`."""

    row: int
    position: int
    reward: float


@dataclass(frozen=True)
class Trajectory:
    """One trainable seat's part in an episode. It has one row, unless its history forked."""

    seat: str
    reward: float
    rows: list[Row]
    stop_reason: str
    num_turns: int
    metrics: dict[str, float]
    messages: list[Message]
    turn_rewards: list[TurnReward] = field(default_factory=list)
    """Empty unless the environment gives them."""
    reward_errors: dict[str, str] = field(default_factory=dict)
    """The classic reward functions that raised on its replies, and so scored 0, each with its error."""

    @property
    def num_tokens(self) -> int:
        return sum(sum(row.loss_mask) for row in self.rows)


@dataclass(frozen=True)
class Failure:
    """A fault of the machinery. It is never a reward."""

    cause: str
    traceback: str | None
    messages: list[Message]
    in_scoring: bool = False
    """Whether only the scorer failed. Such an episode is scored again, and never played again."""


@dataclass(frozen=True)
class Episode:
    """It has trajectories or a failure, never both."""

    task: Task
    data_source: str
    group: str
    sample: int
    trajectories: list[Trajectory]
    failure: Failure | None
    seconds: float
    retried: list[Failure] = field(default_factory=list)
    """The failures after which it was played or scored again."""
