"""The keys that choose how a run learns: `algo`, `advantage`, `filter`, `curriculum` and `collapse`.

SkyRL finds nested sections through real type objects, so this module must not postpone its annotations.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from skyrl_verifiers.config.functions import is_own
from skyrl_verifiers.errors import UserError, require_choice

NONE = "none"
RANDOM = "random"
LOSS_PREFIX = "roll_"
"""Before a variant's name in SkyRL's registry, where `cispo` is taken."""
TURN_GRPO, GIGPO, BILEVEL_GAE = TURN_ESTIMATORS = ("turn_grpo", "gigpo", "bilevel_gae")
"""Our own values of SkyRL's `advantage_estimator`. Each is also an `algo`."""
CRITIC_ESTIMATORS = ("gae", BILEVEL_GAE)


def names_a_loss(algo: object) -> bool:
    """Otherwise the loss is SkyRL's."""
    return algo not in (None, NONE, *TURN_ESTIMATORS)


@dataclass(frozen=True)
class AlgoOptions:
    """PPO's and CISPO's bounds are SkyRL's own keys."""

    name: str = NONE
    """A loss: `none`, `vanilla`, `ppo`, `tis`, `topr`, `cispo`, `kimi15`, or your own as `file.py:function`. Or an
    advantage for each turn: `turn_grpo`, `gigpo` or `bilevel_gae`. `algo=NAME` is the same."""
    anchor: str = "old"
    """Ratios are against the trainer's logprobs before the update (`old`), or the sampler's (`rollout`)."""
    dual_clip_loss: bool = False
    """For `ppo`: also bound the loss of a negative advantage, by `trainer.algorithm.clip_ratio_c`."""
    tis_lower_bound: float = 0.0
    """For `tis`: the least weight of a token."""
    tis_upper_bound: float = 1.0
    """For `tis`: the greatest weight of a token."""
    topr_positive_weight: float = 1.0
    """For `topr`: the weight of episodes whose raw reward is above 0."""
    topr_negative_weight: float = 1.0
    """For `topr`: the weight of the other episodes."""
    cispo_use_unified_mask: bool = False
    """For `cispo`: drop the tokens that PPO would clip."""
    kimi15_tau: float = 0.1
    """For `kimi15`: the strength of the penalty on the squared log-ratio."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for a loss of your own."""

    def __post_init__(self) -> None:
        require_choice("algo.anchor", self.anchor, ("old", "rollout"))
        for name in ("topr_positive_weight", "topr_negative_weight", "kimi15_tau", "tis_lower_bound"):
            _within(f"algo.{name}", getattr(self, name), 0)
        if self.tis_upper_bound < self.tis_lower_bound or self.tis_upper_bound == 0:
            raise UserError("algo.tis_upper_bound must be above 0, and at least algo.tis_lower_bound. Change either.")

    @property
    def is_loss(self) -> bool:
        return names_a_loss(self.name)


@dataclass(frozen=True)
class AdvantageOptions:
    whiten: bool | None = None
    """Mean 0 and variance 1 over the batch's sampled tokens. By default, for `gae`, `bilevel_gae` and
    `reinforce++`."""
    turn_rewards: bool = True
    """A turn's reward lands on its last sampled token, and not on the episode's. `grpo`, `rloo`, `maxrl` and your
    own see only the episode's."""
    turn_gamma: float = 0.95
    """For `turn_grpo`, `gigpo` and `bilevel_gae`: the discount from one turn to the next."""
    state_weight: float = 1.0
    """For `gigpo`: the weight of a turn's own advantage, beside its episode's."""
    normalization: str = "identity"
    """Of episodes' rewards: `identity`, `mean`, `mean_std`, or `asym_clip`, which is `mean_std` cut to -1 to 3."""
    grouping: str = "task"
    """Among which episodes to normalise: `task`, `environment` or `batch`. The first two keep agents apart."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for an advantage of your own."""

    def __post_init__(self) -> None:
        require_choice("advantage.normalization", self.normalization, ("identity", "mean", "mean_std", "asym_clip"))
        require_choice("advantage.grouping", self.grouping, ("task", "environment", "batch"))
        _within("advantage.turn_gamma", self.turn_gamma, 0, 1)
        _within("advantage.state_weight", self.state_weight, 0)

    @property
    def normalises_by_task(self) -> bool:
        return self.normalization != "identity" and self.grouping == "task"


@dataclass(frozen=True)
class FilterOptions:
    name: str = NONE
    """The filter: `none`, `std`, `std_rev`, `top_p`, or your own as `file.py:function`. `filter=NAME` is the same."""
    ratio: float = 1.0
    """For `std` and `std_rev`: the share of the groups to keep."""
    top_p: float = 0.9
    """For `top_p`: the share of the summed deviations to keep."""
    mode: str = "linear"
    """For `top_p`: add up the deviations themselves (`linear`), or their `softmax`."""
    include_zero: bool = True
    """Whether a group of equal rewards may be kept."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for a filter of your own."""

    def __post_init__(self) -> None:
        require_choice("filter.mode", self.mode, ("linear", "softmax"))
        for name in ("ratio", "top_p"):
            if not 0 < getattr(self, name) <= 1:
                raise UserError(f"filter.{name} is {getattr(self, name)}. Give a share above 0 and up to 1.")

    @property
    def active(self) -> bool:
        share = self.top_p if self.name == "top_p" else self.ratio
        return is_own(self.name) or (self.name != NONE and (share < 1 or not self.include_zero))

    def most_kept(self, groups: int) -> int:
        """Rounded first, since 0.29 * 100 is just under 29."""
        return math.floor(round(self.ratio * groups, 9)) if self.name in ("std", "std_rev") else groups


@dataclass(frozen=True)
class CurriculumOptions:
    """The two sizes are numbers of tasks. Left unset, they follow the batch size and the number of tasks."""

    name: str = RANDOM
    """The curriculum: `random`, `sfl`, `plr`, `robust_plr` or `accel`. `curriculum=NAME` is the same."""
    score: str = "learnability"
    """What makes a task worth playing: `learnability`, `positive_advantage` or `regret`."""
    success_threshold: float | None = None
    """The least reward of a success, also in `check` and `eval`. By default the `success` metric tells."""
    buffer_size: int | None = None
    """Tasks in the buffer. By default 16 batches, and for `sfl` 2, or a quarter of those scouted if that is less."""
    scout_size: int | None = None
    """For `sfl`: tasks that are played to refill the buffer, at most all. By default 8 batches, or 4 buffers."""
    refresh_interval: int = 16
    """For `sfl`: batches between refills."""
    buffer_ratio: float = 0.5
    """For `sfl`: the share of a batch that comes from the buffer."""
    replay_prob: float = 0.5
    """For PLR and ACCEL: the chance that a batch is a replay."""
    minimum_fill_ratio: float = 0.25
    """For PLR and ACCEL: how full the buffer must be before the first replay."""
    staleness: float = 0.3
    """For PLR and ACCEL: the share of a task's chance of a replay that comes from how long it has waited."""
    temperature: float = 1.0
    """For PLR and ACCEL: the rest of that chance goes by rank^(-1 / temperature)."""
    train_on_new: bool = True
    """For PLR and ACCEL: if false, fresh tasks and mutants are only scouted."""
    num_edits: int = 2
    """For `accel`: mutations from a task to its child."""

    def __post_init__(self) -> None:
        require_choice("curriculum.score", self.score, ("learnability", "positive_advantage", "regret"))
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


def _within(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{key} is {value}. Give a number {bounds}.")
