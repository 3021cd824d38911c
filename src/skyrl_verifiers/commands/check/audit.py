"""Whether the reward can be had without doing the task.

A trivial reply that ties with a weak model, or beats it, proves nothing. It wins a task only if it earns what is known
to be the best reward there: that of the oracle, of the task's answer or of a success. Failing those, it must be paid
something that nothing tops on any task, and the finding says that a model which never succeeds would look the same.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median

from skyrl_verifiers.algorithms.groups import PLACES
from skyrl_verifiers.commands.check.evidence import (
    ANSWER,
    ERROR,
    NEVER_SUCCEEDS,
    WARNING,
    Evidence,
    Finding,
    Played,
    attempt_of,
    for_a_weak_model,
)
from skyrl_verifiers.commands.check.scripts import ECHO, EMPTY, FIXED, JUNK, LONG_JUNK, REPLAY, TRIVIAL
from skyrl_verifiers.rollout.extras import ORACLE
from skyrl_verifiers.rollout.scores import TaskKey, by_task, causes, num_failed, success_rule, unearned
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
        self._model = by_task(evidence.episodes, attempt_of)
        self._scripted = {name: by_task(played, attempt_of) for name, played in evidence.scripted.items()}
        self._right = evidence.baselines.get(ORACLE) or evidence.baselines.get(ANSWER, {})
        everyone = [*evidence.episodes, *itertools.chain(*evidence.scripted.values())]
        self._rule = success_rule(everyone, threshold)
        # A rule with a threshold that nobody gave is only a guess.
        self._declared = self._rule if self._rule and self._rule.threshold == threshold else None
        self._solved_pays = self._what_a_success_pays()
        self._knows_success = bool(self._right) or self._solved_pays is not None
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
            found = list(self._winners()) or list(self._never_succeeds()) or list(self._beaten())
            yield from found
            # Wrong replies differ only in their penalties, so those of a sound reward may well follow the length.
            if not any(one.code == NEVER_SUCCEEDS for one in found):
                yield from self._length()
            elif self._evidence.answers_unread:
                yield from (replace(one, severity=WARNING) for one in self._length())

    def shortfall(self) -> str | None:
        """In words, if a right answer is known and no episode of the model's earns as much."""
        right = {key: round(one.reward, PLACES) for key, one in self._right.items()}
        reached = any(round(one.reward, PLACES) >= right[key] for key in right for one in self._model[key])
        if not right or reached or self._solved_pays is not None:
            return None
        who = "the oracle" if ORACLE in self._evidence.baselines else "the task's answer"
        return (
            f"The model has never succeeded: {who} earns {fmean(right.values()):.3g} on average, and none of the "
            "model's episodes earns as much."
        )

    def or_the_reward(self) -> str:
        """The two causes that cannot be told apart while no right answer is known."""
        unread = " The tasks' answers earned no more than wrong ones, but may have lacked the reward's format."
        return (
            f"No reply is known to be right, so the model may merely never have succeeded. "
            f"{for_a_weak_model(self._evidence)} If a right answer would earn no more, change the reward function, or "
            f"its weights in env.args.{unread * self._evidence.answers_unread}"
        )

    def pays_in_full(self, names: Iterable[str] = TRIVIAL) -> bool:
        """Whether one of these replies, other than the model's own, mostly earns a full reward or is a success."""

        def is_full(one: Played) -> bool:
            return one.reward >= FULL_REWARD or bool(self._declared and self._declared.met(one.reward, one.metrics))

        played = (self._scripted.get(name) for name in names if name != FIXED)
        return any(fmean(is_full(one) for one, *_ in own.values()) >= MOST for own in played if own)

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
        # The model may be paid for a format that the task's answer lacks. A reply with both would earn more.
        answer = self._evidence.baselines.get(ANSWER, {}).get(key)
        if name == FIXED and answer and any(map(answer.metrics.get, self._unearned)):
            return False
        if key in self._right or (self._declared and self._declared.met(attempt.reward, attempt.metrics)):
            return True
        if self._solved_pays is not None:
            return reward >= round(self._solved_pays, PLACES)
        # A reply that is paid nothing only escapes the penalties, which is the best that a weak model can do.
        if reward < self._best_seen or reward <= 0:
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
        doubtful = sure == [FIXED] and self._unearned and not self._knows_success
        if not (names := sure or [name for name, share in shares.items() if share >= MOST]):
            return
        where = f"{_listed(names)}, on {min(shares[name] for name in names):.0%} of the tasks"
        if self._knows_success or self.pays_in_full(names):
            text = (
                f"The best reward goes to {where}. A model can earn it without doing them. Change the reward "
                "function, or its weights in env.args, so that only an answer earns it."
            )
        else:
            text = f"Nothing that was tried earns more than {where}. {self.or_the_reward()}"
        doubt = f" Nothing has earned {', '.join(self._unearned)}, which may be the reward for an answer."
        severity = ERROR if sure and not doubtful else WARNING
        yield Finding(severity, "trivial_reply_wins", text + doubt * bool(doubtful))

    def _never_succeeds(self) -> Iterator[Finding]:
        """All that the rewards could teach this model is to give a trivial reply."""

        def tops(played: PlayedByTask) -> bool:
            gaps = [round(played[key][0].reward - one.reward, PLACES) for key in played for one in self._model[key]]
            return min(gaps) >= 0 and max(gaps) > 0

        names = [name for name in TRIVIAL if name != FIXED and self._scripted.get(name) and tops(self._scripted[name])]
        if not names or (self._knows_success and not self.shortfall()):
            return
        seen = f"No episode does better than {_listed(names)}, so training would teach only that."
        if shortfall := self.shortfall():
            yield Finding(ERROR, NEVER_SUCCEEDS, f"{shortfall} {seen} {for_a_weak_model(self._evidence)}")
        else:
            yield Finding(ERROR, NEVER_SUCCEEDS, f"{seen} {self.or_the_reward()}")

    def _beaten(self) -> Iterator[Finding]:
        played = {name: self._scripted[name] for name in TRIVIAL if name != FIXED and self._scripted.get(name)}
        if names := [name for name in played if self._outdoes_model(played[name])]:
            yield Finding(
                WARNING,
                "trivial_reply_beats_model",
                f"The model is seldom right. On nearly every task, {_listed(names)} beats it, and none of its episodes "
                f"does better, so training could settle for that reply first. {for_a_weak_model(self._evidence)} "
                "Softer penalties would help too.",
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
                tasks[key] += [self._right[key]] if key in self._right else []
        # A reward that tells the task's answer from a wrong one reads more than the length.
        if len(tasks) < FEWEST_TASKS or ANSWER in self._evidence.baselines:
            return
        # Two levels of reward can line up with length by chance, unless they do so alike on all tasks.
        graded = sum(len({one.reward for one in self._model[key]}) > 2 for key in tasks) >= FEWEST_TASKS
        pooled = list(itertools.chain(*tasks.values()))
        fits = [
            (fmean(_follows(attempts, length, sign) for attempts in tasks.values()), sign)
            for length, sign in itertools.product(LENGTHS, (1, -1))
            if graded or _follows(pooled, length, sign)
        ]
        if not fits:
            return
        share, sign = max(fits)
        if share < MOST:
            return
        if self._right:
            fix = "That holds for the oracle too. Make the reward depend on the answer."
        elif self._knows_success:
            fix = f"If the reward does read the answer, the model is seldom right. {for_a_weak_model(self._evidence)}"
        else:
            fix = self.or_the_reward()
        yield Finding(
            ERROR if share == 1 else WARNING,
            "length_only",
            f"On {share:.0%} of the tasks whose rewards differ, the {'longer' if sign > 0 else 'shorter'} reply scores "
            f"higher whatever it says, junk included. Training would teach length. {fix}",
        )


def _follows(attempts: list[Played], length: Callable[[Played], int], sign: int) -> bool:
    """Whether the reward is a function of the length that never turns back."""
    points = sorted((length(one), sign * round(one.reward, PLACES)) for one in attempts)
    return all(low[1] == high[1] or (low[0] < high[0] and low[1] < high[1]) for low, high in itertools.pairwise(points))


def _listed(names: list[str]) -> str:
    *others, last = (CALLED[name] for name in names)
    return f"{', '.join(others)} and {last}" if others else last
