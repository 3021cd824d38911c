"""Play a classic task through the environment's own batch method, and take the rewards that it gives.

That method is given one model name for the whole group. So `rollout` is wrapped: each call gets a name of its own, and
its state gets a mark by which it is known among the results, in whatever order and number they come.
"""

import asyncio
import functools
import json
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from skyrl_verifiers.errors import describe
from skyrl_verifiers.worker.classic.apis import PromptApi, RubricScore, StateApi, step_rewards
from skyrl_verifiers.worker.classic.batches import Returned, call_batch
from skyrl_verifiers.worker.classic.groups import EpisodeInPlay, agent_outcome
from skyrl_verifiers.worker.classic.lifecycle import LIFECYCLE
from skyrl_verifiers.worker.classic.rubrics import gives_rewards, is_finite, members_of
from skyrl_verifiers.worker.classic.scoring import run_scorer
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard
from skyrl_verifiers.worker.tasks import classic_row
from skyrl_verifiers.worker.wire import CALL_PREFIX, CONVERSATION_MARK, Outcome


class _MarkedId(int):
    """An `example_id`. Every release keeps that field in its results, and to an environment this is still a number."""

    episode: str


@dataclass
class _GroupInPlay:
    ids: list[str]
    episodes: list[EpisodeInPlay] = field(default_factory=list)
    """One for each call of `rollout`. If they outnumber the ids, they share them in turn."""
    cards: list[Scorecard] = field(default_factory=list)
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    over: bool = False

    @property
    def model(self) -> str:
        """What the method itself asks under this name is answered, and not trained on."""
        return f"{self.ids[0]}{CONVERSATION_MARK}0"

    def add(self, retries: int) -> EpisodeInPlay:
        if self.over:
            raise RuntimeError("A rollout was begun after its group had ended.")
        lap, host = divmod(len(self.episodes), len(self.ids))
        name = f"{self.ids[host]}{CONVERSATION_MARK}{lap}" if lap else self.ids[host]
        self.episodes.append(episode := EpisodeInPlay(name, Scorecard(retries)))
        self.cards.append(episode.card)
        return episode

    def place_of(self, example_id: Any) -> int | None:
        name = example_id.episode if isinstance(example_id, _MarkedId) else None
        return next((place for place, episode in enumerate(self.episodes) if episode.id == name), None)


_GROUP: ContextVar[_GroupInPlay] = ContextVar("group")


class OwnGroupPlayer:
    def __init__(self, env: Any, api: StateApi | PromptApi, method: str, retries: int) -> None:
        self._env, self._api, self._method, self._retries = env, api, method, retries
        self._called = f"The environment's own `{method}`"
        for member in members_of(env):
            member.rollout = self._watching(member.rollout)
        for rubric in dict.fromkeys(member.rubric for member in members_of(env)):
            if hasattr(rubric, "cleanup"):
                rubric.cleanup = _noting(rubric.cleanup)

    async def play(self, payload: str, episode_ids: list[str]) -> list[Outcome]:
        _GROUP.set(group := _GroupInPlay(episode_ids))
        SCORECARDS.set(group.cards)
        rows = [{"example_id": 0, **self._api.routed(classic_row(json.loads(payload)))} for _ in episode_ids]
        call = functools.partial(call_batch, self._env, self._method, rows, self._api.client, group.model)
        card = Scorecard(retries=0)  # To call it again would be to play again.
        try:
            returned = await run_scorer(f"method '{self._method}'", call, [card], is_failure=lambda error: False)
            outcomes = _failed(group, card) or self._outcomes(group, returned or [])
        except Exception as error:
            cause = f"{self._called} failed: {describe(error)}"
            outcomes = _failed(group, card) or [Outcome(error=cause, traceback=traceback.format_exc())] * len(rows)
        finally:
            await self._end(group)
        # There is no telling whether it compares them.
        return [replace(outcome, relative=True) for outcome in outcomes]

    def _watching(self, rollout: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @functools.wraps(rollout)
        async def watched(*args: Any, **kwargs: Any) -> Any:
            if LIFECYCLE.get(None):  # It is part of a rollout that has begun, as when a group passes one to a member.
                return await rollout(*args, **kwargs)
            group = _GROUP.get()
            episode = group.add(self._retries)

            def renamed(value: Any) -> Any:
                return episode.id if isinstance(value, str) and value == group.model else value

            call = functools.partial(rollout, *map(renamed, args), **{key: renamed(kwargs[key]) for key in kwargs})
            group.tasks.append(task := asyncio.create_task(episode.roll_out(lambda: self._api.ended(call(), {}))))
            if (error := await task) is not None:
                raise error
            assert episode.rollout is not None
            state = episode.rollout.state
            state["example_id"] = mark = _MarkedId(state.get("example_id") or 0)
            mark.episode = episode.id
            return self._api.as_returned(episode.rollout)

        return watched

    def _outcomes(self, group: _GroupInPlay, returned: list[Returned]) -> list[Outcome]:
        """One for each id. A rollout that was returned twice is trained on once."""
        kept: dict[int, Returned] = {}
        for one in returned:
            place = _checked_place(one, group)
            for reward in (one.reward, *(step for step in _steps(group.episodes[place]) if step is not None)):
                if not (isinstance(reward, Real) and is_finite(reward)):
                    cause = f"{self._called} gave the reward {reward}, not a finite number."
                    return [Outcome(error=cause, in_scoring=True)] * len(group.ids)
            if kept.setdefault(place, one).reward != one.reward:
                raise ValueError("It gave one rollout two different rewards.")
        # Of too many, the first that were begun. The first that were returned might be the best.
        places, size = sorted(kept)[: len(group.ids)], len(group.ids)
        guests = (place for place in places if place >= size)
        seated = [seat if seat in places else next(guests, None) for seat in range(size)]
        dropped = Outcome(error=f"{self._called} gave this episode no reward.", in_scoring=True, dropped=True)

        def scored(place: int) -> Outcome:
            episode = group.episodes[place]
            rewarded = gives_rewards(episode.life.env or self._env) or any(one.reward for one in returned)
            return replace(_scored(episode, kept[place], rewarded), host=place % size)

        return [dropped if place is None else scored(place) for place in seated]

    async def _end(self, group: _GroupInPlay) -> None:
        """When one rollout raises, Verifiers leaves the others running."""
        group.over = True
        for task in group.tasks:
            task.cancel()
        await asyncio.gather(*group.tasks, return_exceptions=True)
        for episode in group.episodes:
            await episode.life.clean_up_rubric((episode.life.env or self._env).rubric)


def _noting(cleanup: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    """The method may or may not have its rubric clean up, and that is to happen once."""

    async def noted(state: Any, *args: Any, **kwargs: Any) -> None:
        group = _GROUP.get()
        if (place := group.place_of(state.get("example_id"))) is not None:
            group.episodes[place].life.state = None
        await cleanup(state, *args, **kwargs)

    return noted


def _failed(group: _GroupInPlay, own: Scorecard) -> list[Outcome] | None:
    """The method may have made a reward of a failure, or compared the others with it. So they all fail."""
    outcomes = [episode.outcome for episode in group.episodes if episode.outcome.error]
    for card in (*group.cards, own):
        if fault := card.failure:
            outcomes.append(Outcome(error=fault.cause, traceback=fault.traceback, in_scoring=True))
    return outcomes[:1] * len(group.ids) or None


def _checked_place(returned: Returned, group: _GroupInPlay) -> int:
    """That of the rollout which a result is about. It raises where a reward could reach another's tokens."""
    episodes, place = group.episodes, group.place_of(returned.example_id)
    if place is None or (own := episodes[place].rollout) is None:
        raise ValueError("Each result must come from a new call of `self.rollout`, and keep its `example_id`.")
    others = [episode.rollout.completion for episode in episodes if episode.rollout]
    if returned.completion not in (None, own.completion) and returned.completion in others:
        raise ValueError("It gave its states in another order than its completions.")
    sampled = (response for response in own.responses if str(getattr(response, "id", "")).startswith(CALL_PREFIX))
    if any(response.model != episodes[place].id for response in sampled):
        raise ValueError("It gave a rollout that holds the replies of another.")
    return place


def _steps(episode: EpisodeInPlay) -> list[float | None]:
    assert episode.rollout is not None
    return step_rewards(episode.rollout.state)


def _scored(episode: EpisodeInPlay, returned: Returned, rewarded: bool) -> Outcome:
    assert episode.rollout is not None
    score = RubricScore(returned.reward, returned.metrics, _steps(episode))
    return Outcome([agent_outcome(episode.rollout, score, episode.card, rewarded)], rescored=episode.card.rescored)
