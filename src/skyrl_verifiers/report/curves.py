"""`metrics.jsonl` as curves of a bounded length. Each line is read once, however often the page is written."""

import json
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from skyrl_verifiers.errors import count
from skyrl_verifiers.report.sizes import LONGEST_LABEL, Record, number, size, within

MOST_POINTS, FEWEST_POINTS = 512, 32
MOST_CURVES = 2000
FAILING_STEPS = 3
SCOPE = re.compile(r"^(?:train|eval)/[^/]+/")
# What the page draws without being asked, most needed first. Other curves are the first to go if room is short.
CHARTED = tuple(
    map(
        re.compile,
        (
            r"reward/avg_raw_reward|avg_score|opd/reverse_kl",
            r"environment/success/mean",
            r"policy/policy_(entropy|kl)|loss/avg_kl|rollout/(avg_truncated|num_failed)|generate/avg_assistant_tokens",
            r"environment/.*|timing/.*|rollout/(in_group_std|avg_turns)|policy/(grad_norm|minibatch_.*_mean)",
        ),
    )
)


@dataclass
class Bucket:
    """Sums over neighbouring steps."""

    steps: float = 0
    values: float = 0
    count: int = 0


class Curve:
    def __init__(self) -> None:
        self._buckets: list[Bucket] = []
        self._width = 1
        self.total = 0.0

    def add(self, step: int, value: float) -> None:
        if not self._buckets or self._buckets[-1].count == self._width:
            if len(self._buckets) == MOST_POINTS:
                self._buckets, self._width = _merged(self._buckets, 2), self._width * 2
            self._buckets.append(Bucket())
        last = self._buckets[-1]
        last.steps += step
        last.values += value
        last.count += 1
        self.total += value

    def points(self, most: int) -> Record:
        """`width` logged values make one point."""
        factor = math.ceil(len(self._buckets) / most)
        buckets = _merged(self._buckets, factor) if factor > 1 else self._buckets
        return {
            "x": [number(bucket.steps / bucket.count) for bucket in buckets],
            "y": [number(bucket.values / bucket.count) for bucket in buckets],
            "width": self._width * factor,
        }


class Curves:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._curves: dict[str, Curve] = defaultdict(Curve)
        self._not_finite: Counter[str] = Counter()
        self._bad_lines = 0
        self._overflowed = False
        self.last_step = 0
        self.last_evaluation: int | None = None
        self.failing_steps: deque[int] = deque(maxlen=FAILING_STEPS)
        """The latest in which a training episode failed."""

    def catch_up(self) -> None:
        """Read the lines that were added since the last call. One that has no end yet is left for the next."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                try:
                    row = json.loads(line)
                    step = int(row.pop("step"))
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                    self._bad_lines += bool(line.strip())
                else:
                    self._add(step, row)

    def total(self, key: str) -> float:
        return self._curves[key].total if key in self._curves else 0

    def scopes(self, phase: str) -> list[str]:
        """The environments that have keys of their own in a phase, as those keys spell them."""
        return sorted({key.split("/")[1] for key in self._curves if key.startswith(f"{phase}/")} - {"all"})

    def timings(self) -> dict[str, float | None]:
        return {key: number(curve.total) for key, curve in self._curves.items() if key.startswith("timing/")}

    def fitted(self, room: int) -> tuple[dict[str, Record], list[str]]:
        """The curves in at most `room` bytes, and what that cost."""
        # With one environment, its own keys only repeat those under eval/all/.
        repeated = tuple(f"eval/{scope}/" for scope in self.scopes("eval")) if len(self.scopes("eval")) == 1 else ()
        keys = sorted((key for key in self._curves if not key.startswith(repeated)), key=_rank)
        charted = [key for key in keys if _rank(key) < len(CHARTED)]
        most = MOST_POINTS
        while most > FEWEST_POINTS and sum(size((key, self._curves[key].points(most))) for key in charted) > room:
            most //= 2
        curves = dict(within(((key, self._curves[key].points(most)) for key in keys), room))
        cuts = []
        if (width := max((curve["width"] for curve in curves.values()), default=1)) > 1:
            cuts.append(f"A point of a long curve is the mean of up to {width:,} logged values.")
        if len(curves) < len(keys) or self._overflowed:
            cuts.append(f"There is room for {count(len(curves), 'metric')}. The others are in metrics.jsonl.")
        return curves, cuts

    def warnings(self) -> list[str]:
        found = [f"{key} was not finite in {count(times, 'step')}." for key, times in self._not_finite.most_common(3)]
        if self._bad_lines:
            found.append(f"{count(self._bad_lines, 'line')} of metrics.jsonl could not be read.")
        return found

    def _add(self, step: int, row: Mapping[str, Any]) -> None:
        self.last_step = step
        if "eval/all/rollout/num_episodes" in row:
            self.last_evaluation = step
        if row.get("rollout/num_failed"):
            self.failing_steps.append(step)
        for key, value in row.items():
            if key not in self._curves and not self._has_room_for(key):
                self._overflowed = True
            elif not isinstance(value, int | float) or not math.isfinite(value):
                self._not_finite[key] += 1
            else:
                self._curves[key].add(step, value)

    def _has_room_for(self, key: str) -> bool:
        """An environment may make up names without end, and must not crowd out the trainer's."""
        most = MOST_CURVES // 2 if "environment/" in key and "/success/" not in key else MOST_CURVES
        return len(key) <= LONGEST_LABEL and len(self._curves) + len(self._not_finite) < most


def _merged(buckets: list[Bucket], factor: int) -> list[Bucket]:
    return [
        Bucket(sum(one.steps for one in group), sum(one.values for one in group), sum(one.count for one in group))
        for group in batched(buckets, factor)
    ]


def _rank(key: str) -> int:
    name = SCOPE.sub("", key)
    return next((rank for rank, pattern in enumerate(CHARTED) if pattern.fullmatch(name)), len(CHARTED))
