"""Keep the weights of the step with the best held-out reward.

They are saved just before the next update changes them. So the last step is never saved twice, and engines that share
the GPUs are asleep by then.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from skyrl.train.utils.deadline import StepTimeoutError

from skyrl_verifiers.errors import StorageError, describe
from skyrl_verifiers.runs.best import best_folders, keep_only, leaders, takes_the_lead
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import evaluations_in


class BestKeeper:
    """`save_weights` writes the policy's trained weights as they are now. Make it after the metrics are rewound."""

    def __init__(self, run: RunFolder, start: int, save_weights: Callable[[Path], None]) -> None:
        self._run, self._save_weights = run, save_weights
        self._leaders = leaders(run, evaluations_in(run.read_metrics()))
        keep_only(run, range(start + 1))  # The steps after it will be taken again, and may end otherwise.

    def step_logged(self, step: int, metrics: Mapping[str, float]) -> None:
        for evaluation in evaluations_in([{**metrics, "step": step}]):
            if takes_the_lead(self._run, evaluation, self._leaders[-1] if self._leaders else None):
                self._leaders.append(evaluation)

    def keep(self, step: int, committed: int) -> None:
        """The weights are those of `step`. A resumed run would go back to `committed`, and needs the best by then."""
        steps = [leader.step for leader in self._leaders]
        if step > 0 and steps[-1:] == [step] and step not in best_folders(self._run).steps():
            self._save(step)
        keep_only(self._run, steps[-1:] + [leader for leader in steps if leader <= committed][-1:])

    def _save(self, step: int) -> None:
        run, folder = self._run, best_folders(self._run).folder(step)
        try:
            self._save_weights(run.unfinished)
            run.best.mkdir(exist_ok=True)
            run.unfinished.rename(folder)
        except StepTimeoutError:
            raise
        except Exception as error:  # safetensors has its own kind for a full disk.
            raise StorageError(
                f"The best weights could not be written to {folder}. {describe(error)[-500:]}\nIf the disk is full, "
                "free some space."
            ) from error
        finally:
            shutil.rmtree(run.unfinished, ignore_errors=True)
