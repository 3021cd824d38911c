"""Which losses, estimators, filters and curricula work together, and which choices would do nothing."""

import math
import sys
from collections.abc import Container, Iterator

from skyrl_verifiers.config import placement
from skyrl_verifiers.config.functions import ADVANTAGE_KEY, FILTER_KEY, LOSS_KEY, is_own
from skyrl_verifiers.config.keys import default_values
from skyrl_verifiers.config.methods import GIGPO, LOSS_PREFIX, RANDOM, TURN_ESTIMATORS, TURN_GRPO
from skyrl_verifiers.config.registry import CURRICULA, LOSSES
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError

GROUP_ESTIMATORS = ("grpo", "rloo", "maxrl", TURN_GRPO, GIGPO)
A = "trainer.algorithm"
SAMPLES = "generator.n_samples_per_prompt"
REPLAYING = ("plr", "robust_plr", "accel")
SIDES = ("low", "high")
# Each key, and the presets that read it.
READ_BY = {
    "algo.anchor": ("ppo", *LOSSES),  # A warning names the first.
    "algo.dual_clip_loss": ("ppo",),
    **dict.fromkeys(("algo.tis_lower_bound", "algo.tis_upper_bound"), ("tis",)),
    **dict.fromkeys(("algo.topr_positive_weight", "algo.topr_negative_weight"), ("topr",)),
    "algo.cispo_use_unified_mask": ("cispo",),
    "algo.kimi15_tau": ("kimi15",),
    "filter.ratio": ("std", "std_rev"),
    **dict.fromkeys(("filter.top_p", "filter.mode"), ("top_p",)),
    "filter.include_zero": ("std", "std_rev", "top_p"),
    **{f"curriculum.{key}": tuple(CURRICULA) for key in ("score", "buffer_size")},
    **{f"curriculum.{key}": ("sfl",) for key in ("scout_size", "refresh_interval", "buffer_ratio")},
    **{
        f"curriculum.{key}": REPLAYING
        for key in ("replay_prob", "minimum_fill_ratio", "staleness", "temperature", "train_on_new")
    },
    "curriculum.num_edits": ("accel",),
}
# SkyRL's keys, the preset that reads each, and SkyRL's losses that do.
BOUNDS_READ_BY = {
    **{f"{A}.eps_clip_{side}": ("ppo", ("regular", "dual_clip", "gspo", "clip_cov", "rollout_is")) for side in SIDES},
    f"{A}.clip_ratio_c": ("ppo", ("dual_clip",)),
    **{f"{A}.cispo.cispo_eps_clip_{side}": ("cispo", ("cispo",)) for side in SIDES},
}
# Each key, and the estimators that read it.
ESTIMATED_BY = {"advantage.turn_gamma": TURN_ESTIMATORS, "advantage.state_weight": (GIGPO,)}
ARGUMENTS = {LOSS_KEY: "algo.args", ADVANTAGE_KEY: "advantage.args", FILTER_KEY: "filter.args"}


def compares_samples(estimator: str) -> bool:
    return estimator in GROUP_ESTIMATORS or is_own(estimator)


def check(cfg: RunConfig) -> None:
    for rules in (_loss_conflicts, _advantage_conflicts, _filter_conflicts, _curriculum_conflicts):
        for conflict in rules(cfg):
            raise UserError(conflict)


def warnings_about(cfg: RunConfig, chosen: Container[str]) -> list[str]:
    """`chosen` has the keys that the user set."""
    algorithm, found = cfg.trainer.algorithm, []
    updates = mini_batches(cfg, cfg.trainer.policy_mini_batch_size) * cfg.trainer.update_epochs_per_batch
    weighted = cfg.algo.name == "topr" and cfg.algo.topr_positive_weight != cfg.algo.topr_negative_weight
    if cfg.algo.name in LOSSES and updates == 1 and not weighted and not cfg.trainer.fully_async.enabled:
        found.append(
            f"With one update a batch, algo={cfg.algo.name} gives the same gradient as any other algo, up to its "
            "weights. Raise trainer.update_epochs_per_batch, or lower trainer.policy_mini_batch_size."
        )
    if cfg.advantage.normalization != "identity" and algorithm.advantage_estimator in GROUP_ESTIMATORS:
        found.append(
            f"{algorithm.advantage_estimator} compares rewards within a task anyway, which undoes most of "
            "advantage.normalization. That key is meant for gae and reinforce++."
        )
    if algorithm.advantage_batch_normalize:
        found.append(f"{A}.advantage_batch_normalize counts padding and observations. advantage.whiten=true does not.")
    value, default = placement.reading(cfg), default_values()
    for key, readers in READ_BY.items():
        group = key.partition(".")[0]
        read = value(f"{group}.name") in readers or (key == "algo.anchor" and is_own(cfg.algo.name))
        if not read and value(key) != default[key]:
            found.append(f"{key} does nothing with {group}={value(f'{group}.name')}. It is for {group}={readers[0]}.")
    estimator = algorithm.advantage_estimator
    for key, readers in ESTIMATED_BY.items():
        if key in chosen and value(key) != default[key] and estimator not in readers:
            found.append(f"{key} does nothing with {ADVANTAGE_KEY}={estimator}. It is for algo={readers[0]}.")
    if estimator in (TURN_GRPO, GIGPO) and algorithm.gamma != 1:
        found.append(f"{A}.gamma does nothing with {estimator}, which discounts by advantage.turn_gamma.")
    for key, arguments in ARGUMENTS.items():
        if value(arguments) and not is_own(value(key)):
            found.append(f"{arguments} does nothing with {key}={value(key)}. It is for a function of your own.")
    for key, (ours, skyrls) in BOUNDS_READ_BY.items():
        read = cfg.algo.name == ours or algorithm.policy_loss_type in skyrls
        if key in chosen and value(key) != default[key] and not read:
            found.append(f"{key} does nothing with the loss {algorithm.policy_loss_type}. It is for algo={ours}.")
    if cfg.filter.name == "std_rev" and cfg.filter.include_zero and algorithm.advantage_estimator in GROUP_ESTIMATORS:
        found.append(
            f"filter=std_rev keeps groups of equal rewards first, and {algorithm.advantage_estimator} learns nothing "
            "from those. Set filter.include_zero=false."
        )
    return found


def mini_batches(cfg: RunConfig, size: int) -> int:
    """Of `size` tasks each, in one batch. With filter=top_p there may be fewer."""
    return math.ceil(cfg.filter.most_kept(cfg.trainer.train_batch_size) / size)


def _loss_conflicts(cfg: RunConfig) -> Iterator[str]:
    name, algorithm = cfg.algo.name, cfg.trainer.algorithm
    loss = algorithm.policy_loss_type
    if not cfg.algo.is_loss:
        if loss.startswith(LOSS_PREFIX):
            yield f"Leave {A}.policy_loss_type={loss} out, and choose it with algo={loss.removeprefix(LOSS_PREFIX)}."
        return
    if loss != LOSS_PREFIX + name:
        yield f"algo={name} and {A}.policy_loss_type={loss} each choose the loss. Leave one out, or set algo=none."
    if algorithm.advantage_batch_normalize:
        yield f"algo={name} cannot work with {A}.advantage_batch_normalize. Set advantage.whiten=true in its place."
    if cfg.trainer.fully_async.enabled and cfg.algo.anchor != "rollout":
        yield "trainer.fully_async.enabled keeps no old policy for algo.anchor=old. Set algo.anchor=rollout."
    if cfg.algo.anchor == "rollout" and (algorithm.use_tis or algorithm.off_policy_correction.tis_ratio_type):
        yield (
            f"algo.anchor=rollout and {A}.off_policy_correction.tis_ratio_type (or use_tis) would both correct for "
            "the sampler. Leave one out."
        )
    if name == "ppo" and (min(algorithm.eps_clip_low, algorithm.eps_clip_high) < 0 or algorithm.clip_ratio_c < 1):
        yield f"For algo=ppo, {A}.eps_clip_low and eps_clip_high must be at least 0, and clip_ratio_c at least 1."
    if name == "cispo" and min(algorithm.cispo.cispo_eps_clip_low, algorithm.cispo.cispo_eps_clip_high) < 0:
        yield f"For algo=cispo, {A}.cispo.cispo_eps_clip_low and cispo_eps_clip_high must be at least 0."
    if name == "cispo" and algorithm.cispo.cispo_anchor == "rollout" != cfg.algo.anchor:
        yield f"algo=cispo does not read {A}.cispo.cispo_anchor. Set algo.anchor=rollout."


def _advantage_conflicts(cfg: RunConfig) -> Iterator[str]:
    method, name = cfg.advantage.normalization, cfg.algo.name
    if name in TURN_ESTIMATORS and (estimator := cfg.trainer.algorithm.advantage_estimator) != name:
        yield f"algo={name} and {ADVANTAGE_KEY}={estimator} each choose the advantage. Leave one out, or set algo=none."
    if cfg.advantage.normalises_by_task and cfg.generator.n_samples_per_prompt == 1:
        yield f"advantage.normalization={method} by task makes every reward 0 with {SAMPLES}=1. Change either."
    if method != "identity" and cfg.trainer.algorithm.advantage_estimator == "maxrl":
        yield (
            f"{A}.advantage_estimator=maxrl divides by the mean reward, which advantage.normalization={method} "
            "takes away. Leave one out."
        )


def _filter_conflicts(cfg: RunConfig) -> Iterator[str]:
    options, batch = cfg.filter, cfg.trainer.train_batch_size
    if not options.active:
        return
    if cfg.generator.n_samples_per_prompt == 1:
        yield f"filter={options.name} compares the rewards of a task's samples. Raise {SAMPLES}, or set filter=none."
    if cfg.trainer.algorithm.dynamic_sampling.type is not None:
        yield f"filter={options.name} and {A}.dynamic_sampling.type both choose the groups. Leave one out."
    if options.most_kept(batch) == 0:
        yield f"filter.ratio={options.ratio} keeps none of trainer.train_batch_size={batch} groups. Raise either."


def _curriculum_conflicts(cfg: RunConfig) -> Iterator[str]:
    options, batch = cfg.curriculum, cfg.trainer.train_batch_size
    if options.name == RANDOM:
        return
    options = options.sized(batch, tasks=sys.maxsize)
    assert options.buffer_size is not None
    chosen = f"curriculum={options.name}"
    if cfg.generator.n_samples_per_prompt == 1:
        yield f"{chosen} scores a task by comparing its samples. Raise {SAMPLES}, or set curriculum=random."
    if cfg.trainer.fully_async.enabled:
        yield f"{chosen} needs each batch's rewards before the next, so not trainer.fully_async.enabled. Leave one out."
    needed = options.least_buffer(batch)
    if options.buffer_size < needed:
        yield (
            f"curriculum.buffer_size={options.buffer_size} is under the {needed} tasks that a batch of "
            f"trainer.train_batch_size={batch} takes from it. Change either."
        )
    if options.name == "sfl":
        if not needed:
            yield f"curriculum.buffer_ratio takes no task for trainer.train_batch_size={batch}. Raise either."
        if (options.scout_size or 0) <= options.buffer_size:
            yield f"{chosen} has nothing to choose from unless curriculum.scout_size is over curriculum.buffer_size."
    elif options.replay_prob == 0 and not options.train_on_new:
        yield "With curriculum.replay_prob=0 and curriculum.train_on_new=false nothing is trained on. Change either."
