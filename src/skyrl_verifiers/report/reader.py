"""Everything that the page says of one run, from its folder alone. What cannot be read is said, and the rest shown."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import pyarrow as pa
import yaml

from skyrl_verifiers.data.identity import Overlap
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.files import read_text
from skyrl_verifiers.report.answer import answers
from skyrl_verifiers.report.curves import Curves
from skyrl_verifiers.report.sampling import Sample, chosen_files, file_share, sample_file, sample_pairs
from skyrl_verifiers.report.settings import OWN_FOLDER, ShownSettings, shown
from skyrl_verifiers.report.sizes import Record, label, number, size, within
from skyrl_verifiers.report.teacher import with_teacher
from skyrl_verifiers.runs.best import best_step
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import HeldOut, evaluations_in, read_held_out
from skyrl_verifiers.runs.rollouts import RolloutFile, list_rollouts

# Shares of a run's room. The little that is left is for its status, totals and warnings.
ANSWERS, CURVES, PAIRS, EPISODES = 0.05, 0.25, 0.17, 0.5
MOST_ANSWERS = 100
MOST_WARNINGS = 8
# A file may be cut short, be another program's, or be deleted by a run that resumes while we read.
UNREADABLE = (OSError, pa.ArrowException, ValueError, KeyError, TypeError, AttributeError)


class RunReader:
    """It remembers what it has read, and so suits a folder that only grows."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._curves = Curves(run.metrics)
        self._remembered: dict[tuple[Any, ...], Any] = {}
        self._used: dict[tuple[Any, ...], Any] = {}
        self._warnings: list[str] = []
        self.settings = _settings(run)
        self.last_evaluation: HeldOut | None = None

    def read(self, room: int, status: str | None = None, rival: HeldOut | None = None) -> Record:
        """The data takes about `room` bytes at most. Only the run itself passes `status`."""
        self._remembered, self._used = self._used, {}
        self._warnings = [] if self.settings.values else ["config.yaml is missing or could not be read."]
        status = status or self._status()
        curves = self._curves
        curves.catch_up()
        files = list_rollouts(self._run.rollouts)
        before, after = self._evaluations(files)
        self.last_evaluation = after
        found = list(islice(answers(before, after, rival), MOST_ANSWERS + 1))
        if self.settings.values.get("trainer.teacher.model"):
            found = with_teacher(found, self._run)
        series, cuts = curves.fitted(int(room * CURVES))
        pairs = None
        if before and after:
            pairs = self._attempt(
                after.file, lambda: sample_pairs(before, after, int(room * PAIRS), self.settings.hide)
            )
        episodes, sampled = self._episodes(files, int(room * EPISODES))
        kept = within(found[:MOST_ANSWERS], max(int(room * ANSWERS), size(found[:1])))
        if len(kept) < len(found):
            self._warnings.append(f"There is room for the results of only {len(kept)} environments and agents.")
        trained = curves.scopes("train") or list({one["environment"] for one in episodes if one["phase"] == "train"})
        overlap = overlap_of(self._run)
        self._warnings[:0] = filter(None, [overlap.about_repeats()])
        return {
            "status": status,
            "model": self._model(),
            "steps": curves.last_step,
            "totals": {key: number(curves.total(f"rollout/num_{key}")) for key in ("episodes", "failed")},
            "timings": dict(islice(curves.timings().items(), 40)),
            "answers": kept,
            "best": self._best(),
            "overlap": overlap.about_prompts(),
            "curves": series,
            # Keys with no environment in them are this environment's, if it is the only one.
            "only": {"train": _only(trained), "eval": _only(curves.scopes("eval"))},
            "pairs": pairs.episodes if pairs else [],
            "episodes": episodes,
            "warnings": list(dict.fromkeys([*self._warnings, *curves.warnings()]))[:MOST_WARNINGS],
            "sampling": {"curves": " ".join(cuts), "episodes": sampled, "pairs": _about_pairs(pairs)},
        }

    def _status(self) -> str:
        in_use = self._run.in_use()  # Asked first, since a run writes its last status before it lets go.
        try:
            status = self._run.status()
        except UserError:
            self._warnings.append("summary.json could not be read.")
            status = None
        if status in ("finished", "interrupted", "failed"):
            return status
        return "running" if in_use else "dead" if status == "running" else "unknown"

    def _best(self) -> str | None:
        try:
            best = best_step(self._run, evaluations_in(self._run.read_metrics()))
        except UNREADABLE:  # The curves and the episodes name the file.
            return None
        return best.note if best else None

    def _model(self) -> str:
        path = self.settings.values.get("trainer.policy.model.path", "")
        if path.startswith(OWN_FOLDER):
            return "a warm-started model" if path.endswith("warm_start") else "a new model"
        return "/".join(PurePath(path).parts[-2:])

    def _evaluations(self, files: list[RolloutFile]) -> tuple[HeldOut | None, HeldOut | None]:
        """The one before training, and the last that can be read."""
        evaluations = [file for file in files if file.phase == "eval"]
        before = next((self._recall(read_held_out, file) for file in evaluations if file.step == 0), None)
        later = (self._recall(read_held_out, file) for file in reversed(evaluations) if file.step > 0)
        after = next(filter(None, later), None)
        last, logged = after or before, self._curves.last_evaluation
        if logged is not None and (last is None or last.file.step < logged):
            self._warnings.append(f"The episodes of the last evaluation, at step {logged:,}, are not in rollouts/.")
        elif after and after.file.step < self._curves.last_step:
            self._warnings.append(
                f"The last evaluation was at step {after.file.step:,}, and training went on to step "
                f"{self._curves.last_step:,}."
            )
        return before, after

    def _episodes(self, files: list[RolloutFile], room: int) -> tuple[list[Record], str]:
        chosen = chosen_files(files, self._curves.failing_steps, room)
        share = file_share(len(files), len(chosen), room)
        samples = [sample for file in chosen if (sample := self._recall(sample_file, file, share, self.settings.hide))]
        episodes = [episode for sample in samples for episode in sample.episodes]
        if not files:
            return [], "The run folder holds no episodes."
        total = sum(sample.total for sample in samples)
        if len(chosen) == len(files) and len(episodes) == total:
            return episodes, f"All {count(total, 'episode')} are here."
        source = f"the {count(len(files), 'file')} in rollouts/"
        if len(chosen) < len(files):
            source = f"{len(chosen)} of {source}: the last, the latest with failures, and others spread over the run"
        return episodes, (
            f"These are a sample, from {source}. A file gives one episode of each environment and stop reason, its "
            "worst and its best, and then others at random while there is room."
        )

    def _recall[Result](self, read: Callable[..., Result], file: RolloutFile, *more: Any) -> Result | None:
        """What the last `read` of the run did not need is forgotten."""
        key = (read, file, *more)
        self._used[key] = self._remembered.get(key) or self._attempt(file, partial(read, file, *more))
        return self._used[key]

    def _attempt[Result](self, file: RolloutFile, read: Callable[[], Result]) -> Result | None:
        try:
            return read()
        except UserError:
            raise
        except UNREADABLE:
            self._warnings.append(f"rollouts/{file.path.name} could not be read.")
            return None


def _settings(run: RunFolder) -> ShownSettings:
    try:
        config = yaml.safe_load(read_text(run.config))
    except (UserError, yaml.YAMLError):
        return ShownSettings()
    return shown(config) if isinstance(config, dict) else ShownSettings()


def _only(names: list[str]) -> str | None:
    return label(names[0].removeprefix("verifiers_")) if len(names) == 1 else None


def _about_pairs(pairs: Sample | None) -> str:
    if pairs is None or len(pairs.episodes) == pairs.total:
        return ""
    return f"{len(pairs.episodes):,} of the {pairs.total:,} pairs are here, drawn at random. The result uses them all."


def overlap_of(run: RunFolder) -> Overlap:
    """Nothing is known of a run that has no such record."""
    try:
        return Overlap(**run.read_start()["overlap"])
    except (UserError, KeyError, TypeError):
        return Overlap()
