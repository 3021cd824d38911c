"""The arguments of the environment. Where RAGEN has the same setting, it has RAGEN's name."""

from typing import Literal, Self

import verifiers.v1 as vf
from pydantic import Field, model_validator


class FrozenLakeConfig(vf.TasksetConfig):
    split: Literal["train", "validation"] = "train"
    seed: int = 0
    num_train: int | None = Field(None, ge=1)
    """Training maps. None means no end to them."""
    num_eval: int | None = Field(None, ge=1)

    size: int = Field(4, ge=2, le=32)
    p: float = Field(0.8, gt=0, le=1)
    """The chance that a cell is ice, not a hole."""
    min_solution_length: int = Field(1, ge=1)
    max_solution_length: int | None = Field(None, ge=1)
    is_slippery: bool = True
    success_rate: float = Field(0.8, gt=0, le=1)
    """The chance that a move on slippery ice goes where it was meant to, and not to one side."""

    max_turns: int = Field(5, ge=1)
    max_actions_per_turn: int = Field(5, ge=1)
    max_actions_all_turns: int = Field(10, ge=1, le=1000)
    format_penalty: float = Field(0.1, allow_inf_nan=False)
    """Its size is subtracted for each turn with a faulty reply, whichever sign it is given."""
    enable_think: bool = True

    @property
    def budget(self) -> int:
        """The most actions that an episode can hold."""
        return min(self.max_actions_all_turns, self.max_turns * self.max_actions_per_turn)

    @property
    def lengths(self) -> range:
        """The lengths that a map's shortest path may have."""
        return range(self.min_solution_length, min(self.budget, self.max_solution_length or self.budget) + 1)

    @property
    def slip_chance(self) -> float:
        return 1 - self.success_rate if self.is_slippery else 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.lengths:
            raise ValueError(
                f"min_solution_length={self.min_solution_length} is over {self.lengths.stop - 1}, which is the least "
                "of max_solution_length, max_actions_all_turns and max_turns x max_actions_per_turn"
            )
        return self
