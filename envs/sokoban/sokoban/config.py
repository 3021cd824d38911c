"""The arguments of the environment. Where GRL has the same setting, it has GRL's name."""

import math
from pathlib import Path
from typing import Any, Literal, Self

import verifiers.v1 as vf
from pydantic import Field, field_validator, model_validator

from sokoban.board import ACTIONS, SYMBOLS

Preset = Literal["s", "m", "l"]
PRESET_FIELDS = ("dim_room", "num_boxes", "min_solution_length", "max_actions_all_turns", "max_turns")
PRESETS = {"s": ((6, 6), 1, 1, 10, 5), "m": ((8, 8), 2, 6, 20, 8), "l": ((10, 10), 3, 12, 30, 12)}
LIFTED_FIELDS = ("max_solution_length", "search_depth", "max_steps")
LARGEST_SIDE = 64

GRID_LOOKUP = dict(enumerate(SYMBOLS))
MEANINGS = ("wall", "floor", "target", "box on a target", "box", "you", "you on a target")
ACTION_LOOKUP = dict(zip(ACTIONS, ("Up", "Down", "Left", "Right"), strict=True))


class SokobanConfig(vf.TasksetConfig):
    split: Literal["train", "validation"] = "train"
    seed: int = 0
    num_train: int | None = Field(None, ge=1)
    """Training boards. None means no end to them."""
    num_eval: int | None = Field(None, ge=1)

    preset: Preset = "s"
    """Supplies those of `PRESET_FIELDS` that are not given."""
    eval_preset: Preset | None = None
    """Replaces all of `PRESET_FIELDS` for validation, and puts `LIFTED_FIELDS` back to their defaults."""
    dim_room: tuple[int, int] = (6, 6)
    """Rows and columns, with the outer wall."""
    num_boxes: int = Field(1, ge=1)
    min_solution_length: int = Field(1, ge=1)
    max_solution_length: int | None = Field(None, ge=1)
    search_depth: int = Field(300, ge=1)
    """The most moves that the generator plays backwards, and so one more cap on a solution's length."""
    levels: Path | None = None
    """A file of XSB or Boxoban levels, to use in place of generated boards."""
    eval_levels: Path | None = None

    max_turns: int = Field(5, ge=1)
    max_actions_per_turn: int = Field(5, ge=1)
    max_actions_all_turns: int = Field(10, ge=1)
    max_steps: int = Field(100, ge=1, le=10_000)
    format_penalty: float = Field(0.1, allow_inf_nan=False)
    """Its size is subtracted for each turn with a faulty reply, whichever sign it is given."""
    enable_think: bool = True

    system_prompt: str | Path | None = "You are a careful Sokoban player."
    """The text itself, or the path of a file that holds it."""
    prompt: str = (
        "Push every box onto a target. Walking into a box pushes it one cell, unless a wall or another box is behind "
        "it. Boxes cannot be pulled."
    )
    max_tokens: int | None = Field(100, ge=1)
    """A length that the prompt asks for. It is not enforced."""
    observation: Literal["text", "image"] = "text"
    """How the board is shown. A picture comes with no text of the board."""
    observation_format: Literal["grid", "coord", "grid_coord"] = "grid"
    render_mode: Literal["text"] = "text"
    grid_lookup: dict[int, str] = GRID_LOOKUP
    grid_vocab: dict[str, str] = Field(default_factory=dict)
    """What the legend calls each symbol."""
    action_lookup: dict[int, str] = ACTION_LOOKUP
    action_sep: str = "||"

    @property
    def budget(self) -> int:
        """The most actions that an episode can hold."""
        return min(self.max_actions_all_turns, self.max_turns * self.max_actions_per_turn, self.max_steps)

    @property
    def lengths(self) -> range:
        """The lengths that a board's shortest solution may have."""
        longest = min(self.budget, self.search_depth, self.max_solution_length or self.budget)
        return range(self.min_solution_length, longest + 1)

    @model_validator(mode="before")
    @classmethod
    def _apply_presets(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given

        def values(preset: Any) -> dict[str, Any]:
            return dict(zip(PRESET_FIELDS, PRESETS.get(str(preset), ()), strict=False))

        validation = given.get("split") == "validation"
        # A preset's least length is for the generator. It must not drop levels from a file.
        listed = {"min_solution_length": 1} if given.get("levels") or (validation and given.get("eval_levels")) else {}
        if validation and given.get("eval_preset"):
            kept = {name: value for name, value in given.items() if name not in LIFTED_FIELDS}
            own = values(given["eval_preset"]) | listed
            if isinstance(each := given.get("max_actions_per_turn"), int) and each > 0 and own.get("max_turns"):
                own["max_turns"] = max(own["max_turns"], math.ceil(own["max_actions_all_turns"] / each))
            return kept | own
        return values(given.get("preset")) | listed | given

    @field_validator("action_sep")
    @classmethod
    def _bare_separator(cls, given: str) -> str:
        return given.strip()

    @field_validator("dim_room", mode="before")
    @classmethod
    def _square(cls, given: Any) -> Any:
        return (given, given) if isinstance(given, int) else given

    @field_validator("grid_lookup")
    @classmethod
    def _whole_grid_lookup(cls, given: dict[int, str]) -> dict[int, str]:
        table = GRID_LOOKUP | given
        if len(table) > len(GRID_LOOKUP) or len(set(table.values())) < len(table):
            raise ValueError("the cell codes are 0 to 6, and each needs a symbol of its own")
        if any(len(symbol) != 1 or symbol.isspace() for symbol in table.values()):
            raise ValueError("a symbol is one character, and not a space")
        return table

    @field_validator("action_lookup")
    @classmethod
    def _whole_action_lookup(cls, given: dict[int, str]) -> dict[int, str]:
        table = ACTION_LOOKUP | {action: name.strip() for action, name in given.items()}
        if len(table) > len(ACTIONS) or len({name.casefold() for name in table.values() if name}) < len(table):
            raise ValueError("the actions are 1 to 4 (up, down, left, right), and each needs a name of its own")
        return table

    @model_validator(mode="after")
    def _check(self) -> Self:
        (height, width), boxes = self.dim_room, self.num_boxes
        if min(height, width) < 3 or max(height, width) > LARGEST_SIDE:
            raise ValueError(f"dim_room is {height}x{width}, but a side has 3 to {LARGEST_SIDE} cells with its walls")
        # A push takes three cells in a row, and each box and target starts on a cell of its own.
        if max(height, width) < 5 or (height - 2) * (width - 2) <= 2 * boxes:
            raise ValueError(
                f"a {height}x{width} room has no space to push {boxes} box(es), as its size includes the outer wall. "
                "Raise dim_room or lower num_boxes"
            )
        if not self.lengths or self.lengths[-1] < boxes:
            raise ValueError(
                f"min_solution_length={self.min_solution_length} and num_boxes={boxes} need longer solutions than "
                f"{self.lengths.stop - 1} move(s), which is the least of max_solution_length, max_actions_all_turns, "
                "max_turns x max_actions_per_turn, max_steps and search_depth"
            )
        if not self.action_sep or any(self.action_sep in name for name in self.action_lookup.values()):
            raise ValueError("action_sep must not be blank, nor part of a name in action_lookup")
        text_only = {"observation_format": "grid", "grid_lookup": GRID_LOOKUP, "grid_vocab": {}}
        for name, default in text_only.items() if self.observation == "image" else ():
            if getattr(self, name) != default:
                raise ValueError(f"{name} is for a board in text, and observation=image shows none. Leave one out")
        if unknown := self.grid_vocab.keys() - self.grid_lookup.values():
            raise ValueError(f"grid_vocab names {' '.join(sorted(unknown))}, which grid_lookup does not use")
        return self
