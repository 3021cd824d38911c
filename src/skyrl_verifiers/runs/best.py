"""Which evaluation of a run is the best, and which steps' weights `best/` holds."""

import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from skyrl_verifiers.errors import count
from skyrl_verifiers.runs.checkpoints import Checkpoints
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import HeldOut, HeldOutReward, read_held_out
from skyrl_verifiers.runs.rollouts import list_rollouts


@dataclass(frozen=True)
class BestStep:
    step: int
    reward: float
    evaluations: int
    """How many it was picked from."""
    note: str
    """The same in words, with what the figure may be taken for."""


def best_step(run: RunFolder, evaluations: list[HeldOutReward]) -> BestStep | None:
    """None until a trained model has been evaluated."""
    found = leaders(run, evaluations)
    if not found or not evaluations[-1].step:
        return None
    best, among = found[-1], count(len(evaluations), "evaluation")
    if best == evaluations[-1]:
        note = f"Of {among}, none beats the last, at step {best.step:,}."
    elif best.step == 0:
        when = "as the warm start left it" if run.warm_start.is_dir() else "before training"
        note = f"The model {when} is the best of {among}."
    else:
        note = (
            f"Step {best.step:,} is the best of {among}, with {best.reward:.3f}. It was picked by that score, so "
            "expect less of it on new tasks."
        )
    return BestStep(best.step, best.reward, len(evaluations), note)


def leaders(run: RunFolder, evaluations: Iterable[HeldOutReward]) -> list[HeldOutReward]:
    """Each evaluation that was the best when it was made. One that was passed over never becomes the best later."""
    found: list[HeldOutReward] = []
    for evaluation in evaluations:
        if takes_the_lead(run, evaluation, found[-1] if found else None):
            found.append(evaluation)
    return found


def takes_the_lead(run: RunFolder, new: HeldOutReward, leader: HeldOutReward | None) -> bool:
    """A tie goes to the later step. Failed episodes must not win: the hard tasks may be the ones that failed."""
    if new.failed or (leader and leader.failed):
        ours, theirs = _episodes(run, new), leader and _episodes(run, leader)
        if any(map(ours.mostly_failed, ours.failed)) if ours else 2 * new.failed > new.episodes:
            return False
        if ours and theirs:
            shared = ours.tasks.keys() & theirs.tasks.keys()
            return bool(shared) and fmean(ours.tasks[task].mean - theirs.tasks[task].mean for task in shared) >= 0
    return leader is None or new.reward >= leader.reward


def _episodes(run: RunFolder, evaluation: HeldOutReward) -> HeldOut | None:
    files = (file for file in list_rollouts(run.rollouts) if (file.step, file.phase) == (evaluation.step, "eval"))
    return next(map(read_held_out, files), None)


def best_folders(run: RunFolder) -> Checkpoints[Path]:
    """They are named like checkpoints. One gets its name only when it is whole."""
    return Checkpoints(run.best)


def keep_only(run: RunFolder, steps: Collection[int]) -> None:
    folders = best_folders(run)
    shutil.rmtree(run.unfinished, ignore_errors=True)
    for step in set(folders.steps()).difference(steps):
        shutil.rmtree(folders.folder(step).rename(run.unfinished))
    if run.best.is_dir() and not any(run.best.iterdir()):
        run.best.rmdir()
