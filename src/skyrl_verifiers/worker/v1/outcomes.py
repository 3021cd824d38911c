"""Read a finished v1 episode. Verifiers calls some failures a success; none of them may become a reward."""

import math

import verifiers.v1 as vf

from skyrl_verifiers.worker.v1.chat_harness import COMMAND_REFUSED, REFUSED_KEY
from skyrl_verifiers.worker.v1.scoring import unusable_reward
from skyrl_verifiers.worker.wire import CALL_NUMBER_UNIT, TIMED_OUT, AgentOutcome, Outcome

OWN_TIME_LIMIT = "agent_timeout"
# The stop conditions of an agent's limits, as our stop reasons.
LIMITS = {
    "max_turns": "max_turns",
    OWN_TIME_LIMIT: TIMED_OUT,
    **{f"max_{kind}_tokens": "length" for kind in ("input", "output", "total")},
}


def outcome_of(episode: vf.Episode, complete: bool, base_url: str) -> Outcome:
    if any(trace.info.get(REFUSED_KEY) for trace in episode.traces):
        return Outcome(error=COMMAND_REFUSED, fatal=True)
    trained = [trace for trace in episode.traces if _is_policy(trace, base_url)]
    if not complete or not all(trace.ok for trace in trained):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        if not errors:
            return Outcome(error="The environment says that the episode is not complete.")
        return Outcome(error=f"{errors[-1].type}: {errors[-1].message}", traceback=errors[-1].traceback)
    if not trained:
        return Outcome(error="The policy played no trainable agent in the episode.")
    for trace in episode.traces:
        # The limit on the policy's own play is a rule of the environment, and Verifiers scores what was played.
        if trace.is_timeout and not (trace.stop_condition == OWN_TIME_LIMIT and _is_policy(trace, base_url)):
            return Outcome(error=f"The agent '{trace.agent.name}' ran out of time ({trace.stop_condition}).")
    if cause := next(filter(None, map(unusable_reward, trained)), None):
        return Outcome(error=cause)
    return Outcome(agents=[_agent_outcome(trace) for trace in trained])


def _is_policy(trace: vf.Trace, base_url: str) -> bool:
    client = trace.agent.config.client
    return trace.agent.trainable and client is not None and client.base_url == base_url


def _agent_outcome(trace: vf.Trace) -> AgentOutcome:
    # Branches repeat the calls of the history that they share.
    calls = {
        round(call.usage.cost / CALL_NUMBER_UNIT)
        for branch in trace.branches
        if branch.trainable
        for call in branch.calls
    }
    values = {**trace.metrics, **{name: reward.score for name, reward in trace.rewards.items()}}
    metrics = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
    cut_short, turn_rewards = LIMITS.get(trace.stop_condition), _turn_rewards(trace, len(calls))
    return AgentOutcome(trace.agent.name, trace.reward, sorted(calls), metrics, cut_short, turn_rewards)


def _turn_rewards(trace: vf.Trace, num_calls: int) -> list[float]:
    """Verifiers has no place for these, so an environment may use the same key for something else."""
    given = trace.info.get("turn_rewards")
    if not isinstance(given, list | tuple) or len(given) != num_calls:
        return []
    return list(given) if all(isinstance(value, int | float) and math.isfinite(value) for value in given) else []
