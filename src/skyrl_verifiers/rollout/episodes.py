"""Join what the gateway sampled to what the environment made of it."""

from collections import Counter
from dataclasses import replace

from skyrl_verifiers.rollout.rows import last_tokens, turns_to_rows
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.types import Episode, Failure, Message, Trajectory, Turn, TurnReward
from skyrl_verifiers.worker.wire import AgentOutcome, Outcome

PROMPT_TOO_LONG = (
    "The opening prompt leaves no room for a reply. Raise generator.max_input_length, trainer.max_prompt_length or "
    "rollout.max_episode_tokens."
)


def join_all(sessions: list[Session], outcomes: list[Outcome]) -> list[list[Trajectory] | Failure]:
    """Of episodes that were scored together."""
    results = list(map(join, sessions, outcomes))
    failures = [result for result in results if isinstance(result, Failure)]
    failure = min(failures, key=lambda failure: failure.in_scoring, default=None)  # One that playing again may cure.
    # The others' rewards would be relative to a group that is not the one trained on.
    return [failure] * len(results) if failure and any(outcome.relative for outcome in outcomes) else results


def join(session: Session, outcome: Outcome) -> list[Trajectory] | Failure:
    # A seat may never get a turn, as when the other player folds first.
    seats = [seat for seat in outcome.agents if seat.calls]
    cause = session.failure or outcome.error
    if cause is None and not seats:
        cause = PROMPT_TOO_LONG if session.cutoffs else "The environment ended the episode without calling the policy."
    if cause is None and any(number not in session.calls for seat in seats for number in seat.calls):
        cause = "The environment reported a model call that the gateway did not serve."
    if cause is not None:
        return Failure(cause, outcome.traceback, _transcript(session), outcome.in_scoring and not session.failure)
    return [_trajectory(session, seat) for seat in seats]


def rescorings(session: Session, outcome: Outcome) -> list[Failure]:
    return [Failure(one.cause, one.traceback, _transcript(session), in_scoring=True) for one in outcome.rescored]


def reward_errors(episodes: list[Episode]) -> dict[str, Counter[str]]:
    """For each reward function that raised, how many episodes had each error."""
    found: dict[str, Counter[str]] = {}
    for trajectory in (trajectory for episode in episodes for trajectory in episode.trajectories):
        for name, error in trajectory.reward_errors.items():
            found.setdefault(name, Counter())[error] += 1
    return found


def _transcript(session: Session) -> list[Message]:
    return session.calls[max(session.calls)].messages if session.calls else []


def _trajectory(session: Session, seat: AgentOutcome) -> Trajectory:
    calls = [session.calls[number] for number in seat.calls]
    last, turns = calls[-1], [call.turn for call in calls]
    earned = seat.turn_rewards
    if earned and not session.classic:  # In v1 they are shares of the reward. Classic steps stand apart from it.
        earned = [*earned[:-1], seat.reward - sum(earned[:-1])]
    return Trajectory(
        seat=seat.name,
        reward=seat.reward,
        rows=turns_to_rows(turns),
        stop_reason=session.cutoffs.get(last.conversation) or seat.cut_short or last.turn.finish_reason,
        num_turns=len(calls),
        metrics=seat.metrics,
        messages=last.messages,
        turn_rewards=place_rewards(turns, earned) if earned else [],
        reward_errors=seat.reward_errors,
    )


def place_rewards(turns: list[Turn], rewards: list[float]) -> list[TurnReward]:
    """Each reward on the last token that its turn sampled. A turn that sampled none passes its reward on."""
    ends = last_tokens(turns)
    placed: list[TurnReward] = []
    owed = 0.0
    for number, (_, reward) in enumerate(zip(turns, rewards, strict=True)):
        owed += reward
        if number in ends:
            placed.append(TurnReward(*ends[number], owed))
            owed = 0.0
    if placed:  # No later turn is left to take it.
        placed[-1] = replace(placed[-1], reward=placed[-1].reward + owed)
    return placed
