"""Play a classic task's episodes, and score together those that ended."""

import asyncio
import json
import math
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.classic.apis import PromptApi, Rollout, RubricScore, StateApi
from skyrl_verifiers.worker.classic.lifecycle import LIFECYCLE, Lifecycle
from skyrl_verifiers.worker.classic.rubrics import gives_rewards, require_finite
from skyrl_verifiers.worker.classic.scoring import run_scorer
from skyrl_verifiers.worker.judge_calls import keeping_ledger
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard
from skyrl_verifiers.worker.tasks import classic_row
from skyrl_verifiers.worker.wire import CALL_PREFIX, TIMED_OUT, AgentOutcome, Outcome


@dataclass
class EpisodeInPlay:
    id: str
    card: Scorecard
    life: Lifecycle = field(default_factory=Lifecycle)
    rollout: Rollout | None = None
    outcome: Outcome = field(default_factory=Outcome)

    async def roll_out(self, play: Callable[[], Awaitable[Rollout]]) -> Exception | None:
        """In a task of its own. An error is kept as its outcome, and returned."""
        LIFECYCLE.set(life := self.life)
        SCORECARDS.set([self.card])  # An environment may score in mid-episode.
        try:
            try:
                with keeping_ledger():  # Another episode's answer to the same question is none for this one.
                    rollout = await play()
                life.state = self.card.state = rollout.state
            finally:
                await life.clean_up()
            if life.errors:
                raise life.errors[0]
            self.rollout = rollout
        except Exception as error:
            self.outcome = Outcome(error=describe(error), traceback=traceback.format_exc())
            return error
        return None


@dataclass(frozen=True)
class GroupPlayer:
    env: Any
    api: StateApi | PromptApi
    compares: bool
    retries: int

    async def play(self, payload: str, episode_ids: list[str]) -> list[Outcome]:
        episodes = [EpisodeInPlay(episode_id, Scorecard(self.retries)) for episode_id in episode_ids]
        try:
            async with asyncio.TaskGroup() as group:  # If it is cancelled, it waits for each episode's clean-up.
                for episode in episodes:
                    group.create_task(self._roll_out(payload, episode))
            await self._score([(episode, episode.rollout) for episode in episodes if episode.rollout])
        finally:
            for episode in episodes:
                # The rubric of a group finds a member's only by a state that has come back through the group.
                owner = self.env if episode.rollout else episode.life.env or self.env
                await episode.life.clean_up_rubric(owner.rubric)
        return [replace(episode.outcome, relative=self.compares) for episode in episodes]

    async def _roll_out(self, payload: str, episode: EpisodeInPlay) -> None:
        await episode.roll_out(lambda: self.api.roll_out(classic_row(json.loads(payload)), episode.id))

    async def _score(self, ended: list[tuple[EpisodeInPlay, Rollout]]) -> None:
        if not ended:
            return
        SCORECARDS.set(cards := [episode.card for episode, _ in ended])

        async def score() -> list[RubricScore]:
            scores = await self.api.score([rollout for _, rollout in ended])
            for card, one in zip(cards, scores, strict=True):
                if not card.failure:
                    require_finite("rubric", one.reward, *(step for step in one.steps if step is not None))
            return scores

        scores = await run_scorer(
            "rubric", score, cards, pays=lambda given: any(one.reward > 0 for one in given if one.reward)
        )
        for index, (episode, rollout) in enumerate(ended):
            card = episode.card
            if card.failure:
                outcome = Outcome(error=card.failure.cause, traceback=card.failure.traceback, in_scoring=True)
            else:
                assert scores is not None
                rewarded = gives_rewards(episode.life.env or self.env)
                outcome = Outcome([agent_outcome(rollout, scores[index], card, rewarded)])
            episode.outcome = replace(outcome, rescored=card.rescored)


def agent_outcome(rollout: Rollout, score: RubricScore, card: Scorecard, rewarded: bool) -> AgentOutcome:
    """Unless it is `rewarded` as a whole, an episode earns what its steps do."""
    ids = [str(getattr(response, "id", "")) for response in rollout.responses]
    numbers = [int(name.removeprefix(CALL_PREFIX)) if name.startswith(CALL_PREFIX) else None for name in ids]
    earned = dict.fromkeys(sorted(number for number in numbers if number is not None), 0.0)
    for number, step in zip(numbers, score.steps, strict=False):
        if number is not None:
            earned[number] += step or 0.0
    by_step = any(step is not None for step in score.steps)
    turn_rewards = list(earned.values()) if by_step else []
    if turn_rewards and rewarded:  # A step that was refused for its length has no turn of its own.
        turn_rewards[-1] += sum(
            step or 0.0 for number, step in zip(numbers, score.steps, strict=False) if number is None
        )
    metrics = {
        name: float(value)
        for name, value in score.metrics.items()
        if isinstance(value, Real) and math.isfinite(value) and name not in card.void_metrics
    }
    return AgentOutcome(
        name="agent",
        reward=sum(earned.values()) if by_step and not rewarded else float(score.reward),
        calls=list(earned),
        metrics=metrics,
        cut_short=TIMED_OUT if rollout.state.get("timed_out") else None,
        turn_rewards=turn_rewards,
        reward_errors=card.reward_errors,
    )
