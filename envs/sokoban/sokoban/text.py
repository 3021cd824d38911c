"""What the player is shown, and how its reply is read."""

import re
from collections.abc import Sequence
from typing import Any

from sokoban import picture
from sokoban.board import DOWN, LEFT, SYMBOLS, Board, cells
from sokoban.config import MEANINGS, SokobanConfig

# Some chat templates open the think block themselves, so only its end is looked for.
ANSWER_AFTER_THOUGHT = re.compile(r"</think>\s*<answer>")
ANSWER = re.compile("<answer>")
# Some servers drop an empty think block, so a model that imitates the baselines must not learn one.
THOUGHT = "I have a plan."

Content = str | list[dict[str, Any]]
"""Of a chat message: its text, or OpenAI's content parts."""


def instructions(config: SokobanConfig) -> str:
    lines = [config.prompt]
    if config.observation == "image":
        lines.append(picture.LEGEND)
    elif config.observation_format != "coord":
        symbols = [config.grid_lookup[code] for code in range(len(SYMBOLS))]
        names = dict(zip(symbols, MEANINGS, strict=True)) | config.grid_vocab
        lines.append(f"Symbols: {', '.join(f'{symbol} {name}' for symbol, name in names.items())}.")
    if config.observation_format != "grid":
        lines.append("A place is (row, column), counted from 0 at the top left.")
    lines.append(
        f"Actions: {', '.join(config.action_lookup.values())}. You have {config.max_turns} turn(s) and {config.budget} "
        f"action(s) in all. Give up to {config.max_actions_per_turn} a turn, separated by {config.action_sep}."
    )
    if config.max_tokens:
        lines.append(f"Keep each reply within {config.max_tokens} tokens.")
    return "\n".join(filter(None, lines))


def observation(config: SokobanConfig, news: str, board: Board, turn: int, actions_left: int) -> Content:
    lines = [news, f"Turn {turn}, actions left: {actions_left}"]
    form = f"Reply in the form {write_reply(config, [DOWN, LEFT][: config.max_actions_per_turn], 'your reasoning')}"
    if config.observation == "image":
        return [
            {"type": "text", "text": "\n".join([*lines, ""])},
            {"type": "image_url", "image_url": {"url": picture.data_url(board)}},
            {"type": "text", "text": f"\n{form}"},
        ]
    if config.observation_format != "coord":
        symbols = {ord(symbol): config.grid_lookup[code] for code, symbol in enumerate(SYMBOLS)}
        lines.append(board.text().translate(symbols))
    if config.observation_format != "grid":
        lines += _coordinates(board, with_walls=config.observation_format == "coord")
    return "\n".join([*lines, form])


def _coordinates(board: Board, with_walls: bool) -> list[str]:
    groups = {"Targets": board.targets, "Boxes": board.boxes, "You": board.player}
    if with_walls:
        groups = {"Walls": ~board.floor & (1 << board.height * board.width) - 1, **groups}
    return [f"Size: {board.height} rows, {board.width} columns"] + [
        f"{name}: {', '.join(str(divmod(cell.bit_length() - 1, board.width)) for cell in cells(mask))}"
        for name, mask in groups.items()
    ]


def write_reply(config: SokobanConfig, actions: Sequence[int], thought: str = THOUGHT) -> str:
    answer = f" {config.action_sep} ".join(config.action_lookup[action] for action in actions)
    return f"{f'<think>{thought}</think>' if config.enable_think else ''}<answer>{answer}</answer>"


def read_reply(config: SokobanConfig, reply: str) -> tuple[list[int], bool]:
    """The actions of the first answer, and whether the reply was well formed. Actions past a turn's limit are cut."""
    opening = (ANSWER_AFTER_THOUGHT if config.enable_think else ANSWER).search(reply)
    answer, closed, _ = reply[opening.end() :].partition("</answer>") if opening else ("", "", "")
    pieces = [piece.strip().casefold() for piece in answer.split(config.action_sep) if closed and piece.strip()]
    pieces = pieces[: config.max_actions_per_turn]
    known = {str(action): action for action in config.action_lookup}
    known |= {name.casefold(): action for action, name in config.action_lookup.items()}
    actions = [known[piece] for piece in pieces if piece in known]
    return actions, 0 < len(actions) == len(pieces)
