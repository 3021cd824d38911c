"""Players to hold a model against. Each one chooses the actions of a game's next turn, and none sees the slips."""

import math
from collections import defaultdict
from functools import lru_cache
from random import Random

from frozen_lake.game import Game
from frozen_lake.lake import ACTIONS, GOAL, ICE, Lake

MOVES = range(len(ACTIONS))
PLAN_WIDTH, SCRIPT_WIDTH = 16, 100
# Of two ways that are equally safe, this prefers the shorter.
DISCOUNT = 0.999

# The chance of being in each place.
Spread = dict[int, float]


def random_actions(game: Game, rng: Random) -> list[int]:
    return rng.choices(MOVES, k=_room(game))


def fixed_actions(game: Game, script: list[int]) -> list[int]:
    return script[-game.actions_left :][: _room(game)]


def oracle_actions(game: Game) -> list[int]:
    """The plan with the best chance of the goal. On slippery ice it is as short as the turns allow, to look again."""
    config, lake, left = game.config, game.lake, game.actions_left
    count = math.ceil(left / (config.max_turns - len(game.turns))) if config.slip_chance else left
    values = _values(lake, config.slip_chance, config.budget)
    beam: list[tuple[list[int], Spread]] = [([], {game.place: 1.0})]
    for step in range(1, min(count, _room(game)) + 1):
        grown = [
            ([*plan, move], _moved(lake, spread, move, config.slip_chance)) for plan, spread in beam for move in MOVES
        ]
        beam = sorted(grown, key=lambda entry: -_worth(entry[1], values[left - step]))[:PLAN_WIDTH]
        if all(lake.cells[place] != ICE for place in beam[0][1]):
            break
    return beam[0][0]


def _room(game: Game) -> int:
    return min(game.config.max_actions_per_turn, game.actions_left)


def _moved(lake: Lake, spread: Spread, move: int, slip_chance: float) -> Spread:
    moved: Spread = defaultdict(float)
    for turn, chance in ((0, 1 - slip_chance), (-1, slip_chance / 2), (1, slip_chance / 2)):
        for place, share in spread.items() if chance else ():
            moved[lake.after(place, move + turn)] += share * chance
    return moved


def _worth(spread: Spread, values: list[float]) -> float:
    return sum(share * values[place] for place, share in spread.items())


@lru_cache(maxsize=1)
def _values(lake: Lake, slip_chance: float, budget: int) -> list[list[float]]:
    """For each number of actions left, each place's chance of the goal for a player who looks after every move."""
    places = range(len(lake.cells))
    options = [[_moved(lake, {place: 1.0}, move, slip_chance) for move in MOVES] for place in places]
    values = [[float(cell == GOAL) for cell in lake.cells]]
    for _ in range(budget):
        best = [DISCOUNT * max(_worth(spread, values[-1]) for spread in options[place]) for place in places]
        values.append([1.0 if lake.cells[place] == GOAL else best[place] for place in places])
    return values


def best_script(games: list[tuple[Lake, list[int]]], length: int) -> list[int]:
    """The string of moves that wins the most of these maps with their slips, as far as a beam search finds."""

    def promise(entry: tuple[list[int], list[int]]) -> float:
        """A game that is still open counts for a little, since it may yet be won."""
        cells = [lake.cells[place] for (lake, _), place in zip(games, entry[1], strict=True)]
        return cells.count(GOAL) + 0.02 * (length - len(entry[0])) * cells.count(ICE)

    def advanced(places: list[int], move: int, step: int) -> list[int]:
        return [lake.after(place, move + slips[step]) for (lake, slips), place in zip(games, places, strict=True)]

    beam: list[tuple[list[int], list[int]]] = [([], [lake.start for lake, _ in games])]
    for step in range(length):
        grown = [([*script, move], advanced(places, move, step)) for script, places in beam for move in MOVES]
        beam = sorted(grown, key=promise, reverse=True)[:SCRIPT_WIDTH]
    return beam[0][0]
