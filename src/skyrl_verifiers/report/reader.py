"""Everything that the page says of one run, from its folder alone. What cannot be read is said, and the rest shown."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from skyrl_verifiers.data.identity import Overlap
from skyrl_verifiers.errors import UserError, count
from skyrl_verifiers.report.answer import answers
from skyrl_verifiers.report.curves import Curves
from skyrl_verifiers.report.pictures import pictures
from skyrl_verifiers.report.sampling import Sample, chosen_files, file_share, sample_file, sample_pairs
from skyrl_verifiers.report.settings import MODEL, OWN_FOLDER, read_settings
from skyrl_verifiers.report.sizes import Record, label, number, size, within
from skyrl_verifiers.report.teacher import with_teacher
from skyrl_verifiers.runs.best import best_step
from skyrl_verifiers.runs.folder import RunFolder
from skyrl_verifiers.runs.held_out import HeldOut, evaluations_in, read_held_out
from skyrl_verifiers.runs.images import images_beside
from skyrl_verifiers.runs.rollouts import RolloutFile, list_rollouts

# Shares of a run's room. Episodes get SPREAD, and then all that is left but OTHER, for the totals and warnings.
ANSWERS, CURVES, SPREAD, OTHER, WORTH_READING = 0.05, 0.25, 0.35, 0.03, 0.002
PICTURES = 0.3
NOTHING = Sample([], [])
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
        self.settings = read_settings(run)
        self.last_evaluation: HeldOut | None = None

    def read(self, room: int, status: str | None = None) -> Record:
        """The data takes about `room` bytes at most. Only the run itself passes `status`."""
        self._remembered, self._used = self._used, {}
        self._warnings = [] if self.settings.values else ["config.yaml is missing or could not be read."]
        live, status = status == "running", status or self._status()
        curves = self._curves
        curves.catch_up()
        files = list_rollouts(self._run.rollouts)
        before, after = self._evaluations(files)
        self.last_evaluation = after or before
        found = list(islice(answers(before, after, self.settings.warmed), MOST_ANSWERS + 1))
        if self.settings.values.get("trainer.teacher.model"):
            found = with_teacher(found, self._run)
        series, cuts = curves.fitted(int(room * CURVES))
        kept = within(found[:MOST_ANSWERS], max(int(room * ANSWERS), size(found[:1])))
        if len(kept) < len(found):
            self._warnings.append(f"There is room for the results of only {len(kept)} environments and agents.")
        images = images_beside(self._run.rollouts)
        for_pictures = int(room * PICTURES) if images.is_dir() else 0
        spare = int(room * (1 - OTHER)) - size(series) - size(kept) - for_pictures
        pairs, samples = self._samples(files, (before, after) if before and after else None, room, spare, live)
        ordered = [sample for file in sorted(samples) if (sample := samples[file])]
        episodes = [episode for sample in ordered for episode in sample.episodes]
        trained = curves.scopes("train") or list({one["environment"] for one in episodes if one["phase"] == "train"})
        paired = [pair[side] for pair in pairs.episodes for side in ("before", "after")]
        overlap = overlap_of(self._run)
        self._warnings[:0] = filter(None, [overlap.about_repeats()])
        return {
            "status": status,
            "model": self._model(),
            "warmed": self.settings.warmed,
            "steps": curves.last_step,
            "totals": {key: number(curves.total(f"rollout/num_{key}")) for key in ("episodes", "failed")},
            "timings": dict(islice(curves.timings().items(), 40)),
            "answers": kept,
            "best": self._best(),
            "overlap": overlap.about_prompts(),
            "curves": series,
            # Keys with no environment in them are this environment's, if it is the only one.
            "only": {"train": _only(trained), "eval": _only(curves.scopes("eval"))},
            "pairs": pairs.episodes,
            "episodes": episodes,
            "pictures": pictures([*paired, *reversed(episodes)], images, for_pictures),
            "left_out": {
                "pairs": pairs.left_out,
                "episodes": [part for sample in ordered for part in sample.left_out],
                "steps": Counter(file.phase for file in files if file not in samples),
            },
            "warnings": list(dict.fromkeys([*self._warnings, *curves.warnings()]))[:MOST_WARNINGS],
            "sampling": {
                "curves": " ".join(cuts),
                "episodes": _about_episodes(files, samples),
                "pairs": _about_pairs(pairs),
            },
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
        path, warmed = self.settings.values.get(MODEL, ""), self.settings.warmed
        if path == f"{OWN_FOLDER}/{self._run.warm_start.name}":
            return "a warm-started model"
        name = "a new model" if path.startswith(OWN_FOLDER) else "/".join(PurePath(path).parts[-2:])
        return f"{name}, warm-started" if warmed else name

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

    def _samples(
        self, files: list[RolloutFile], sides: tuple[HeldOut, HeldOut] | None, room: int, spare: int, live: bool
    ) -> tuple[Sample, dict[RolloutFile, Sample | None]]:
        """The pairs, and the episodes of each file that was opened. The other parts have left `spare` of `room`.

        Steps from all over the run get a share each. What they leave goes to whole files, the held-out ones first.
        """
        hide, pairs = self.settings.hide, NOTHING
        chosen = chosen_files(files, self._curves.failing_steps, int(room * SPREAD))
        share = file_share(len(files), len(chosen), int(room * SPREAD))
        samples = {file: self._recall(sample_file, file, share, hide) for file in chosen}
        spare -= sum(sample.size for sample in samples.values() if sample)
        # A run that is training writes its page often, and must not read all its files each time.
        latest_first = (chosen if live else files)[::-1]

        def pair_up(more: int) -> None:
            nonlocal pairs, spare
            if sides and (pairs is NOTHING or (pairs.left_out and more > pairs.size // 10)):
                spare, more = spare + pairs.size, more + pairs.size
                pairs = self._attempt(sides[1].file, partial(sample_pairs, *sides, more, hide)) or NOTHING
                spare -= pairs.size

        def fill_up(*phases: str) -> None:
            nonlocal spare
            for file in (file for phase in phases for file in latest_first if file.phase == phase):
                old = samples.get(file, NOTHING)
                if old is None or (old is not NOTHING and not old.left_out) or spare < room * WORTH_READING:
                    continue
                new = self._attempt(file, partial(sample_file, file, spare + old.size, hide))
                if new is None or len(new.episodes) > len(old.episodes):  # More room also makes them longer.
                    samples[file] = new
                    spare += old.size - (new or NOTHING).size
                if new and new.left_out:
                    return

        pair_up(spare // 2)
        fill_up("eval")
        pair_up(spare)
        fill_up("train", "scout")
        return pairs, samples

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


def _only(names: list[str]) -> str | None:
    return label(names[0].removeprefix("verifiers_")) if len(names) == 1 else None


def _about_episodes(files: list[RolloutFile], samples: dict[RolloutFile, Sample | None]) -> str:
    if not files:
        return "The run folder holds no episodes."
    read = [sample for sample in samples.values() if sample]
    lost = sum(part["count"] for sample in read for part in sample.left_out)
    if not lost and len(samples) == len(files):
        return f"All {count(sum(len(sample.episodes) for sample in read), 'episode')} are here."
    parts = [count(lost, "episode") + " of the steps that are here"] * bool(lost)
    parts += [f"{len(files) - len(samples):,} of the {len(files):,} files in rollouts/"] * (len(samples) < len(files))
    return f"The page leaves out {', and '.join(parts)}. Of each step it keeps the worst episodes first."


def _about_pairs(pairs: Sample) -> str:
    if not (lost := sum(part["count"] for part in pairs.left_out)):
        return ""
    kept = len(pairs.episodes)
    return f"{kept:,} of the {kept + lost:,} pairs are here, those that changed most first. The result uses them all."


def overlap_of(run: RunFolder) -> Overlap:
    """Nothing is known of a run that has no such record."""
    try:
        return Overlap(**run.read_start()["overlap"])
    except (UserError, KeyError, TypeError):
        return Overlap()
