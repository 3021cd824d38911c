"""Players to hold a model against. Each one chooses the actions of a game's next turn."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from random import Random

from sokoban.board import ACTIONS, Board
from sokoban.game import Game
from sokoban.search import solve

BEAM_WIDTH = 100


def random_actions(game: Game, rng: Random) -> list[int]:
    return rng.choices(ACTIONS, k=_room(game))


def fixed_actions(game: Game, script: list[int]) -> list[int]:
    return script[-game.actions_left :][: _room(game)]


def oracle_actions(game: Game) -> list[int]:
    solution = solve(game.board)
    if solution is None:
        raise ValueError(f"This board has no solution:\n{game.board.text()}")
    return solution[: _room(game)]


def _room(game: Game) -> int:
    return min(game.config.max_actions_per_turn, game.actions_left)


def best_script(boards: Iterable[Board], length: int) -> list[int]:
    """The string of moves that solves the most boards without looking at them, as far as a beam search finds."""
    after = cache(Board.after)
    beam: list[tuple[list[int], Counter[Board]]] = [([], Counter(boards))]
    for _ in range(length):
        grown = []
        for script, unsolved in beam:
            for action in ACTIONS:
                left: Counter[Board] = Counter()
                for board, count in unsolved.items():
                    if not (moved := after(board, action)).solved:
                        left[moved] += count
                grown.append(([*script, action], left))
        beam = sorted(grown, key=lambda entry: entry[1].total())[:BEAM_WIDTH]
    return beam[0][0]
