"""Join what the gateway sampled to what the environment made of it."""

from collections import Counter
from dataclasses import replace

from skyrl_verifiers.rollout.history import branches
from skyrl_verifiers.rollout.rows import place_rewards, turns_to_rows
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.types import Episode, Failure, FailureKind, Message, Trajectory
from skyrl_verifiers.worker.wire import AgentOutcome, Outcome

PROMPT_TOO_LONG = (
    "The opening prompt leaves no room for a reply. Raise generator.max_input_length, trainer.max_prompt_length or "
    "rollout.max_episode_tokens."
)


def join_all(sessions: list[Session], outcomes: list[Outcome]) -> list[list[Trajectory] | Failure]:
    """Of episodes that were scored together."""
    results = [join(sessions[at if one.host is None else one.host], one) for at, one in enumerate(outcomes)]
    seen_here = (join(session, outcome) for session, outcome in zip(sessions, outcomes, strict=True) if session.failure)
    kept = (result for result, outcome in zip(results, outcomes, strict=True) if not outcome.dropped)
    failures = [result for result in (*seen_here, *kept) if isinstance(result, Failure)]
    # One that playing again may cure, if there is any.
    failure = min(failures, key=lambda failure: failure.kind == FailureKind.SCORER, default=None)
    # The others' rewards would be relative to a group that is not the one trained on.
    return [failure] * len(results) if failure and any(outcome.relative for outcome in outcomes) else results


def join(session: Session, outcome: Outcome) -> list[Trajectory] | Failure:
    # An agent may never get a turn, as when the other player folds first.
    agents = [agent for agent in outcome.agents if agent.calls]
    if session.failure:
        return replace(session.failure, traceback=outcome.traceback, messages=_transcript(session))
    cause = outcome.error
    if cause is None and not agents:
        cause = PROMPT_TOO_LONG if session.cutoffs else "The environment ended the episode without calling the policy."
    if cause is None and any(number not in session.calls for agent in agents for number in agent.calls):
        cause = "The environment reported a model call that the gateway did not serve."
    if cause is not None:
        kind = FailureKind.SCORER if outcome.in_scoring else FailureKind.ENVIRONMENT
        return Failure(cause, outcome.traceback, _transcript(session), kind)
    return [_trajectory(session, agent) for agent in agents]


def rescorings(session: Session, outcome: Outcome) -> list[Failure]:
    return [Failure(one.cause, one.traceback, _transcript(session), FailureKind.SCORER) for one in outcome.rescored]


def zero_truncated(episode: Episode) -> Episode:
    zeroed = [
        item if item.stop_reason == "stop" else replace(item, reward=0.0, turn_rewards=[])
        for item in episode.trajectories
    ]
    return replace(episode, trajectories=zeroed)


def reward_errors(episodes: list[Episode]) -> dict[str, Counter[str]]:
    """For each reward function that raised, how many episodes had each error."""
    found: dict[str, Counter[str]] = {}
    for trajectory in (trajectory for episode in episodes for trajectory in episode.trajectories):
        for name, error in trajectory.reward_errors.items():
            found.setdefault(name, Counter())[error] += 1
    return found


def _transcript(session: Session) -> list[Message]:
    return session.calls[max(session.calls)].messages if session.calls else []


def _trajectory(session: Session, agent: AgentOutcome) -> Trajectory:
    calls = [session.calls[number] for number in agent.calls]
    last, turns = calls[-1], [call.turn for call in calls if call.turn]
    earned = agent.turn_rewards
    if earned and not session.classic:  # In v1 they are shares of the reward. Classic steps stand apart from it.
        earned = [*earned[:-1], agent.reward - sum(earned[:-1])]
    return Trajectory(
        agent=agent.name,
        reward=agent.reward,
        rows=turns_to_rows(turns),
        stop_reason=session.cutoffs.get(last.conversation) or agent.cut_short or last.finish_reason,
        num_turns=len(calls),
        num_tokens=sum(call.reply_tokens for call in calls),
        metrics=agent.metrics,
        messages=last.messages,
        turn_rewards=place_rewards(turns, earned) if turns and earned else [],
        reward_errors=agent.reward_errors,
        branches=branches(calls),
    )
