"""The keys that choose how a run learns: `algo`, `advantage`, `filter`, `curriculum` and `collapse`.

SkyRL finds nested sections through real type objects, so this module must not postpone its annotations.
"""

import math
from dataclasses import dataclass, replace

from skyrl_verifiers.errors import UserError, did_you_mean

NONE = "none"
RANDOM = "random"
LOSS_PREFIX = "roll_"
"""Before a variant's name in SkyRL's registry, where `cispo` is taken."""


@dataclass(frozen=True)
class AlgoOptions:
    """PPO's and CISPO's bounds are SkyRL's own keys."""

    name: str = NONE
    anchor: str = "old"
    """Ratios are against the trainer's logprobs before the update (old), or the sampler's (rollout)."""
    dual_clip_loss: bool = False
    tis_lower_bound: float = 0.0
    tis_upper_bound: float = 1.0
    topr_positive_weight: float = 1.0
    topr_negative_weight: float = 1.0
    cispo_use_unified_mask: bool = False
    kimi15_tau: float = 0.1

    def __post_init__(self) -> None:
        _one_of("algo.anchor", self.anchor, "old", "rollout")
        for name in ("topr_positive_weight", "topr_negative_weight", "kimi15_tau", "tis_lower_bound"):
            _within(f"algo.{name}", getattr(self, name), 0)
        if self.tis_upper_bound < self.tis_lower_bound or self.tis_upper_bound == 0:
            raise UserError("algo.tis_upper_bound must be above 0, and at least algo.tis_lower_bound. Change either.")


@dataclass(frozen=True)
class AdvantageOptions:
    whiten: bool | None = None
    """By default gae and reinforce++ are whitened, and the group estimators are not."""
    turn_rewards: bool = True
    """For gae and reinforce++, a turn's reward lands on that turn, if the environment gives one."""
    normalization: str = "identity"
    grouping: str = "task"

    def __post_init__(self) -> None:
        _one_of("advantage.normalization", self.normalization, "identity", "mean", "mean_std", "asym_clip")
        _one_of("advantage.grouping", self.grouping, "task", "environment", "batch")

    @property
    def normalises_by_task(self) -> bool:
        return self.normalization != "identity" and self.grouping == "task"


@dataclass(frozen=True)
class FilterOptions:
    name: str = NONE
    ratio: float = 1.0
    """The share of the groups that std and std_rev keep."""
    top_p: float = 0.9
    mode: str = "linear"
    """Whether top_p adds up the deviations themselves (linear), or their softmax."""
    include_zero: bool = True
    """Whether a group of equal rewards may be kept."""

    def __post_init__(self) -> None:
        _one_of("filter.mode", self.mode, "linear", "softmax")
        for name in ("ratio", "top_p"):
            if not 0 < getattr(self, name) <= 1:
                raise UserError(f"filter.{name} is {getattr(self, name)}. Give a share above 0 and up to 1.")

    @property
    def active(self) -> bool:
        share = self.top_p if self.name == "top_p" else self.ratio
        return self.name != NONE and (share < 1 or not self.include_zero)

    def most_kept(self, groups: int) -> int:
        """Rounded first, since 0.29 * 100 is just under 29."""
        return math.floor(round(self.ratio * groups, 9)) if self.name in ("std", "std_rev") else groups


@dataclass(frozen=True)
class CurriculumOptions:
    """The two sizes are numbers of tasks. Left unset, they follow the batch size and the number of tasks."""

    name: str = RANDOM
    score: str = "learnability"
    success_threshold: float | None = None
    """A reward of at least this is a success. By default the environment's `success` metric says so."""
    buffer_size: int | None = None
    scout_size: int | None = None
    """sfl: the tasks that are played to fill the buffer."""
    refresh_interval: int = 16
    """sfl: the batches that one buffer serves."""
    buffer_ratio: float = 0.5
    """sfl: the share of a batch that comes from the buffer."""
    replay_prob: float = 0.5
    minimum_fill_ratio: float = 0.25
    staleness: float = 0.3
    temperature: float = 1.0
    train_on_new: bool = True
    """If false, new and mutated tasks are only scored. That is robust PLR."""
    num_edits: int = 2

    def __post_init__(self) -> None:
        _one_of("curriculum.score", self.score, "learnability", "positive_advantage", "regret")
        for name in ("buffer_ratio", "replay_prob", "minimum_fill_ratio", "staleness"):
            _within(f"curriculum.{name}", getattr(self, name), 0, 1)
        for name in ("buffer_size", "scout_size", "refresh_interval", "num_edits"):
            _within(f"curriculum.{name}", getattr(self, name), 1)
        _within("curriculum.temperature", self.temperature, 0.02)

    def least_buffer(self, batch: int) -> int:
        """The tasks that one batch takes from the buffer."""
        return math.floor(round(self.buffer_ratio * batch, 9)) if self.name == "sfl" else batch

    def sized(self, batch: int, tasks: int) -> "CurriculumOptions":
        """With both sizes set, and neither over the number of tasks. SFL keeps a quarter of what it scouts."""
        if self.name != "sfl":
            return replace(self, buffer_size=min(self.buffer_size or 16 * batch, tasks))
        scouted = min(self.scout_size or 4 * (self.buffer_size or 2 * batch), tasks)
        kept = self.buffer_size or max(min(2 * batch, scouted // 4), self.least_buffer(batch), 1)
        return replace(self, buffer_size=min(kept, tasks), scout_size=scouted)


@dataclass(frozen=True)
class CollapseOptions:
    patience: int = 10
    """The steps in a row that a sign of collapse must last. The first so many steps are the baseline."""
    stop: bool = False
    """End the run when the rewards have stopped telling episodes apart."""

    def __post_init__(self) -> None:
        _within("collapse.patience", self.patience, 1)


def _one_of(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise UserError(
            f"There is no {key} '{value}'.{did_you_mean(value, choices)} Choose from: {', '.join(choices)}."
        )


def _within(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{key} is {value}. Give a number {bounds}.")
