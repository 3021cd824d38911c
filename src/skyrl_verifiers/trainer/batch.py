"""From a step's episodes to what is trained on: which rows, with which rewards, compared with which others.

Masking a failed row is not enough, as its reward would stay in the group's statistics. So it is left out.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import batched

from skyrl.train.dataset.preprocess import compute_prompt_boundaries
from skyrl.train.generators.base import GeneratorOutput
from skyrl.train.generators.utils import slice_generator_output

from skyrl_verifiers.algorithms.advantages import TOKEN_ESTIMATORS, token_rewards
from skyrl_verifiers.algorithms.groups import kept_groups, spread_metrics, spreads
from skyrl_verifiers.algorithms.own import OwnFilter
from skyrl_verifiers.algorithms.turns import observations
from skyrl_verifiers.config.method_rules import compares_samples
from skyrl_verifiers.config.methods import GIGPO
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.config.teacher import trains_on_reward
from skyrl_verifiers.rollout.output import FAILED, trajectory_ids
from skyrl_verifiers.types import Episode

Span = tuple[int, int]


@dataclass(frozen=True)
class Batch:
    """Each list has an entry for each row that is trained on. They are empty if the step has no update."""

    rows: list[int]
    """Where each one is in the generator's output."""
    groups: list[str]
    baselines: list[str]
    """Rows with the same name here are compared with each other."""
    scores: list[float]
    """The raw reward of each row's episode."""
    token_rewards: list[list[float]]
    states: list[list[str]]
    """For GiGPO alone: what the agent had just been told at each of its replies."""
    trainable: bool
    """Whether any row could be trained on, before the filter chose among them."""
    metrics: dict[str, float]


def build_batch(
    episodes: list[Episode], output: GeneratorOutput, uids: list[str], cfg: RunConfig, own: OwnFilter | None = None
) -> Batch:
    """`output` has the rows of `episodes`, less any that dynamic sampling dropped. `uids` names each row's group."""
    estimator = cfg.trainer.algorithm.advantage_estimator
    compared = compares_samples(estimator) or cfg.advantage.normalises_by_task or cfg.filter.active
    compared &= trains_on_reward(cfg)  # A lone survivor can still learn from a teacher.
    rows = candidates = trainable_rows(output, uids, compared and cfg.generator.n_samples_per_prompt > 1)
    groups = spreads(episodes)
    metrics = spread_metrics("rollout/in_group_", groups.values())
    if cfg.filter.active and candidates:
        offered = {uids[row]: groups[uids[row]] for row in candidates}
        deviations = {uid: spread.std for uid, spread in offered.items()}
        kept = own(offered) if own else kept_groups(deviations, cfg.filter, cfg.trainer.train_batch_size)
        rows = [row for row in candidates if uids[row] in kept]
        metrics |= spread_metrics("rollout/chosen_in_group_", (groups[uid] for uid in kept))
        metrics["filter/num_kept"] = len(kept)
    names, scores = baselines(output, uids), [output["rewards"][row] for row in rows]
    sources = {episode.group: episode.data_source for episode in episodes}
    # A group estimator only adds a row's rewards up again, and rounding would then tell equal episodes apart.
    by_turn = cfg.advantage.turn_rewards and estimator in TOKEN_ESTIMATORS
    rewards = (
        token_rewards(slice_generator_output(output, rows), scores, sources, cfg.advantage, by_turn) if rows else []
    )
    return Batch(
        rows=rows,
        groups=[uids[row] for row in rows],
        baselines=[names[row] for row in rows],
        scores=scores,
        token_rewards=rewards,
        states=_states(episodes, output, rows) if estimator == GIGPO else [],
        trainable=bool(candidates),
        metrics=metrics,
    )


def _states(episodes: list[Episode], output: GeneratorOutput, rows: list[int]) -> list[list[str]]:
    """From the messages and not the tokens, which are the same for any two images of one size."""
    parts = {
        name.to_string(): trajectory
        for episode, names in zip(episodes, trajectory_ids(episodes), strict=True)
        for name, trajectory in zip(names, episode.trajectories, strict=False)
    }
    return [observations(parts[output["trajectory_ids"][row].to_string()].messages) for row in rows]


def mini_batch_spans(batch: Batch, whole: dict[str, list[Span]], cfg: RunConfig) -> dict[str, list[Span]]:
    """Where the mini-batches lie among the rows that are left. `whole` is SkyRL's layout for all the rows."""
    sizes = {
        "policy_mini_batch_boundaries": cfg.trainer.policy_mini_batch_size,
        "policy_prompt_boundaries": 1,
        "critic_mini_batch_boundaries": cfg.trainer.critic_mini_batch_size,
    }
    if cfg.filter.active:  # The groups that are left make full mini-batches.
        return {key: spans_of_groups(batch.groups, size) for key, size in sizes.items() if key in whole}
    return {key: spans_after_removal(whole[key], batch.rows) for key in sizes if key in whole}


def scored_rows(output: GeneratorOutput) -> list[int]:
    return [row for row, reason in enumerate(output["stop_reasons"]) if reason != FAILED]


def baselines(output: GeneratorOutput, uids: list[str]) -> list[str]:
    """For each row, the name of the rows that it is compared with: those of the same task and agent."""
    return [f"{uid}/{agent}" for uid, agent in zip(uids, output["agents"], strict=True)]


def trainable_rows(output: GeneratorOutput, uids: list[str], needs_peers: bool) -> list[int]:
    """Less the failed rows, and less lone survivors, whose advantage SkyRL would make their raw reward."""
    rows, names = scored_rows(output), baselines(output, uids)
    members: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        members[names[row]].add(output["trajectory_ids"][row].repetition_id)
    return [row for row in rows if len(members[names[row]]) > 1 or not needs_peers]


def spans_after_removal(spans: list[Span], kept: list[int]) -> list[Span]:
    """Where consecutive spans of rows lie once only `kept` remain. A span with nothing left is dropped."""
    owner = {row: index for index, (start, end) in enumerate(spans) for row in range(start, end)}
    return compute_prompt_boundaries([owner[row] for row in kept])


def spans_of_groups(uids: list[str], size: int) -> list[Span]:
    """Where the rows lie when their groups are taken `size` at a time. The last span may have fewer."""
    return [(groups[0][0], groups[-1][1]) for groups in batched(compute_prompt_boundaries(uids), size)]
