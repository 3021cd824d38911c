"""One episode: replies in, observations and rewards out. It knows nothing of models."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from frozen_lake.config import FrozenLakeConfig
from frozen_lake.lake import ACTIONS, GOAL, HOLE, ICE, PLAYER, Lake, slips

SEPARATOR = "||"
# Some chat templates open the think block themselves, so only its end is looked for.
ANSWER_AFTER_THOUGHT = re.compile(r"</think>\s*<answer>")
ANSWER = re.compile("<answer>")
# Some servers drop an empty think block, so a model that imitates the baselines must not learn one.
THOUGHT = "I have a plan."


@dataclass(frozen=True)
class Turn:
    reward: float
    well_formed: bool
    num_actions: int
    effective: bool
    """Whether its last action moved the player."""


class Game:
    def __init__(self, config: FrozenLakeConfig, lake: Lake, slip_seed: int) -> None:
        self.config, self.lake, self.place = config, lake, lake.start
        self._slips = iter(slips(slip_seed, config.slip_chance, config.budget))
        self.turns: list[Turn] = []

    @property
    def solved(self) -> bool:
        return self.lake.cells[self.place] == GOAL

    @property
    def actions_left(self) -> int:
        return self.config.budget - sum(turn.num_actions for turn in self.turns)

    @property
    def over(self) -> bool:
        return self.lake.cells[self.place] != ICE or not self.actions_left or len(self.turns) >= self.config.max_turns

    def message(self) -> str:
        """What the player is told before its next turn."""
        lines = [] if self.turns else _instructions(self.config)
        if self.turns and not self.turns[-1].well_formed:
            lines.append("That reply was not in the right form.")
        example = write_reply(self.config, [1, 0][: self.config.max_actions_per_turn], "your reasoning")
        heading = f"Turn {len(self.turns) + 1}, actions left: {self.actions_left}"
        return "\n".join([*lines, heading, *self.lake.rows(self.place), f"Reply in the form {example}"])

    def play(self, reply: str) -> None:
        actions, well_formed = read_reply(self.config, reply)
        count, effective = 0, False
        for action in actions[: self.actions_left]:
            before, self.place = self.place, self.lake.after(self.place, action + next(self._slips))
            count, effective = count + 1, self.place != before
            if self.lake.cells[self.place] != ICE:
                break
        reward = self.solved - abs(self.config.format_penalty) * (not well_formed)
        self.turns.append(Turn(round(reward, 9), well_formed, count, effective))

    def turn_rewards(self) -> list[float]:
        return [turn.reward for turn in self.turns]

    def reward(self) -> float:
        # Rounded, so that equal results are equal numbers.
        return round(sum(self.turn_rewards()), 9)

    def metrics(self) -> dict[str, float]:
        count = max(1, len(self.turns))
        return {
            "success": float(self.solved),
            "num_actions": float(self.config.budget - self.actions_left),
            "action_is_valid": sum(turn.num_actions > 0 for turn in self.turns) / count,
            "action_is_effective": sum(turn.effective for turn in self.turns) / count,
        }


def _instructions(config: FrozenLakeConfig) -> list[str]:
    slippery = f" The ice is slippery: {config.slip_chance:.0%} of moves go to one side instead."
    return [
        "Cross the frozen lake to the goal. Stepping into a hole ends the game." + slippery * (config.slip_chance > 0),
        f"Symbols: {PLAYER} you, {ICE} ice, {HOLE} hole, {GOAL} goal.",
        f"Actions: {', '.join(ACTIONS)}. You have {config.max_turns} turn(s) and {config.budget} action(s) in all. "
        f"Give up to {config.max_actions_per_turn} a turn, separated by {SEPARATOR}.",
    ]


def write_reply(config: FrozenLakeConfig, actions: Sequence[int], thought: str = THOUGHT) -> str:
    answer = f" {SEPARATOR} ".join(ACTIONS[action] for action in actions)
    return f"{f'<think>{thought}</think>' if config.enable_think else ''}<answer>{answer}</answer>"


def read_reply(config: FrozenLakeConfig, reply: str) -> tuple[list[int], bool]:
    """The actions of the first answer, and whether the reply was well formed. Actions past a turn's limit are cut."""
    opening = (ANSWER_AFTER_THOUGHT if config.enable_think else ANSWER).search(reply)
    answer, closed, _ = reply[opening.end() :].partition("</answer>") if opening else ("", "", "")
    pieces = [piece.strip().capitalize() for piece in answer.split(SEPARATOR) if closed and piece.strip()]
    pieces = pieces[: config.max_actions_per_turn]
    actions = [ACTIONS.index(piece) for piece in pieces if piece in ACTIONS]
    return actions, 0 < len(actions) == len(pieces)
