"""Signs that a run has stopped learning, read from its metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

from skyrl_verifiers.config.methods import CollapseOptions
from skyrl_verifiers.errors import count
from skyrl_verifiers.reporter import Reporter

Row = Mapping[str, float | None]

DEVIATION, ENTROPY = "rollout/in_group_std", "policy/policy_entropy"
KEPT, KEPT_DEVIATION = "filter/num_kept", "rollout/chosen_in_group_std"
# The second is all there is when the forward pass is skipped. It also holds the drift within a step.
GAPS = ("policy/rollout_train_logprobs_abs_diff_mean", "policy/minibatch_rollout_logprobs_abs_diff_mean")
FADED = 0.1
"""Of the mean over the first steps."""
WIDE_GAP = 0.1


@dataclass(frozen=True)
class Sign:
    text: str
    steps: int
    """How many in a row it has held for, up to now."""
    no_signal: bool = False


class CollapseWatch:
    def __init__(self, options: CollapseOptions, history: Sequence[Row]) -> None:
        self._options, self._history = options, list(map(_watched, history))

    def should_stop(self, metrics: Row, reporter: Reporter) -> bool:
        """Note a step, and warn of each sign that has just lasted long enough."""
        self._history.append(_watched(metrics))
        found = signs(self._history, self._options.patience)
        stop = self._options.stop and any(sign.no_signal for sign in found)
        for sign in found:
            if sign.steps == self._options.patience or (stop and sign.no_signal):
                reporter.warn(sign.text)
        if stop:
            reporter.warn("The run stops here, since collapse.stop is on.")
        return stop


def _watched(row: Row) -> Row:
    return {key: row[key] for key in (DEVIATION, ENTROPY, KEPT, KEPT_DEVIATION, *GAPS) if key in row}


def signs(history: Sequence[Row], patience: int) -> list[Sign]:
    """Those that have held for at least `patience` steps. `history` has a row for each training step."""
    no_spread, lasted = _faded(history, DEVIATION, patience), count(patience, "step")
    found = [
        Sign(
            f"Rewards have hardly differed within the trained groups for {lasted} ({DEVIATION}), so there is "
            "little to learn from. Change the tasks' difficulty or the filter.",
            _streak(history, lambda row: no_spread(row) or 0 in (row.get(KEPT), row.get(KEPT_DEVIATION))),
            no_signal=True,
        ),
        Sign(
            f"Entropy has been under a tenth of its first level for {lasted} ({ENTROPY}). Unless the tasks "
            "are solved, lower the learning rate, or set trainer.algorithm.use_entropy_loss=true.",
            _streak(history, _faded(history, ENTROPY, patience)),
        ),
        Sign(
            f"The sampler's and the trainer's logprobs have differed by over {WIDE_GAP} on average for {lasted}. "
            "Check the engine's dtype and sampling settings, and how stale its weights are.",
            _streak(history, _wide_gap),
        ),
    ]
    return [sign for sign in found if sign.steps >= patience]


def _streak(history: Sequence[Row], holds: Callable[[Row], bool]) -> int:
    return sum(1 for _ in takewhile(holds, reversed(history)))


def _faded(history: Sequence[Row], key: str, patience: int) -> Callable[[Row], bool]:
    first = [value for row in history[:patience] if (value := row.get(key)) is not None]
    floor = FADED * fmean(first or [0.0])
    return lambda row: (value := row.get(key)) is not None and round(value - floor, 9) <= 0


def _wide_gap(row: Row) -> bool:
    return next((value for key in GAPS if (value := row.get(key)) is not None), 0.0) > WIDE_GAP
