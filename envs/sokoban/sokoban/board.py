"""A position, the rule of a move, and what makes two boards the same puzzle."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

SYMBOLS = "#_O√XPS"
WALL, FLOOR, TARGET, BOX_ON_TARGET, BOX, PLAYER, PLAYER_ON_TARGET = tuple(SYMBOLS)
UP, DOWN, LEFT, RIGHT = ACTIONS = (1, 2, 3, 4)
_AS_CELLS = str.maketrans("01", WALL + FLOOR)


class Board(NamedTuple):
    """A set of cells is an integer, with bit `row * width + column` for each. The border is always wall."""

    height: int
    width: int
    floor: int
    """Every cell that is not wall."""
    targets: int
    boxes: int
    player: int

    @classmethod
    def parse(cls, text: str) -> "Board":
        rows = text.split("\n")
        flat = "".join(rows)

        def where(symbols: str) -> int:
            return sum(1 << index for index, symbol in enumerate(flat) if symbol in symbols)

        return cls(
            len(rows),
            len(rows[0]),
            floor=where(SYMBOLS.replace(WALL, "")),
            targets=where(TARGET + BOX_ON_TARGET + PLAYER_ON_TARGET),
            boxes=where(BOX + BOX_ON_TARGET),
            player=where(PLAYER + PLAYER_ON_TARGET),
        )

    def rows(self) -> list[str]:
        size = self.height * self.width
        flat = list(f"{self.floor:0{size}b}"[::-1].translate(_AS_CELLS))
        for cell in cells(self.targets):
            flat[cell.bit_length() - 1] = TARGET
        for cell in cells(self.boxes):
            flat[cell.bit_length() - 1] = BOX_ON_TARGET if cell & self.targets else BOX
        flat[self.player.bit_length() - 1] = PLAYER_ON_TARGET if self.player & self.targets else PLAYER
        text = "".join(flat)
        return [text[start : start + self.width] for start in range(0, size, self.width)]

    def text(self) -> str:
        return "\n".join(self.rows())

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    @property
    def boxes_placed(self) -> int:
        return (self.boxes & self.targets).bit_count()

    def after(self, action: int) -> "Board":
        """The position after a move. A blocked move changes nothing."""
        height, width, floor, targets, boxes, player = self
        distance = width if action in (UP, DOWN) else 1
        if action in (UP, LEFT):
            step, beyond = player >> distance, player >> 2 * distance
        else:
            step, beyond = player << distance, player << 2 * distance
        if step & boxes:
            if not beyond & floor & ~boxes:
                return self
            boxes ^= step | beyond
        return Board(height, width, floor, targets, boxes, step) if step & floor else self

    def puzzle(self) -> int:
        """A number shared by every rotation and reflection of this board, however thick the wall around it."""
        rows = [row for row in self.rows() if row.strip(WALL)]
        columns = [column for column in map("".join, zip(*rows, strict=True)) if column.strip(WALL)]
        rows = list(map("".join, zip(*columns, strict=True)))
        # Reversing the text turns a board by half.
        views = ["\n".join(lines) for lines in (rows, rows[::-1], columns, columns[::-1])]
        first = min(*views, *(view[::-1] for view in views))
        return int.from_bytes(hashlib.sha256(first.encode()).digest()[:16])


def cells(mask: int) -> Iterator[int]:
    """Each cell of a set, as a set of one."""
    while mask:
        cell = mask & -mask
        yield cell
        mask ^= cell


def interior(height: int, width: int) -> int:
    row = (1 << width - 1) - 2
    return sum(row << width * index for index in range(1, height - 1))


def reachable(start: int, floor: int, width: int) -> int:
    while (grown := start | floor & (start << 1 | start >> 1 | start << width | start >> width)) != start:
        start = grown
    return start
