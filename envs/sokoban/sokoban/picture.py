"""A board as a PNG, drawn with the standard library alone."""

import base64
import struct
import zlib
from functools import cache

from sokoban.board import BOX, BOX_ON_TARGET, PLAYER, PLAYER_ON_TARGET, TARGET, WALL, Board

# Pixels along a cell's side. Qwen3-VL makes one token of a square of this size.
CELL = 32
PALETTE = {
    "white": (255, 255, 255),
    "silver": (200, 200, 200),
    "black": (0, 0, 0),
    "red": (220, 30, 30),
    "orange": (255, 160, 0),
    "blue": (30, 80, 230),
}
LEGEND = (
    "The picture shows the board from above, as a grid of cells. Walls are black, and the floor is white. You are the "
    "blue disc, a box is an orange square, and a target is a cell with a red frame."
)


def data_url(board: Board) -> str:
    return f"data:image/png;base64,{base64.b64encode(png(board)).decode()}"


def png(board: Board) -> bytes:
    # Each line of pixels begins with its filter, which is none.
    lines = (b"\0" + b"".join(parts) for row in board.rows() for parts in zip(*map(_tile, row), strict=True))
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", board.width * CELL, board.height * CELL, 8, 2, 0, 0, 0),  # 8-bit RGB.
        b"IDAT": zlib.compress(b"".join(lines)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


@cache
def _tile(symbol: str) -> list[bytes]:
    return [b"".join(bytes(PALETTE[_colour(symbol, x, y)]) for x in range(CELL)) for y in range(CELL)]


def _colour(symbol: str, x: int, y: int) -> str:
    """A target is a frame, so that it still shows under a box or the player."""
    margin = min(x, y, CELL - 1 - x, CELL - 1 - y)
    if margin == 0:
        return "silver"
    if symbol == WALL:
        return "black"
    if symbol in (TARGET, BOX_ON_TARGET, PLAYER_ON_TARGET) and margin <= CELL // 8:
        return "red"
    if symbol in (BOX, BOX_ON_TARGET) and margin >= CELL // 5:
        return "orange"
    if symbol in (PLAYER, PLAYER_ON_TARGET) and abs(complex(x + 0.5, y + 0.5) - complex(CELL, CELL) / 2) <= CELL / 3:
        return "blue"
    return "white"
