"""Which episodes the page holds. The choice is the same each time, and opens a bounded number of files."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from skyrl_verifiers.report.sizes import Record, number, size, within
from skyrl_verifiers.report.transcript import COLUMNS, episode
from skyrl_verifiers.runs.held_out import HeldOut, TaskKey
from skyrl_verifiers.runs.rollouts import RolloutFile, task_of

FILES = {"train": 32, "eval": 8, "scout": 4}
"""How many steps of each phase are spread over a run."""
BYTES_A_FILE = 40_000
"""With less room than this for each file, fewer are opened."""
MOST_EPISODES_A_FILE = 512
MOST_PAIRS = 400
LONGEST_EPISODE, SHORTEST_EPISODE = 24_000, 400
"""In characters."""

Hide = Callable[[str], str]


@dataclass(frozen=True)
class Sample:
    episodes: list[Record]
    total: int
    """How many the file has."""


def chosen_files(files: Sequence[RolloutFile], failing_steps: Collection[int], room: int) -> list[RolloutFile]:
    """The last of each phase, the latest with failures, and others spread evenly."""
    by_phase = [own for phase in FILES if (own := [file for file in files if file.phase == phase])]
    most = max(room // BYTES_A_FILE, 2)
    share = min(most / sum(FILES.values()), 1)
    chosen = [
        *(own[-1] for own in by_phase),
        *(file for file in files if file.phase == "train" and file.step in failing_steps),
        *chain.from_iterable(_spread(own, max(int(FILES[own[0].phase] * share), 1)) for own in by_phase),
    ]
    return sorted(list(dict.fromkeys(chosen))[:most])


def file_share(files: int, chosen: int, room: int) -> int:
    """It shrinks in few jumps as a run grows, and not back again, since each change means reading every file anew."""
    places = max(chosen, min(files, sum(FILES.values()), room // BYTES_A_FILE), 1)
    return room // (places + -places % 8 if places > 8 else places)


def sample_file(file: RolloutFile, room: int, hide: Hide) -> Sample:
    """First one episode of each environment and stop reason, and the best and the worst. Then others at random."""
    kinds: dict[tuple[str, str], tuple[bytes, int]] = {}
    draws, rewards = [], []
    for place, row in file.rows(["data_source", "task_id", "seat", "sample", "reward", "stop_reason"]):
        draws.append(draw := (_lot((*task_of(row), row["sample"])), place))
        kind = row["data_source"], row["stop_reason"]
        kinds[kind] = min(kinds.get(kind, draw), draw)
        if number(row["reward"]) is not None:
            rewards.append((row["reward"], place))
    failures_first = [kinds[kind] for kind in sorted(kinds, key=lambda kind: kind[1] != "error")]
    ends = [min(rewards), max(rewards)] if rewards else []
    order = dict.fromkeys(place for _, place in (*failures_first, *ends, *heapq.nsmallest(MOST_EPISODES_A_FILE, draws)))
    kept = _first_that_fit(file, list(order)[:MOST_EPISODES_A_FILE], room, hide)
    return Sample([kept[place] | {"step": file.step, "phase": file.phase} for place in sorted(kept)], len(draws))


def sample_pairs(before: HeldOut, after: HeldOut, room: int, hide: Hide) -> Sample:
    """Held-out tasks at random, from each environment and agent in turn. Each side is its first scored episode."""
    groups: dict[tuple[str, str], list[TaskKey]] = defaultdict(list)
    for task in sorted(before.tasks.keys() & after.tasks.keys(), key=_lot):
        groups[task[0], task[2]].append(task)
    tasks = [task for turn in zip_longest(*(groups[key] for key in sorted(groups))) for task in turn if task]
    sides = []
    for scores in (before, after):
        played = [scores.tasks[task] for task in tasks[:MOST_PAIRS]]
        kept = _first_that_fit(scores.file, [one.place for one in played], room // 2, hide)
        sides.append(
            [kept[one.place] | {"mean": number(one.mean), "tries": len(one.rewards)} for one in played[: len(kept)]]
        )
    return Sample(
        within(({"before": one, "after": other} for one, other in zip(*sides, strict=False)), room), len(tasks)
    )


def _first_that_fit(file: RolloutFile, places: Sequence[int], room: int, hide: Hide) -> dict[int, Record]:
    """The longest start of `places` that fits, found in one pass. What is known not to fit is not decoded."""
    ranks = {place: rank for rank, place in enumerate(places)}
    characters = min(max(room // 8, SHORTEST_EPISODE), LONGEST_EPISODE)
    kept: dict[int, tuple[Record, int]] = {}
    limit = len(places)

    def may_fit(place: int) -> bool:
        return ranks.get(place, limit) < limit

    for place, row in file.rows(COLUMNS, may_fit):
        record = episode(row, characters, hide)
        kept[ranks[place]] = record, size(record) + len(',"step":1000000,"phase":"train"')
        room -= kept[ranks[place]][1]
        while room < 0 and kept:
            limit = max(kept)
            room += kept.pop(limit)[1]
    return {places[rank]: record for rank, (record, _) in kept.items()}


def _spread(files: Sequence[RolloutFile], most: int) -> Sequence[RolloutFile]:
    """The stride doubles as a run grows, so that a file that is chosen later was chosen before, if it was there."""
    stride = 1
    while len(files) > most * stride:
        stride *= 2
    return files[::stride]


def _lot(key: Iterable[object]) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
