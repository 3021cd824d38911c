"""Which episodes the page holds. The choice is the same each time, and puts the worst and the changed first."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest

from skyrl_verifiers.report.sizes import Record, number, size, within
from skyrl_verifiers.report.transcript import COLUMNS, environment_name, episode
from skyrl_verifiers.runs.held_out import HeldOut, TaskKey
from skyrl_verifiers.runs.rollouts import RolloutFile, task_of

FILES = {"train": 32, "eval": 8, "scout": 4}
"""How many steps of each phase are spread over a run."""
BYTES_A_FILE = 40_000
"""With less room than this for each file, fewer are opened."""
FEWEST_EPISODES = 8
LONGEST_EPISODE, READABLE_EPISODE, SHORTEST_EPISODE = 24_000, 2000, 400
"""In characters."""
SMALLEST_RECORD = 150
"""In bytes."""

Hide = Callable[[str], str]


@dataclass(frozen=True)
class Sample:
    episodes: list[Record]
    left_out: list[Record]
    """Counts of what did not fit, each with what the page's filters need to know of it."""

    @cached_property
    def size(self) -> int:
        return size(self.episodes) + size(self.left_out)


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
    """One of each environment and stop reason, and the best. Then, in turn: two of the worst, a failure and a draw."""
    kinds: dict[tuple[str, str], tuple[bytes, int]] = {}
    draws, rewards = [], {}
    for place, row in file.rows(["data_source", "task_id", "seat", "sample", "reward", "stop_reason"]):
        draws.append(draw := (_lot((*task_of(row), row["sample"])), place))
        kind = row["data_source"], row["stop_reason"]
        kinds[kind] = min(kinds.get(kind, draw), draw)
        if (reward := number(row["reward"])) is not None:
            rewards[place] = reward
    drawn = [place for _, place in sorted(draws)]
    worst = sorted((place for place in drawn if place in rewards), key=rewards.__getitem__)
    failures_first = [kinds[kind][1] for kind in sorted(kinds, key=lambda kind: kind[1] != "error")]
    turns = _in_turn([worst[::2], worst[1::2], [place for place in drawn if place not in rewards], drawn])
    order = list(dict.fromkeys([*failures_first, *worst[:1], *worst[-1:], *turns]))
    kept = _first_that_fit(file, order, room, _characters(room, FEWEST_EPISODES), hide)
    lost = [reward for place, reward in rewards.items() if place not in kept]
    where = {"step": file.step, "phase": file.phase}
    left_out = {"count": len(drawn) - len(kept), "least": min(lost, default=None), "most": max(lost, default=None)}
    return Sample([kept[place] | where for place in sorted(kept)], [where | left_out] if left_out["count"] else [])


def sample_pairs(before: HeldOut, after: HeldOut, room: int, hide: Hide) -> Sample:
    """The tasks that changed most, down and up and from each environment and agent in turn, and then the worst others.

    Each side is the task's first scored episode.
    """
    changes = {task: after.tasks[task].mean - one.mean for task, one in before.tasks.items() if task in after.tasks}
    signs = {task: (change > 0) - (change < 0) for task, change in changes.items()}
    groups: dict[tuple[int, str, str], list[TaskKey]] = defaultdict(list)
    for task in sorted(changes, key=lambda task: (-abs(changes[task]), after.tasks[task].mean, _lot(task))):
        groups[signs[task], task[0], task[2]].append(task)
    changed = _in_turn(groups[key] for key in sorted(groups) if key[0])
    tasks = changed + _in_turn(groups[key] for key in sorted(groups) if not key[0])
    characters, sides = _characters(room // 3, max(len(changed), FEWEST_EPISODES)), []
    for scores in (before, after):
        played = [scores.tasks[task] for task in tasks]
        kept = _first_that_fit(scores.file, [one.place for one in played], room // 2, characters, hide)
        sides.append(
            [kept[one.place] | {"mean": number(one.mean), "tries": len(one.rewards)} for one in played[: len(kept)]]
        )
    found = zip(tasks, *sides, strict=False)
    pairs = within(({"change": signs[task], "before": one, "after": other} for task, one, other in found), room)
    lost = Counter((signs[task], environment_name(task[0])) for task in tasks[len(pairs) :])
    return Sample(pairs, [{"change": key[0], "environment": key[1], "count": lost[key]} for key in sorted(lost)])


def _in_turn[Item](queues: Iterable[Sequence[Item]]) -> list[Item]:
    return [item for turn in zip_longest(*queues) for item in turn if item is not None]


def _characters(room: int, episodes: int) -> int:
    """How long an episode may be if so many are to fit. It is not cut to a stump for the sake of very many."""
    shortest = min(max(room // FEWEST_EPISODES, SHORTEST_EPISODE), READABLE_EPISODE)
    return min(max(room // episodes, shortest), LONGEST_EPISODE)


def _first_that_fit(
    file: RolloutFile, places: Sequence[int], room: int, characters: int, hide: Hide
) -> dict[int, Record]:
    """The longest start of `places` that fits, found in one pass. What is known not to fit is not decoded."""
    ranks = {place: rank for rank, place in enumerate(places[: max(room // SMALLEST_RECORD, 0)])}
    kept: dict[int, tuple[Record, int]] = {}
    limit = len(ranks)

    def may_fit(place: int) -> bool:
        return ranks.get(place, limit) < limit

    for place, row in file.rows(COLUMNS, may_fit):
        record = episode(row, characters, hide) | {"row": place}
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
