"""The records that a task passes through on its way to a gradient."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy import ndarray
    from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport

    type Support = CompactSampleSupport
    """For each token of a reply, those that the sampler chose it among."""
    type Routes = ndarray
    """For each token and each layer of a mixture of experts, the experts that it went to."""

Message = dict[str, Any]
"""A chat message, as in OpenAI's chat completions."""
SUCCESS = "success"
"""The metric by which an environment says that a task was solved."""


@dataclass(frozen=True)
class Task:
    """A Parquet row's `verifiers` column."""

    environment: str
    env_args: str
    task_id: str
    payload: str


@dataclass(frozen=True)
class EpisodeRequest:
    """One episode to play. The samples of a group play the same task, and their rewards are compared."""

    task: Task
    data_source: str
    group: str
    sample: int

    @property
    def name(self) -> str:
        return f"{self.group}_{self.sample}"


@dataclass(frozen=True)
class Prompt:
    """What a model is shown. An image's placeholders are `ImageToken`s, which hold it."""

    token_ids: list[int]


@dataclass(frozen=True, eq=False)
class Turn:
    """One reply: exactly what the model was shown, and exactly what it sampled.

    The prompt is the parent's prompt, the parent's reply, and then `added`. So a long episode holds each id once.
    """

    parent: "Turn | None" = field(repr=False)
    added: Prompt
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    support: "Support | None" = None
    routes: "Routes | None" = None
    """Of the tokens that the engine computed for this turn. They end before the reply's last, which it never reads."""

    def __post_init__(self) -> None:
        if len(self.token_ids) != len(self.logprobs):
            raise ValueError(f"{len(self.token_ids)} sampled tokens came with {len(self.logprobs)} logprobs")

    @classmethod
    def of(
        cls,
        prompt_ids: list[int],
        token_ids: list[int],
        logprobs: list[float],
        reason: str,
        support: "Support | None" = None,
        routes: "Routes | None" = None,
        *,
        after: "Turn | None" = None,
    ) -> "Turn":
        """From its whole prompt. `after` becomes its parent if the prompt goes on from that turn, token for token."""
        known = after.prompt_ids + after.token_ids if after else []
        if prompt_ids[: len(known)] != known:
            after, known = None, []
        return cls(after, Prompt(prompt_ids[len(known) :]), token_ids, logprobs, reason, support, routes)

    @property
    def prompt_ids(self) -> list[int]:
        parts, turn = [self.added.token_ids], self.parent
        while turn:
            parts += turn.token_ids, turn.added.token_ids
            turn = turn.parent
        ids: list[int] = []
        for part in reversed(parts):
            ids += part
        return ids


@dataclass(frozen=True)
class Row:
    """One sequence to train on: a path through the turns. Its response, mask and logprobs have one length."""

    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    supports: dict[int, "Support"] = field(default_factory=dict)
    """Of each turn, by the place in the response at which it begins."""
    routes: list["Routes"] = field(default_factory=list)
    """Laid end to end, they are those of all its tokens but the last."""


@dataclass(frozen=True)
class TurnReward:
    """What one turn earned, and where its last sampled token is: `rows[row].response_ids[position]`."""

    row: int
    position: int
    reward: float


@dataclass(frozen=True)
class Branch:
    """A conversation as text, with all that is needed to turn it into rows for any model."""

    messages: list[Message]
    tools: list[Message] | None
    replies: list[int]
    """The places of the messages that the policy wrote, and ended by itself."""
    plain: bool = False
    """Whether it went through the completions API."""


@dataclass(frozen=True)
class Trajectory:
    """One trainable agent's part in an episode. It has one row, unless its history forked."""

    agent: str
    reward: float
    rows: list[Row]
    """Empty if a chat server played, as that gives no token ids."""
    stop_reason: str
    num_turns: int
    num_tokens: int
    metrics: dict[str, float]
    messages: list[Message]
    turn_rewards: list[TurnReward] = field(default_factory=list)
    """Empty unless the environment gives them."""
    reward_errors: dict[str, str] = field(default_factory=dict)
    """The classic reward functions that raised on its replies, and so scored 0, each with its error."""
    branches: list[Branch] = field(default_factory=list)
    """One, unless its history forked. The last has `messages`."""


class FailureKind(StrEnum):
    ENVIRONMENT = auto()
    """The environment raised, or was silent for too long."""
    SCORER = auto()
    """Only the scoring failed. Such an episode is scored again, and never played again."""
    MODEL_CALL = auto()
    """A model call of the environment's could not be read or rendered."""
    POLICY = auto()
    """The engine or the server gave no usable reply."""
    WORKER_LOST = auto()
    WORKER_BLOCKED = auto()


@dataclass(frozen=True)
class Failure:
    """A fault of the machinery. It is never a reward."""

    cause: str
    traceback: str | None = None
    messages: list[Message] = field(default_factory=list)
    kind: FailureKind = FailureKind.ENVIRONMENT


@dataclass(frozen=True)
class JudgeCall:
    """A call of an environment's to a model other than the policy. It is never trained on."""

    model: str
    """The one that the environment asked for, and where."""
    answered: bool
    prompt_tokens: int
    reply_tokens: int
    seconds: float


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
    turns: list[Turn] = field(default_factory=list)
    """Every reply of its last attempt, in order, also those of agents that are not trained."""
    judge_calls: list[JudgeCall] = field(default_factory=list)
    """Those of all its attempts. Of episodes that were scored together, the first has them all."""
