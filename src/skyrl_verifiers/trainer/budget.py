"""When failures have made a run not worth going on with."""

from collections import deque

from skyrl_verifiers.config.rollout import RolloutOptions
from skyrl_verifiers.errors import RunError, count
from skyrl_verifiers.rollout.scores import commonest_failure, num_failed
from skyrl_verifiers.types import Episode


class FailureBudget:
    def __init__(self, options: RolloutOptions, total_steps: int) -> None:
        self._most_failed = options.max_failed_share
        self._patience = min(options.failure_patience, total_steps)
        self._empty_steps = 0
        self._failed_shares: deque[float] = deque(maxlen=options.failure_patience)

    def spend(self, episodes: list[Episode], trainable: bool) -> None:
        """Note a step's episodes, and raise if the run should stop."""
        self._empty_steps = 0 if trainable else self._empty_steps + 1
        if self._empty_steps >= self._patience:
            cause = commonest_failure(episodes) or "No agent was played twice for the same task."
            raise RunError(f"There was nothing to train on for {count(self._empty_steps, 'step')} in a row. {cause}")
        shares = self._failed_shares
        shares.append(num_failed(episodes) / len(episodes))
        if len(shares) == shares.maxlen and min(shares) > self._most_failed:
            raise RunError(
                f"Over {self._most_failed:.0%} of the episodes failed in {count(len(shares), 'step')} in a row "
                f"(rollout.max_failed_share). {commonest_failure(episodes)}"
            )
