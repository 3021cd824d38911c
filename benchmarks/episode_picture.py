"""Draw a held-out episode of a Sokoban run: `uv run python benchmarks/episode_picture.py RUN_DIR docs/sokoban.png`.

It takes the first board that the trained model solved with 7 moves in two turns.
"""

import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from skyrl_verifiers.runs.rollouts import read_rollouts

sys.path.insert(0, str(Path(__file__).parents[1] / "envs" / "sokoban"))
from sokoban.board import SYMBOLS, Board
from sokoban.config import SokobanConfig
from sokoban.text import read_reply

MOVES = 7
CELL, GAP, MARGIN, TOP = 36, 24, 32, 92
PAPER, INK, FAINT, WALL, FLOOR = "#fbfaf7", "#22262e", "#6b7280", "#3d4556", "#ebe7dd"
TARGET, BOX, PLACED, PLAYER = "#d1495b", "#d99a3d", "#3f9d6b", "#2f6fd0"


def draw_board(draw: ImageDraw.ImageDraw, board: Board, left: int) -> None:
    for row, symbols in enumerate(board.rows()):
        for column, symbol in enumerate(symbols):
            x, y = left + column * CELL, TOP + row * CELL
            wall, whole, inner, spot = ((x + by, y + by, x + CELL - by, y + CELL - by) for by in (0, 1, 5, 10))
            draw.rectangle(wall if symbol == "#" else whole, WALL if symbol == "#" else FLOOR)
            if symbol in "X√":
                draw.rounded_rectangle(inner, 4, BOX if symbol == "X" else PLACED)
            if symbol in "PS":
                draw.ellipse(inner, PLAYER)
            if symbol in "OS":
                draw.ellipse(spot, outline=TARGET, width=4)


def main(run: Path, picture: Path) -> None:
    rows = read_rollouts(run / "rollouts", json.loads((run / "summary.json").read_text())["steps"], "eval")
    episode = next(row for row in rows if row["reward"] == round(11 - 0.1 * MOVES, 1) and row["num_turns"] == 2)
    messages, config = json.loads(episode["messages"]), SokobanConfig()
    board = Board.parse("\n".join(line for line in messages[1]["content"].split("\n") if set(line) <= set(SYMBOLS)))
    pitch = board.width * CELL + GAP
    image = Image.new("RGB", (2 * MARGIN + (MOVES + 1) * pitch - GAP, TOP + board.height * CELL + 64), PAPER)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(24)

    def frame(number: int, caption: str) -> None:
        draw_board(draw, board, MARGIN + number * pitch)
        place = (MARGIN + number * pitch + (pitch - GAP) / 2, TOP + board.height * CELL + 30)
        draw.text(place, caption, PLACED if board.solved else FAINT, font, anchor="mm")

    frame(number := 0, "A held-out board")
    for turn, message in enumerate(messages[2::2], 1):
        first, actions = number + 1, read_reply(config, message["content"])[0]
        for action in actions[: MOVES - number]:
            board, number = board.after(action), number + 1
            frame(number, config.action_lookup[action] + f": reward {episode['reward']:g}" * board.solved)
        names = " || ".join(config.action_lookup[action] for action in actions)
        draw.text((MARGIN + first * pitch, 44), f"Turn {turn}:  {names}", INK, font, anchor="lm")
        draw.line((MARGIN + first * pitch, 70, MARGIN + (number + 1) * pitch - GAP, 70), FAINT, 2)
    image.save(picture, optimize=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
