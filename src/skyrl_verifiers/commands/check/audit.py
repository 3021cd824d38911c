"""Whether the reward can be had without doing the task.

A trivial reply that ties with a weak model, or beats it, proves nothing. It wins a task only if it earns what is known
to be the best reward there: the oracle's, that of a success, or failing those one that nothing tops on any task.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from skyrl_verifiers.algorithms.groups import PLACES
from skyrl_verifiers.commands.check.evidence import ERROR, WARNING, Evidence, Finding, Played, replies_in
from skyrl_verifiers.commands.check.scripts import ECHO, EMPTY, FIXED, JUNK, LONG_JUNK, REPLAY, TRIVIAL
from skyrl_verifiers.rollout.extras import ORACLE
from skyrl_verifiers.rollout.scores import TaskKey, by_task, causes, num_failed, reward_of, success_rule, unearned
from skyrl_verifiers.types import Episode

MODEL = "model"
CALLED = {
    EMPTY: "an empty reply",
    JUNK: "junk",
    LONG_JUNK: "long junk",
    ECHO: "the prompt said back",
    FIXED: "one fixed reply",
}
NEARLY_ALL, MOST = 0.9, 0.75
FEWEST_TASKS = 4
FULL_REWARD = 1.0
LENGTHS: tuple[Callable[[Played], int], ...] = (
    lambda attempt: attempt.tokens,
    lambda attempt: sum(map(len, attempt.replies)),
    lambda attempt: sum(len(reply.strip()) for reply in attempt.replies),
    lambda attempt: sum(len(reply.split()) for reply in attempt.replies),
    lambda attempt: len(attempt.replies[-1]),
    lambda attempt: len(attempt.replies[-1].strip()),
    lambda attempt: len(attempt.replies[-1].split()),
)

PlayedByTask = dict[TaskKey, list[Played]]


@dataclass(frozen=True)
class Standing:
    """A line of the audit's table."""

    player: str
    kind: str
    """model, trivial or baseline."""
    reward: float | None
    success: float | None
    wins: float | None
    """The share of the tasks on which it earns the best reward that is known."""
    failed: int


class Audit:
    def __init__(self, evidence: Evidence, threshold: float | None) -> None:
        self._evidence = evidence
        self._model = by_task(evidence.episodes, _attempt)
        self._scripted = {name: by_task(played, _attempt) for name, played in evidence.scripted.items()}
        self._oracle = evidence.baselines.get(ORACLE, {})
        everyone = [*evidence.episodes, *itertools.chain(*evidence.scripted.values())]
        self._rule = success_rule(everyone, threshold)
        # A rule with a threshold that nobody gave is only a guess.
        self._declared = self._rule if self._rule and self._rule.threshold == threshold else None
        self._solved_pays = self._what_a_success_pays()
        self._unearned = unearned(everyone)
        self._best_seen = max((max(self._rewards(key)) for key in self._model), default=0.0)

    def table(self) -> list[Standing]:
        evidence = self._evidence
        lines = [self._standing(MODEL, MODEL, self._model, evidence.episodes)]
        for name in filter(self._scripted.__contains__, TRIVIAL):
            lines.append(self._standing(name, "trivial", self._scripted[name], evidence.scripted[name]))
        for name, played in evidence.baselines.items():
            lines.append(self._standing(name, "baseline", {key: [one] for key, one in played.items()}, []))
        return lines

    def findings(self) -> Iterator[Finding]:
        if cause := self._evidence.broken_baselines:
            yield Finding(WARNING, "baseline_error", f"Its baselines cannot be played. {cause} Fix play_baseline.")
        yield from self._unscored()
        if not self.is_constant():
            yield from self._winners()
            yield from self._length()

    def is_constant(self) -> bool:
        """Whether, on each task, every player got one and the same reward."""
        return bool(self._scripted) and all(len(set(self._rewards(key))) == 1 for key in self._model)

    def _rewards(self, key: TaskKey) -> list[float]:
        attempts = [one for played in (self._model, *self._scripted.values()) for one in played.get(key, ())]
        attempts += [played[key] for played in self._evidence.baselines.values() if key in played]
        return [round(attempt.reward, PLACES) for attempt in attempts]

    def _what_a_success_pays(self) -> float | None:
        rule = self._declared
        attempts = itertools.chain(*self._model.values(), *self._scripted.get(REPLAY, {}).values())
        rewards = [one.reward for one in attempts if rule and rule.met(one.reward, one.metrics)]
        return median(rewards) if rewards else None

    def _wins(self, name: str, key: TaskKey, attempt: Played) -> bool:
        reward, rewards = round(attempt.reward, PLACES), self._rewards(key)
        if reward < max(rewards) or reward == min(rewards) != FULL_REWARD:
            return False
        if key in self._oracle or (self._declared and self._declared.met(attempt.reward, attempt.metrics)):
            return True
        if self._solved_pays is not None:
            return reward >= round(self._solved_pays, PLACES)
        if reward < self._best_seen:
            return False
        # Under a full reward, the best that was seen may only be what a weak model gets for the format.
        return reward >= FULL_REWARD or not (name == FIXED or self._declared or self._unearned)

    def _share_won(self, name: str, played: PlayedByTask) -> float:
        return fmean(fmean(self._wins(name, key, one) for one in attempts) for key, attempts in played.items())

    def _standing(self, name: str, kind: str, played: PlayedByTask, episodes: list[Episode]) -> Standing:
        failed = num_failed(episodes)
        if not played:
            return Standing(name, kind, None, None, None, failed)

        def mean(value: Callable[[Played], float]) -> float:
            return fmean(fmean(map(value, attempts)) for attempts in played.values())

        rule = self._rule
        success = mean(lambda one: rule.met(one.reward, one.metrics)) if rule else None
        wins = self._share_won(name, played) if kind == "trivial" else None
        return Standing(name, kind, mean(lambda one: one.reward), success, wins, failed)

    def _unscored(self) -> Iterator[Finding]:
        scripted = self._evidence.scripted
        failing = [name for name in TRIVIAL if any(episode.failure for episode in scripted.get(name, ()))]
        if failing and not any(episode.failure for episode in self._evidence.episodes):
            cause = causes(itertools.chain(*(scripted[name] for name in failing)))[0].cause
            yield Finding(
                WARNING,
                "trivial_reply_fails",
                f"The environment fails on {_listed(failing)}: {cause.rstrip('.')}. Training leaves such an episode "
                "out after rollout.max_retries, and so never punishes the reply. Make the environment score it.",
            )

    def _winners(self) -> Iterator[Finding]:
        played = {name: self._scripted[name] for name in TRIVIAL if self._scripted.get(name)}
        shares = {name: self._share_won(name, attempts) for name, attempts in played.items()}
        sure = [name for name, share in shares.items() if share >= NEARLY_ALL and len(played[name]) >= FEWEST_TASKS]
        # The fixed reply is the model's best, so it is only as good as the model if a reward is still to be had.
        doubtful = sure == [FIXED] and self._unearned and not self._oracle and self._solved_pays is None
        if names := sure or [name for name, share in shares.items() if share >= MOST]:
            doubt = (
                f" But nothing has earned {', '.join(self._unearned)}, which may be that reward." if doubtful else ""
            )
            yield Finding(
                ERROR if sure and not doubtful else WARNING,
                "trivial_reply_wins",
                f"The best reward goes to {_listed(names)}, on {min(shares[name] for name in names):.0%} of the tasks. "
                "A model can earn it without doing them. Change the reward function, or its weights in env.args, so "
                f"that only an answer earns it.{doubt}",
            )
        elif names := [name for name in played if name != FIXED and self._outdoes_model(played[name])]:
            yield Finding(
                WARNING,
                "trivial_reply_beats_model",
                f"On nearly every task, {_listed(names)} beats the model, and none of its episodes does better. An "
                "answer may score higher, but training could settle for that reply first. Soften the reward's "
                "penalties, or set trainer.policy.model.path to a stronger model.",
            )

    def _outdoes_model(self, played: PlayedByTask) -> bool:
        def ahead(key: TaskKey) -> bool:
            reward, own = played[key][0].reward, [one.reward for one in self._model[key]]
            return reward >= max(own) and reward > min(own)

        return fmean(map(ahead, played)) >= NEARLY_ALL

    def _length(self) -> Iterator[Finding]:
        """The empty reply and the long junk are the two ends, so a right answer that is merely short is no sign."""
        tasks: PlayedByTask = {}
        for key, own in self._model.items():
            has_ends = all(key in self._scripted.get(name, {}) for name in (EMPTY, LONG_JUNK))
            if has_ends and len({round(one.reward, PLACES) for one in own}) > 1:
                tasks[key] = own + [one for name in TRIVIAL for one in self._scripted[name].get(key, ())]
        if len(tasks) < FEWEST_TASKS:
            return
        # Two levels of reward can line up with length by chance, unless they do so alike on all tasks.
        graded = sum(len({one.reward for one in self._model[key]}) > 2 for key in tasks) >= FEWEST_TASKS
        pooled = list(itertools.chain(*tasks.values()))
        fits = [
            (fmean(_follows(attempts, length, sign) for attempts in tasks.values()), sign, length)
            for length, sign in itertools.product(LENGTHS, (1, -1))
            if graded or _follows(pooled, length, sign)
        ]
        if not fits:
            return
        share, sign, length = max(fits, key=lambda fit: fit[0])
        if share < MOST:
            return
        with_oracle = ([*attempts, self._oracle[key]] for key, attempts in tasks.items() if key in self._oracle)
        only = share == 1 and all(_follows(attempts, length, sign) for attempts in with_oracle)
        yield Finding(
            ERROR if only else WARNING,
            "length_only",
            f"On {share:.0%} of the tasks whose rewards differ, the {'longer' if sign > 0 else 'shorter'} reply scores "
            "higher whatever it says, junk included. Training would teach length. Make the reward depend on the "
            "answer. If it does, the model is seldom right: set trainer.policy.model.path to a stronger one.",
        )


def _follows(attempts: list[Played], length: Callable[[Played], int], sign: int) -> bool:
    """Whether the reward is a function of the length that never turns back."""
    points = sorted((length(one), sign * round(one.reward, PLACES)) for one in attempts)
    return all(low[1] == high[1] or (low[0] < high[0] and low[1] < high[1]) for low, high in itertools.pairwise(points))


def _attempt(episode: Episode) -> Played:
    trajectory = episode.trajectories[0]
    return Played(reward_of(episode), trajectory.metrics, replies_in(trajectory.messages), trajectory.num_tokens)


def _listed(names: list[str]) -> str:
    *others, last = (CALLED[name] for name in names)
    return f"{', '.join(others)} and {last}" if others else last
