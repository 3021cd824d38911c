"""The arguments of the environment."""

from typing import Literal, Self

import verifiers.v1 as vf
from pydantic import Field, model_validator


class GuessNumberConfig(vf.TasksetConfig):
    split: Literal["train", "validation"] = "train"
    seed: int = 0
    """Chooses and orders the lists. It never moves one to the other split."""
    num_train: int | None = Field(None, ge=1)
    """Training tasks. None means all."""
    num_eval: int | None = Field(None, ge=1)

    largest: int = Field(9, ge=2, le=9999)
    """The numbers run from 0 to this."""
    num_candidates: int = Field(7, ge=2, le=100)
    """The length of the list that the secret is in."""
    max_turns: int = Field(4, ge=1, le=100)
    format_penalty: float = Field(0.5, allow_inf_nan=False)
    """Its size is subtracted for each reply without a number, whichever sign it is given.

    It is large, so that a new model explores among the digits and not among its hundreds of other tokens.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_candidates > self.largest:
            raise ValueError(
                f"lists of num_candidates={self.num_candidates} numbers from 0 to largest={self.largest} cannot "
                "differ, so none can be held out. Lower num_candidates or raise largest"
            )
        return self
