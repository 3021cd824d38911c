"""A map, the rule of a move, and how maps are made and split."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from frozen_lake.config import FrozenLakeConfig

ICE, HOLE, GOAL, PLAYER, PLAYER_IN_HOLE, PLAYER_ON_GOAL = tuple("_OGPX√")
# In this order an action's neighbours are the two sides to which it can slip.
ACTIONS = ("Left", "Down", "Right", "Up")
STEPS = ((0, -1), (1, 0), (0, 1), (-1, 0))
# One puzzle in this many is for validation.
SHARE = 5
# The maps end once so many cells have been drawn in vain, or nearly every map is a repeat.
PATIENCE, REFUSED_A_MAP, MOST_REFUSED = 400_000, 100, 3_000


@dataclass(frozen=True)
class Lake:
    size: int
    cells: str
    """Ice, holes and the goal, row after row."""
    start: int

    @classmethod
    def parse(cls, text: str) -> "Lake":
        flat = text.replace("\n", "")
        return cls(text.count("\n") + 1, flat.replace(PLAYER, ICE), flat.index(PLAYER))

    def rows(self, place: int) -> list[str]:
        player = {ICE: PLAYER, HOLE: PLAYER_IN_HOLE, GOAL: PLAYER_ON_GOAL}[self.cells[place]]
        flat = self.cells[:place] + player + self.cells[place + 1 :]
        return [flat[first : first + self.size] for first in range(0, len(flat), self.size)]

    def after(self, place: int, action: int) -> int:
        """Where a move that does not slip ends. The shore stops it, and nothing leaves a hole or the goal."""
        (row, column), (down, right) = divmod(place, self.size), STEPS[action % len(STEPS)]
        inside = 0 <= row + down < self.size and 0 <= column + right < self.size
        return place + down * self.size + right if inside and self.cells[place] == ICE else place

    def solution_length(self) -> int | None:
        seen, frontier, length = {self.start}, {self.start}, 0
        while frontier:
            frontier = {self.after(place, action) for place in frontier for action in range(len(ACTIONS))} - seen
            seen, length = seen | frontier, length + 1
            if any(self.cells[place] == GOAL for place in frontier):
                return length
        return None

    def puzzle(self) -> int:
        """A number shared by every rotation and reflection of this map."""
        rows = self.rows(self.start)
        columns = list(map("".join, zip(*rows, strict=True)))
        # Reversing the text turns a map by half.
        views = ["\n".join(lines) for lines in (rows, rows[::-1], columns, columns[::-1])]
        first = min(*views, *(view[::-1] for view in views))
        return int.from_bytes(hashlib.sha256(first.encode()).digest()[:16])


def slips(seed: int, chance: float, count: int) -> list[int]:
    """What is added to each action of an episode: 0, or a quarter turn to either side."""
    rng = Random(seed)
    return [-1 if draw < chance / 2 else int(draw < chance) for draw in (rng.random() for _ in range(count))]


def generate(config: FrozenLakeConfig, validation: bool) -> Iterator[tuple[Lake, int, int]]:
    """Distinct maps of one split, each with the length of its shortest path and a seed for its slips."""
    rng, area = Random(f"{config.seed} {validation}"), config.size**2
    seen: set[object] = set()
    wasted = refused = 0
    while wasted < PATIENCE and refused < MOST_REFUSED:
        cells = [ICE if rng.random() < config.p else HOLE for _ in range(area)]
        start, goal = rng.sample(range(area), 2)
        cells[start], cells[goal] = ICE, GOAL
        lake, wasted = Lake(config.size, "".join(cells), start), wasted + area
        if (length := lake.solution_length()) is None or length not in config.lengths:
            continue
        puzzle = lake.puzzle()
        # Validation has no puzzle twice, so that its results are independent.
        key = puzzle if validation else lake
        if key in seen or (puzzle % SHARE == 0) != validation:
            refused += 1
            continue
        seen.add(key)
        wasted, refused = 0, max(0, refused - REFUSED_A_MAP)
        yield lake, length, rng.getrandbits(32)
    if not seen:
        raise ValueError(
            f"No {'validation' if validation else 'training'} map of {config.lengths[0]} to {config.lengths[-1]} moves "
            f"was found with size={config.size} and p={config.p}. Change those, or lower min_solution_length"
        )
