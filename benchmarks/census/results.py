"""From what the stages found to an environment's result, and from the results to the table."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

SAME, WEAK, VARIES = "trains", "trains (weak)", "trains (varies)"
DIFFERS, NOT_COMPARED, FAILS = "rewards differ", "not compared", "fails"
NO_INSTALL, NEEDS, NOT_TRIED = "does not install", "needs more", "not tried"
OUTCOMES = (SAME, WEAK, VARIES, DIFFERS, NOT_COMPARED, FAILS)
LONGEST_CAUSE = 320


@dataclass(frozen=True)
class Result:
    name: str
    stood_in: bool
    needs: str | None = None
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The findings of each stage that ran."""
    stops_with: str | None = None
    """A pattern for the error that the need causes. Any other error counts as a failure."""

    def verdict(self) -> tuple[str, str]:
        """The outcome, and the cause if it is a miss or proves less than it seems to."""
        errors = {name: found["error"] for name, found in self.stages.items() if "error" in found}
        if not self.stages:
            return NOT_TRIED, f"By its code, it needs {self.needs}."
        if self.stages["install"].get("has_packages") is False:
            return NO_INSTALL, _sentence(errors["install"])
        for name in (name for name in ("install", "prepare", "play", "train") if name in errors):
            if self.stops_with and re.search(self.stops_with, errors[name]):
                return NEEDS, f"It needs {self.needs}. In {name}: {_sentence(errors[name])}"
            too = " Its own Verifiers fails too." if name == "play" and "reference" in errors else ""
            return FAILS, f"In {name}:{too} {_sentence(errors[name])}"
        if "reference" in errors:
            return NOT_COMPARED, f"In the reference: {errors['reference']}"
        outcome, cause = compare(*self.rewards())
        return outcome, " ".join(filter(None, [cause, *self._doubts()]))

    def _doubts(self) -> Iterator[str]:
        if self.needs:
            yield f"It also needs {self.needs}, which these replies did not show."
        episodes = [one for name in ("play", "train") for one in self.stages.get(name, {}).get("episodes", [])]
        for name, error in dict(item for one in episodes for item in one.get("reward_errors", {}).items()).items():
            yield f"Its reward function {name} raised {error.rstrip('.')}."
        ours, theirs = (set(self.stages[name].get("shown_to_judge", [])) for name in ("play", "reference"))
        if ours != theirs:
            yield "Its judge is shown other text than under its own Verifiers."

    def rewards(self) -> tuple[list[float], list[list[float]]]:
        """Ours, and those of each of the reference's rounds."""
        rounds = [one for name in ("reference", "repeat") for one in self.stages.get(name, {}).get("rounds", [])]
        ours, *theirs = ([episode["reward"] for episode in one] for one in (self.stages["play"]["episodes"], *rounds))
        return ours, theirs


def compare(ours: list[float], rounds: list[list[float]]) -> tuple[str, str]:
    """A reward is excused only if the environment's own reward for that very episode changes between rounds."""
    if any(len(theirs) != len(ours) for theirs in rounds):
        return DIFFERS, f"We have {len(ours)} rewards, and its own Verifiers has {len(rounds[0])}."
    episodes = list(zip(ours, zip(*rounds, strict=True), strict=True))
    steady = [(reward, theirs[0]) for reward, theirs in episodes if _alike(*theirs)]
    if not all(_alike(*pair) for pair in steady):
        return DIFFERS, f"We give {_listed(ours)}, and its own Verifiers gives {_listed(rounds[0])}."
    if len(steady) < len(ours):
        return VARIES, "Its own rewards change from run to run."
    return (WEAK, f"Every reward is {ours[0]:.4g}.") if _alike(*ours) else (SAME, "")


def table(results: list[Result]) -> str:
    lines = ["| Environment | Verifiers | Data | Result | Cause |", "|---|---|---|---|---|"]
    counts = Counter[tuple[str, bool]]()
    for result in sorted(results, key=lambda result: result.name.lower()):
        outcome, cause = result.verdict()
        counts[outcome, result.stood_in] += 1
        data = "" if outcome not in OUTCOMES else "stood in" if result.stood_in else "own"
        release = result.stages.get("install", {}).get("release", "")
        lines.append(f"| `{result.name}` | {release} | {data} | {outcome} | {_cell(cause)} |")

    def row(label: str, *outcomes: str) -> str:
        own, stood_in = (sum(counts[outcome, kind] for outcome in outcomes) for kind in (False, True))
        return f"| {label} | {own} | {stood_in} | {own + stood_in} |"

    lines += ["", "| Result | Own data | Stood-in data | All |", "|---|---|---|---|"]
    lines += [
        *(row(outcome, outcome) for outcome in OUTCOMES),
        row("**All that install and have what they need**", *OUTCOMES),
    ]
    no_install, needs, untried = (counts[one, False] + counts[one, True] for one in (NO_INSTALL, NEEDS, NOT_TRIED))
    apart = f"{no_install} that do not install, {needs} that stop for something outside, and {untried} not tried"
    return "\n".join([*lines, "", f"Counted apart: {apart}."])


def _sentence(error: str) -> str:
    """What the user is told, without the environment's name or what is quoted after the fix."""
    return re.sub(r"(?s)^The environment '\S+' cannot be \w+\. |\n(Its error was|uv says):.*", "", error)


def _alike(first: float, *others: float) -> bool:
    return all(math.isclose(first, other, rel_tol=1e-9, abs_tol=1e-12) for other in others)


def _listed(rewards: list[float]) -> str:
    return ", ".join(f"{reward:.6g}" for reward in rewards)


def _cell(cause: str) -> str:
    """One short line, with only the last part of each path."""
    text = re.sub(r"(?<![\w:/.<])(?:file://)?(?:/[\w.@+-]+)+/(?=[\w.-])", "", " ".join(cause.split()))
    text = text if len(text) <= LONGEST_CAUSE else f"{text[:LONGEST_CAUSE]}..."
    return re.sub(r"[\\|<*\[]", r"\\\g<0>", text)
