"""The arguments of the environment."""

from typing import Literal

import verifiers.v1 as vf
from pydantic import Field


class WordleConfig(vf.TasksetConfig):
    split: Literal["train", "validation"] = "train"
    seed: int = 0
    """Orders the words. It never moves one to the other split."""
    num_train: int | None = Field(None, ge=1)
    """Training words. None means all."""
    num_eval: int | None = Field(None, ge=1)

    word_length: Literal[4, 5] = 5
    max_turns: int = Field(6, ge=1, le=100)
    only_real_words: bool = True
    """If false, any letters are a guess."""
    format_penalty: float = Field(0.1, allow_inf_nan=False)
    """Its size is subtracted for each turn without a valid guess, whichever sign it is given."""
    clue_penalty: float = Field(0.0, allow_inf_nan=False)
    """Its size is subtracted for each letter that a guess has or lacks against the earlier marks."""
    feedback: Literal["rows", "pairs"] = "rows"
    """The marks stand in a row under the letters, or each right after its letter."""
    enable_think: bool = True
