"""Whether a run learned. The report, the end of a run and `skyvf gpu test` all ask here."""

from enum import StrEnum, auto

from skyrl_verifiers.estimates import Gain, paired_gain
from skyrl_verifiers.runs.held_out import HeldOut


class Verdict(StrEnum):
    BETTER = auto()
    WORSE = auto()
    NOISE = auto()
    SAME = auto()
    UNKNOWN = auto()


def held_out_gain(before: HeldOut, after: HeldOut, source: str, agent: str) -> Gain | None:
    """None if no task has a reward on both sides, or if so many episodes failed that the rest are no fair sample."""
    if before.mostly_failed(source) or after.mostly_failed(source):
        return None
    return paired_gain(before.rewards(source, agent), after.rewards(source, agent))


def verdict_of(gain: Gain) -> Verdict:
    if not gain.better and not gain.worse:
        return Verdict.SAME
    if gain.could_be_noise:
        return Verdict.NOISE
    return Verdict.BETTER if gain.change.mean > 0 else Verdict.WORSE
