"""How much room the episodes took, and which limits would fit them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from skyrl_verifiers.commands.check.evidence import ERROR, WARNING, Evidence, Finding, groups_with_signal
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.errors import count
from skyrl_verifiers.estimates import paired_gain
from skyrl_verifiers.rollout.scores import by_task, reward_of, success_rule, trajectories
from skyrl_verifiers.types import Episode, Turn

REPLY_KEY = "generator.sampling_params.max_generate_length"
INPUT_KEY, EPISODE_KEY, TURNS_KEY = "generator.max_input_length", "rollout.max_episode_tokens", "rollout.max_turns"
WINDOW_KEY = "generator.inference_engine.engine_init_kwargs.max_model_len"
SOME, HALF, NEARLY_ALL = 0.1, 0.5, 0.98
# Few episodes were seen, so a limit leaves this much room over the longest.
MARGIN = 1.25


@dataclass(frozen=True)
class Budget:
    replies_cut: float | None
    longest_reply: int
    longest_input: int
    limits_that_fit: dict[str, int | None]
    """None where the episodes did not show how much is needed."""


def turns_of(episodes: list[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def share_cut(turns: list[Turn]) -> float:
    return fmean(turn.finish_reason != "stop" for turn in turns)


def budget_of(evidence: Evidence, cfg: RunConfig) -> Budget:
    own, roomy = turns_of(evidence.episodes), turns_of(evidence.roomy_episodes)
    turns, limit = own + roomy, cfg.generator.sampling_params.max_generate_length
    finished = [len(turn.token_ids) for turn in turns if turn.finish_reason == "stop"]
    seen_whole = finished and share_cut(roomy or own) <= SOME
    reply = max(*finished, evidence.oracle_tokens) if seen_whole else evidence.oracle_tokens
    whole = bool(turns) and not _out_of_context(evidence, limit)
    longest_input = max((len(turn.prompt_ids) for turn in turns), default=0)
    fits = {
        REPLY_KEY: reply or None,
        INPUT_KEY: longest_input if whole else None,
        EPISODE_KEY: longest_input + max(reply, *(len(turn.token_ids) for turn in turns)) if whole else None,
    }
    return Budget(
        share_cut(own) if own else None,
        max((len(turn.token_ids) for turn in own), default=0),
        max((len(turn.prompt_ids) for turn in own), default=0),
        {key: value and math.ceil(value * MARGIN) for key, value in fits.items()},
    )


def budget_findings(evidence: Evidence, cfg: RunConfig) -> Iterator[Finding]:
    played, limit = trajectories(evidence.episodes), cfg.generator.sampling_params.max_generate_length
    rule = success_rule(evidence.episodes, cfg.curriculum.success_threshold)
    solves = rule is not None and any(map(rule.by, evidence.episodes))
    cut = fmean(trajectory.stop_reason != "stop" for trajectory in played)
    masked = cfg.generator.apply_overlong_filtering or cfg.generator.zero_reward_on_non_stop

    def severity(share: float) -> str:
        """A model that rambles is cut off too, and learns to stop. That needs some episodes that are not."""
        if share >= NEARLY_ALL and (masked or not solves):
            return ERROR
        differing, groups = groups_with_signal(evidence.episodes)
        room_helps = room_raises_reward(evidence) or not evidence.roomy_episodes
        return ERROR if share >= HALF and groups and not differing and room_helps else WARNING

    share = fmean(turn.finish_reason != "stop" and len(turn.token_ids) >= limit for turn in turns_of(evidence.episodes))
    if evidence.oracle_tokens > limit:
        cause = f"The oracle's replies take up to {evidence.oracle_tokens} tokens, and replies are cut off at {limit}."
        hopeless = not solves and evidence.oracle_tokens > limit + 1
        yield Finding(ERROR if hopeless else WARNING, "reply_limit", f"{cause} {_raise_reply_limit(evidence, cfg)}")
    elif share >= SOME:
        cause = f"{share:.0%} of the replies are cut off at {limit} tokens.{_with_more_room(evidence)}"
        yield Finding(severity(share), "reply_limit", f"{cause} {_raise_reply_limit(evidence, cfg)}")
    if (share := _out_of_context(evidence, limit) / len(played)) >= SOME:
        total = cfg.rollout.max_episode_tokens
        keys = f"{INPUT_KEY} (now {cfg.generator.max_input_length})" + (
            f" and {EPISODE_KEY} (now {total})" if total else ""
        )
        yield Finding(
            severity(share),
            "context_limit",
            f"{share:.0%} of the episodes run out of context, or of the environment's own tokens. Raise {keys}. The "
            f"model's window, or {WINDOW_KEY}, bounds them.",
        )
    if (share := fmean(trajectory.stop_reason == "max_turns" for trajectory in played)) >= HALF:
        key = (
            f"{TURNS_KEY} (now {cfg.rollout.max_turns})"
            if cfg.rollout.max_turns
            else "the agent's max_turns in env.args"
        )
        cause = f"{share:.0%} of the episodes run out of turns."
        if masked:
            cause += " With generator.apply_overlong_filtering or zero_reward_on_non_stop, those teach nothing."
        yield Finding(ERROR if masked and cut == 1 else WARNING, "turn_limit", f"{cause} Raise {key}.")


def _out_of_context(evidence: Evidence, limit: int) -> int:
    """The trajectories that were cut off for length, but not by the limit on a reply."""
    masks = (
        trajectory.rows[-1].loss_mask
        for trajectory in trajectories(evidence.episodes)
        if trajectory.stop_reason == "length" and trajectory.rows
    )
    return sum(len(mask) < limit or not all(mask[-limit:]) for mask in masks)


def room_raises_reward(evidence: Evidence) -> bool:
    tight, roomy = (by_task(episodes, reward_of) for episodes in (evidence.episodes, evidence.roomy_episodes))
    return any(max(rewards) > max(tight[key]) for key, rewards in roomy.items() if key in tight)


def _with_more_room(evidence: Evidence) -> str:
    gain = paired_gain(by_task(evidence.episodes, reward_of), by_task(evidence.roomy_episodes, reward_of))
    if gain is None or not (roomy := turns_of(evidence.roomy_episodes)):
        return ""
    doubt = ", a change that could be noise" if gain.could_be_noise and gain.change.mean else ""
    return (
        f" With {evidence.roomy_limit}, {share_cut(roomy):.0%} are, and the reward on "
        f"{count(gain.change.tasks, 'task')} goes from {gain.before.mean:.3f} to {gain.after.mean:.3f}{doubt}."
    )


def _raise_reply_limit(evidence: Evidence, cfg: RunConfig) -> str:
    fit = budget_of(evidence, cfg).limits_that_fit[REPLY_KEY]
    if fit and fit > cfg.generator.sampling_params.max_generate_length:
        return f"If an answer needs the room, set {REPLY_KEY}={fit}."
    return f"If an answer needs the room, raise {REPLY_KEY}. Otherwise the model rambles, and has to learn to stop."
