"""Breadth-first search backwards from the solved position. It both makes boards and solves them."""

from collections.abc import Iterator

from sokoban.board import ACTIONS, Board

# For each placing of the boxes, the cells where the player may stand.
Layer = dict[int, int]
# A few seconds of search, counted in placings of the boxes so that every machine gives up at the same point.
MOST_PLACINGS = 2_000_000


class TooLarge(Exception):
    """The search gave up."""


def layers(floor: int, targets: int, width: int) -> Iterator[Layer]:
    """The positions whose shortest solution has 0 moves, then 1, and so on. All of a placing's players move at once."""
    layer = {targets: floor & ~targets}
    seen = dict(layer)
    while layer:
        yield layer
        found: Layer = {}
        for boxes, players in layer.items():
            free = floor & ~boxes
            walked = free & (players << 1 | players >> 1 | players << width | players >> width)
            found[boxes] = found.get(boxes, 0) | walked
            # A player who has a box on one side and room on the other may pull it.
            for shift in (1, width):
                pullers = players & boxes << shift & free >> shift
                while pullers:
                    cell = pullers & -pullers
                    pullers ^= cell
                    moved = boxes ^ cell ^ cell >> shift
                    found[moved] = found.get(moved, 0) | cell << shift
                pullers = players & boxes >> shift & free << shift
                while pullers:
                    cell = pullers & -pullers
                    pullers ^= cell
                    moved = boxes ^ cell ^ cell << shift
                    found[moved] = found.get(moved, 0) | cell >> shift
        layer = {}
        for boxes, players in found.items():
            known = seen.get(boxes, 0)
            if new := players & ~known:
                layer[boxes], seen[boxes] = new, known | new


def solve(board: Board, longest: int | None = None) -> list[int] | None:
    """A shortest solution, or None if there is none of at most `longest` moves."""
    nearer: list[Layer] = []
    placings = 0
    for layer in layers(board.floor, board.targets, board.width):
        if _holds(layer, board):
            return _descend(board, nearer)
        if len(nearer) == longest:
            break
        if (placings := placings + len(layer)) > MOST_PLACINGS:
            raise TooLarge
        nearer.append(layer)
    return None


def _holds(layer: Layer, board: Board) -> bool:
    return bool(layer.get(board.boxes, 0) & board.player)


def _descend(board: Board, nearer: list[Layer]) -> list[int]:
    actions = []
    for layer in reversed(nearer):
        actions.append(next(action for action in ACTIONS if _holds(layer, board.after(action))))
        board = board.after(actions[-1])
    return actions
