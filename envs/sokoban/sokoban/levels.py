"""Read a file of levels in the XSB notation, which Boxoban also uses."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from sokoban.board import FLOOR, WALL, Board, interior, reachable
from sokoban.config import LARGEST_SIDE

XSB = "# -_.*$@+"
AS_SYMBOLS = str.maketrans(XSB, "#___O√XPS")
# A byte-order mark, a form feed, DOS's end of file, and a no-break space.
UNSEEN = str.maketrans({"\ufeff": "", "\f": "", "\x1a": "", "\xa0": " "})
LARGEST_FILE = 16 << 20


@dataclass(frozen=True)
class FileLevel:
    board: Board
    place: str
    """The file, and the line where the level starts."""


def read_levels(path: Path) -> list[FileLevel]:
    levels = []
    for line, rows in _blocks(path):
        place = f"{path}, line {line}"
        try:
            levels.append(FileLevel(_board(rows), place))
        except ValueError as error:
            raise ValueError(f"{place}: the level {error}. Correct it or take it out") from None
    if not levels:
        raise ValueError(f"{path} holds no level. Draw them with # wall, @ player, $ box and . target")
    return levels


def _text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"The level file {path} cannot be read: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"The level file {path} is over {LARGEST_FILE >> 20} MiB. Split it")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")  # A title may be in any encoding.


def _blocks(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each run of rows, with the number of its first line. Any other line is a title or a comment."""
    rows: list[str] = []
    for number, line in enumerate(
        [*_without_long_comments(re.split(r"\r*\n|\r", _text(path).translate(UNSEEN))), ""], 1
    ):
        row = line.partition(";")[0].rstrip().expandtabs()
        strange = [symbol for symbol in row if symbol not in XSB]
        if WALL in row and not strange:
            rows.append(row)
            continue
        drawn, core = any(set(earlier) - set("# -_") for earlier in rows), row.strip(" -_")
        closed = drawn and not set(rows[-1]) - set("# -_")
        miswritten = rows and strange and not closed and core[0] == core[-1] == WALL and not _is_words(core)
        if miswritten or (strange and _holds_a_row(row)):
            raise ValueError(f"{path}, line {number}: {strange[0]!r} is not a level's symbol. Use only {XSB!r}")
        boxed = drawn and len(rows) > 2 and all(earlier.endswith(WALL) for earlier in rows)
        if boxed or set("".join(rows)) & set("@+$"):  # Otherwise it is a banner between comments.
            yield number - len(rows), dedent("\n".join(rows)).split("\n")
        rows = []


def _without_long_comments(lines: list[str]) -> list[str]:
    """Blank what lies between `Comment:` and `Comment-End:`, which may hold drawings."""
    kept, start = list(lines), None
    for index, line in enumerate(lines):
        label = line.strip().lower()
        if label.startswith("comment:"):
            start = index
        elif start is not None and label.startswith(("comment-end", "comment_end")):
            kept[start:index], start = [""] * (index - start), None
    return kept


def _is_words(row: str) -> bool:
    return re.search(r"[a-z]{3}|[A-Z]{4}", row) is not None


def _holds_a_row(line: str) -> bool:
    """Whether a player or a box stands between walls in it, as in a quoted, annotated or run-length row."""
    runs = re.findall(r"[#\d|_.*$@+ -]+", line)
    return any(set(run.partition(WALL)[2].rpartition(WALL)[0]) & set("@$") for run in runs)


def _board(rows: list[str]) -> Board:
    width = max(map(len, rows))
    if max(len(rows), width) > LARGEST_SIDE:
        raise ValueError(f"is over {LARGEST_SIDE} cells high or wide")
    board = Board.parse("\n".join(row.translate(AS_SYMBOLS).ljust(width, FLOOR) for row in rows))
    if (players := board.player.bit_count()) != 1:
        raise ValueError(f"has {players} players, not one")
    if board.boxes.bit_count() != board.targets.bit_count() or not board.boxes:
        raise ValueError(f"has {board.boxes.bit_count()} box(es) and {board.targets.bit_count()} target(s)")
    room = reachable(board.player, board.floor, width)
    if room & ~interior(len(rows), width):
        raise ValueError("has a gap in its outer wall")
    if (board.boxes ^ board.targets) & ~room:
        raise ValueError("has a box or a target that is walled off")
    if board.solved:
        raise ValueError("is solved already")
    # What the player cannot reach is shown as wall.
    return board._replace(floor=room, targets=board.targets & room, boxes=board.boxes & room)
