"""Which boards are for training and which for validation. A puzzle's side never depends on how many are drawn."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from random import Random

from sokoban.board import Board
from sokoban.config import SokobanConfig
from sokoban.generate import Level, generate
from sokoban.levels import FileLevel, read_levels
from sokoban.search import TooLarge, solve

# One puzzle in this many is for validation.
SHARE = 5


class Splits:
    def __init__(self, config: SokobanConfig) -> None:
        self._config = config

    def file(self, validation: bool) -> Path | None:
        return (self._config.eval_levels if validation else None) or self._config.levels

    def held_out(self, puzzle: int) -> bool:
        return puzzle % SHARE == 0 if self._listed is None else puzzle in self._listed

    @cached_property
    def _listed(self) -> frozenset[int] | None:
        """The validation puzzles, if they come from a file. Even a short file has some for each side."""
        if (path := self.file(validation=True)) is None:
            return None
        puzzles = sorted({level.board.puzzle() for level in read_levels(path)})
        if self._config.eval_levels:
            return frozenset(puzzles)
        # By the generator's rule, so that a file and generated boards can be mixed.
        usual = [puzzle for puzzle in puzzles if puzzle % SHARE == 0]
        return frozenset(usual if 0 < len(usual) < len(puzzles) else puzzles[: len(puzzles) > 1])

    def levels(self, validation: bool) -> Iterator[Level]:
        """No board twice, and in validation no puzzle twice, so that its results are independent."""
        config, name = self._config, "validation" if validation else "training"
        seen: set[object] = set()

        def keep(board: Board) -> bool:
            puzzle = board.puzzle()
            key = puzzle if validation else board
            if key in seen or self.held_out(puzzle) != validation:
                return False
            seen.add(key)
            return True

        found: Iterator[Level]
        if path := self.file(validation):
            found = filter(None, (self._solved(level) for level in read_levels(path) if keep(level.board)))
            fix = f"{path} has none of that length that the other split does not take. Add levels, or widen the range"
        else:
            found = generate(Random(f"{config.seed} {name}"), config.dim_room, config.num_boxes, config.lengths, keep)
            fix = (
                f"The settings are dim_room={list(config.dim_room)} and num_boxes={config.num_boxes}. Raise dim_room "
                "or max_actions_all_turns, or lower num_boxes or min_solution_length"
            )
        if (first := next(found, None)) is None:
            raise ValueError(f"No {name} board of {config.lengths[0]} to {config.lengths[-1]} moves was found. {fix}")
        yield first
        yield from found

    def _solved(self, level: FileLevel) -> Level | None:
        """None if the user's range of lengths leaves it out. No level is dropped unasked."""
        config = self._config
        try:
            solution = solve(level.board, config.max_solution_length)
        except TooLarge:
            raise ValueError(
                f"{level.place}: the level is too large for the solver. Take it out, or lower max_solution_length"
            ) from None
        if solution is None:
            if config.max_solution_length:
                return None
            raise ValueError(f"{level.place}: the level has no solution. Correct it or take it out")
        if len(solution) > config.budget:
            raise ValueError(
                f"{level.place}: the level takes {len(solution)} moves, and an episode has {config.budget}. Raise "
                f"max_actions_all_turns, max_turns and max_steps, or set max_solution_length={config.budget} to skip "
                "such levels"
            )
        return Level(level.board, len(solution)) if len(solution) >= config.min_solution_length else None
