"""Read a finished v1 episode. Verifiers calls some failures a success; none of them may become a reward."""

import math
from dataclasses import replace
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.worker.adapter import NotAllowed
from skyrl_verifiers.worker.scoring import Scorecard
from skyrl_verifiers.worker.v1.chat_harness import COMMAND_REFUSED, REFUSED_KEY
from skyrl_verifiers.worker.v1.release_internals import kept_usages, reward_parts
from skyrl_verifiers.worker.v1.scoring import unusable_reward
from skyrl_verifiers.worker.wire import CALL_NUMBER_UNIT, TIMED_OUT, AgentOutcome, Outcome

OWN_TIME_LIMIT = "agent_timeout"
# The stop conditions of an agent's limits, as our stop reasons.
LIMITS = {
    "max_turns": "max_turns",
    OWN_TIME_LIMIT: TIMED_OUT,
    "harness_timeout": TIMED_OUT,  # As 0.2 calls it. In 0.3 it is an error.
    **{f"max_{kind}_tokens": "length" for kind in ("input", "output", "total")},
}


def outcome_of(episode: vf.Episode, complete: bool, base_url: str) -> Outcome:
    if refusal := refusal_of(episode.traces):
        return refusal
    trained = [trace for trace in episode.traces if _is_policy(trace, base_url)]
    if not complete or not all(trace.ok for trace in trained):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        return failure_of(errors) if errors else Outcome(error="The environment says that the episode is not complete.")
    # An environment may go on without a judge or an opponent whose model was down.
    if down := [one for trace in episode.traces if not trace.ok for one in trace.errors if one.type == "ProviderError"]:
        return failure_of(down)
    if not trained:
        return Outcome(error="The policy played no trainable agent in the episode.")
    for trace in episode.traces:
        # The limit on the policy's own play is a rule of the environment, and Verifiers scores what was played.
        by_its_rules = trace.stop_condition == OWN_TIME_LIMIT and _is_policy(trace, base_url)
        if getattr(trace, "is_timeout", False) and not by_its_rules:
            return Outcome(error=f"The agent '{trace.agent.name}' ran out of time ({trace.stop_condition}).")
    if cause := next(filter(None, map(unusable_reward, trained)), None):
        return Outcome(error=cause)
    return Outcome(agents=[agent_outcome(trace.agent.name, trace) for trace in trained])


def refusal_of(traces: list[vf.Trace]) -> Outcome | None:
    """What the environment was not allowed to do, which stops the run."""
    if any(trace.info.get(REFUSED_KEY) for trace in traces):
        return Outcome(error=COMMAND_REFUSED, fatal=True)
    errors = (error for trace in traces for error in trace.errors)
    return next((Outcome(error=one.message, fatal=True) for one in errors if one.type == NotAllowed.__name__), None)


def failure_of(errors: list[Any]) -> Outcome:
    return Outcome(error=f"{errors[-1].type}: {errors[-1].message}", traceback=errors[-1].traceback)


def as_scored(outcome: Outcome, card: Scorecard) -> Outcome:
    return replace(outcome, in_scoring=bool(card.failure and outcome.error), rescored=card.rescored)


def _is_policy(trace: vf.Trace, base_url: str) -> bool:
    client = trace.agent.config.client
    return trace.agent.trainable and client is not None and client.base_url == base_url


def agent_outcome(agent: str, trace: vf.Trace) -> AgentOutcome:
    calls = {round(usage.cost / CALL_NUMBER_UNIT) for usage in kept_usages(trace)}
    values = {**trace.metrics, **{name: score for name, score, _ in reward_parts(trace)}}
    metrics = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
    cut_short, turn_rewards = LIMITS.get(trace.stop_condition), _turn_rewards(trace, len(calls))
    return AgentOutcome(agent, trace.reward, sorted(calls), metrics, cut_short, turn_rewards)


def _turn_rewards(trace: vf.Trace, num_calls: int) -> list[float]:
    """Verifiers has no place for these, so an environment may use the same key for something else."""
    given = trace.info.get("turn_rewards")
    if not isinstance(given, list | tuple) or len(given) != num_calls:
        return []
    return list(given) if all(isinstance(value, int | float) and math.isfinite(value) for value in given) else []
