"""From what was seen of an environment to what is wrong with it."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from skyrl_verifiers.commands.check.audit import Audit
from skyrl_verifiers.commands.check.budget import REPLY_KEY, budget_findings, room_raises_reward
from skyrl_verifiers.commands.check.evidence import (
    ERROR,
    NEVER_SUCCEEDS,
    WARNING,
    Evidence,
    Finding,
    for_a_weak_model,
    groups_with_signal,
)
from skyrl_verifiers.commands.check.teacher import given_the_teacher
from skyrl_verifiers.config.method_rules import compares_samples
from skyrl_verifiers.config.resolve import require_comparison
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.estimates import share_of
from skyrl_verifiers.rollout.episodes import reward_errors
from skyrl_verifiers.rollout.extras import ORACLE
from skyrl_verifiers.rollout.output import generator_output
from skyrl_verifiers.rollout.scores import causes, source_name, success_rule, trajectories
from skyrl_verifiers.trainer.several_rows import check_forks

SEVERAL_ROWS = "several_rows"
# Warnings that more groups may clear, or turn into errors.
SURER_WITH_MORE = ("trivial_reply_wins", "length_only")
# Findings that a sound reward also gets, from a model that never succeeds.
SURER_WITH_ANSWERS = (*SURER_WITH_MORE, NEVER_SUCCEEDS, "constant_reward", "no_signal")
LITTLE_SIGNAL = 0.25
# Only below this share of groups with signal, and with successes rare, was a curriculum seen to help.
SPARSE = 0.1
# With no signal in so many groups, under one in ten has any, with 95% confidence.
ENOUGH_GROUPS = 32


def judge(evidence: Evidence, cfg: RunConfig) -> list[Finding]:
    found = [*_rows(evidence, cfg), *_failures(evidence, cfg), *_reward_errors(evidence)]
    if trajectories(evidence.episodes):
        audit = Audit(evidence, cfg.curriculum.success_threshold)
        found += [*budget_findings(evidence, cfg), *_signal(evidence, cfg, audit), *audit.findings()]
    found = given_the_teacher(found, cfg)
    return [replace(finding, environment=source_name(evidence.episodes[0].data_source)) for finding in found]


def needs_more_groups(evidence: Evidence, cfg: RunConfig) -> bool:
    """A few groups can look hopeless by chance. It is no chance if all failed, or if one episode is refused."""
    codes = {one.code for one in judge(evidence, cfg) if one.severity == ERROR or one.code in SURER_WITH_MORE}
    return bool(codes and SEVERAL_ROWS not in codes and trajectories(evidence.episodes))


def needs_answers(evidence: Evidence, cfg: RunConfig) -> bool:
    """Whether a finding turns on what a right answer earns, with no oracle to show it."""
    if not evidence.scripted or ORACLE in evidence.baselines:
        return False
    return any(one.code in SURER_WITH_ANSWERS for one in judge(evidence, cfg))


def _rows(evidence: Evidence, cfg: RunConfig) -> Iterator[Finding]:
    try:
        check_forks(evidence.episodes, cfg)
        generator_output(evidence.episodes, 0, cfg.generator.step_wise_trajectories, mask_truncated=False)
    except UserError as error:
        yield Finding(ERROR, SEVERAL_ROWS, str(error))


def _failures(evidence: Evidence, cfg: RunConfig) -> Iterator[Finding]:
    episodes = evidence.episodes
    found = causes(episodes)
    failed = sum(cause.episodes for cause in found)
    if failed:
        stops = failed == len(episodes) or failed / len(episodes) > cfg.rollout.max_failed_share
        result = (
            f"A run stops when over {cfg.rollout.max_failed_share:.0%} fail (rollout.max_failed_share)."
            if stops
            else "Training leaves them out after rollout.max_retries, and so never punishes a reply that causes this."
        )
        fix = "Fix the scorer, so that it scores every reply." if found[0].in_scoring else "Fix the cause."
        yield Finding(
            ERROR if stops else WARNING,
            "scorer_error" if found[0].in_scoring else "failed_episodes",
            f"{failed} of {len(episodes)} episodes failed. {found[0].cause.rstrip('.')}. {result} {fix}",
        )
    elif retried := [failure for episode in episodes for failure in episode.retried]:
        yield Finding(
            WARNING,
            "retried_episodes",
            f"{count(len(retried), 'attempt')} failed and had to be repeated. {retried[0].cause.rstrip('.')}. Fix the "
            "cause, or raise rollout.max_retries.",
        )


def _reward_errors(evidence: Evidence) -> Iterator[Finding]:
    scored = len(trajectories(evidence.episodes))
    for name, errors in reward_errors(evidence.episodes).items():
        advice = (
            f"It scored no reply at all, so the model may never give the format that it reads. "
            f"{for_a_weak_model(evidence)} If the format is right, fix the function."
            if errors.total() == scored
            else "That is right for a reply that it cannot parse. Otherwise, fix the function."
        )
        yield Finding(
            WARNING,
            "reward_error",
            f"The reward function '{name}' raised on {errors.total()} of {scored} episodes, and gave them 0 as "
            f"Verifiers does. {errors.most_common(1)[0][0].rstrip('.')}. {advice}",
        )


def _signal(evidence: Evidence, cfg: RunConfig, audit: Audit) -> Iterator[Finding]:
    episodes = evidence.episodes
    differing, groups = groups_with_signal(episodes)
    try:
        require_comparison(cfg)
    except UserError as error:
        yield Finding(ERROR, "no_signal", str(error))
        return
    compares = compares_samples(cfg.trainer.algorithm.advantage_estimator)
    if differing:
        high = share_of([[1.0]] * differing + [[0.0]] * (groups - differing)).high
        if differing / groups < LITTLE_SIGNAL and high is not None:
            rewards = [trajectory.reward for trajectory in trajectories(episodes)]
            sparse = differing / groups <= SPARSE and median(rewards) < max(rewards)
            other = "try curriculum=accel_sparse" if sparse and evidence.can_mutate else "change the tasks' difficulty"
            yield Finding(
                WARNING,
                "little_signal",
                f"Rewards differ in only {differing} of {groups} groups, and in at most {high:.0%} of all, so most of "
                f"a batch teaches nothing. Raise generator.n_samples_per_prompt, or {other}.",
            )
        return
    # A critic, or a baseline over the batch, also learns from rewards that differ only between tasks.
    varies = len({trajectory.reward for trajectory in trajectories(episodes)}) > 1
    if varies and not compares and not audit.is_constant():
        return
    cramped = room_raises_reward(evidence)
    if audit.is_constant() and not cramped:
        fix = (
            "Check that the reward function reads the reply, and check env.args."
            if audit.pays_in_full() or ORACLE in evidence.baselines
            else audit.or_the_reward()
        )
        yield Finding(
            ERROR,
            "constant_reward",
            "On each task, every reply got the same reward, also an empty one and junk. So there is nothing to learn "
            f"from. {fix}",
        )
        return
    rule, shortfall = success_rule(episodes, cfg.curriculum.success_threshold), audit.shortfall()
    scored = [episode for episode in episodes if episode.trajectories]
    if rule and not rule.unearned and not shortfall and all(map(rule.by, scored)):
        fix = "The model solves every task already: choose harder ones with env.args."
    elif cramped:
        fix = f"Longer replies earn more: raise {REPLY_KEY}."
    elif len({(episode.group, str(episode.trajectories[0].messages)) for episode in scored}) <= groups:
        fix = "A group's replies are all alike: raise generator.sampling_params.temperature."
        fix += f" {shortfall} {for_a_weak_model(evidence)}" if shortfall else ""
    else:
        fix = f"{shortfall or 'The model may be too weak to earn more.'} {for_a_weak_model(evidence)}"
    seen = f"Rewards differ in none of {groups} groups" if groups else "No task has two rewards that differ"
    yield Finding(ERROR, "no_signal", f"{seen}, so there is nothing to learn from. {fix}")
