"""Make boards, and neighbours of a board. All chance comes from the `Random` that is passed in."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from random import Random
from typing import NamedTuple

from sokoban.board import Board, cells, interior, reachable
from sokoban.search import TooLarge, layers, solve

# Effort is counted in placings of the boxes, not in seconds, so that every machine makes the same boards.
EFFORT_A_ROOM, MOST_EFFORT_A_ROOM, PATIENCE = 20, 5_000, 500_000
REFUSED_A_BOARD, MOST_REFUSED = 100, 3_000
MUTATION_ATTEMPTS = 200
WALK_A_SIDE, TURN_CHANCE = 1.7, 0.35


class Level(NamedTuple):
    board: Board
    solution_length: int


def generate(
    rng: Random, size: tuple[int, int], num_boxes: int, lengths: range, keep: Callable[[Board], bool]
) -> Iterator[Level]:
    """The boards that `keep` accepts. It ends when a long search finds none, or `keep` refuses nearly all."""
    wasted = refused = 0
    while wasted < PATIENCE and refused < MOST_REFUSED:
        level, effort = _attempt(rng, size, num_boxes, lengths)
        wasted += EFFORT_A_ROOM + effort
        if level and keep(level.board):
            wasted, refused = 0, max(0, refused - REFUSED_A_BOARD)
            yield level
        elif level:
            refused += 1


def _attempt(rng: Random, size: tuple[int, int], num_boxes: int, lengths: range) -> tuple[Level | None, int]:
    """Draw a room and a length, and take any position that far from solved, or as far as the room allows."""
    floor = _carve(rng, *size)
    if floor.bit_count() <= 2 * num_boxes:
        return None, 0
    targets = sum(rng.sample(list(cells(floor)), num_boxes))
    wanted, effort, length = rng.choice(lengths), 0, 0
    starts: list[tuple[int, int]] = []
    for depth, layer in enumerate(layers(floor, targets, size[1])):
        if depth in lengths and (unplaced := [item for item in layer.items() if not item[0] & targets]):
            length, starts = depth, unplaced
        effort += len(layer)
        if depth == wanted or effort > MOST_EFFORT_A_ROOM:
            break
    if not starts:
        return None, effort
    boxes, players = rng.choice(starts)
    return Level(Board(*size, floor, targets, boxes, rng.choice(list(cells(players)))), length), effort


def _carve(rng: Random, height: int, width: int) -> int:
    """Walk at random through solid wall, and clear a small shape at each step."""
    inside = interior(height, width)
    # Each is drawn around the cell in row 1, column 1.
    above, left, here, right, below = 1 << 1, 1 << width, 1 << width + 1, 1 << width + 2, 1 << 2 * width + 1
    shapes = (left | right, above | below, left | below, left | below | below >> 1, right | below)
    headings = (-width, width, -1, 1)
    place = rng.randrange(1, height - 1) * width + rng.randrange(1, width - 1)
    floor, heading = 0, rng.choice(headings)
    for _ in range(int(WALK_A_SIDE * (height + width))):
        if rng.random() < TURN_CHANCE:
            heading = rng.choice(headings)
        if inside >> place + heading & 1:
            place += heading
        floor |= (here | rng.choice(shapes)) << place - width - 1
    return floor & inside


def mutate(rng: Random, board: Board, lengths: range, keep: Callable[[Board], bool]) -> Level | None:
    """Another puzzle, one edit away, that `keep` accepts and whose shortest solution is among `lengths`."""
    puzzle = board.puzzle()
    with suppress(TooLarge):
        for _ in range(MUTATION_ATTEMPTS):
            edited = _edit(rng, board)
            if edited and edited.puzzle() != puzzle and keep(edited):
                solution = solve(edited, lengths[-1])
                if solution and len(solution) in lengths:
                    return Level(edited, len(solution))
    return None


def _edit(rng: Random, board: Board) -> Board | None:
    """Add or take away a wall, or move the player, a box or a target. None if that would split the room."""
    empty = board.floor & ~(board.targets | board.boxes | board.player)
    part = rng.choice(("floor", "targets", "boxes", "player"))
    walls = interior(board.height, board.width) & ~board.floor
    if not (choices := list(cells(empty | walls if part == "floor" else empty))):
        return None
    change = rng.choice(choices)
    if part != "floor":
        change |= rng.choice(list(cells(getattr(board, part))))
    edited = board._replace(**{part: getattr(board, part) ^ change})
    return edited if reachable(edited.player, edited.floor, edited.width) == edited.floor else None
