"""One episode: replies in, observations and rewards out. It knows nothing of models."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from guess_number.config import GuessNumberConfig

SOLVED = 1.0
HIGHER, LOWER, CORRECT, INVALID = "Higher", "Lower", "Correct", "Invalid"
NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?![0-9])")


@dataclass(frozen=True)
class Turn:
    reward: float
    hint: str
    effective: bool
    """Whether it won, or ruled a candidate out."""


class Game:
    def __init__(self, config: GuessNumberConfig, candidates: Sequence[int], secret: int) -> None:
        self.config, self._candidates, self._secret = config, candidates, secret
        self.possible = list(candidates)
        """The candidates that fit the hints so far: all that a player knows."""
        self.turns: list[Turn] = []

    @property
    def solved(self) -> bool:
        return bool(self.turns) and self.turns[-1].hint == CORRECT

    @property
    def over(self) -> bool:
        return self.solved or len(self.turns) >= self.config.max_turns

    def message(self) -> str:
        """What the player is told before its next turn."""
        if self.turns:
            return self.turns[-1].hint
        return (
            f"My secret number is one of these: {' '.join(map(str, self._candidates))}\nFind it within "
            f"{self.config.max_turns} turn(s). I say {HIGHER} if it is higher than your guess, and {LOWER} if it is "
            "lower. Reply with one number."
        )

    def play(self, reply: str) -> None:
        guess, before = read_reply(reply), self.possible
        if guess is None:
            self.turns.append(Turn(-1 - abs(self.config.format_penalty), INVALID, effective=False))
            return
        below, above = [one for one in before if one < guess], [one for one in before if one > guess]
        hint = CORRECT if guess == self._secret else HIGHER if guess < self._secret else LOWER
        self.possible = {CORRECT: [guess], HIGHER: above, LOWER: below}[hint]
        # The worst case and not the outcome, so that the cost tells a good guess from a lucky one.
        cost = max(len(below), len(above)) / len(before)
        self.turns.append(Turn(SOLVED * (hint == CORRECT) - cost, hint, hint == CORRECT or self.possible != before))

    def turn_rewards(self) -> list[float]:
        return [turn.reward for turn in self.turns]

    def reward(self) -> float:
        # Rounded, so that equal results are equal numbers.
        return round(sum(self.turn_rewards()), 9)

    def metrics(self) -> dict[str, float]:
        count, valid = max(1, len(self.turns)), sum(turn.hint != INVALID for turn in self.turns)
        return {
            "success": float(self.solved),
            "num_actions": float(valid),
            "action_is_valid": valid / count,
            "action_is_effective": sum(turn.effective for turn in self.turns) / count,
        }


def read_reply(reply: str) -> int | None:
    """The last number, after any think block."""
    numbers = NUMBER.findall(reply.rpartition("</think>")[2])
    return int(numbers[-1]) if numbers else None
