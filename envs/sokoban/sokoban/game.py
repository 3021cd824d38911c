"""One episode: replies in, observations and rewards out. It knows nothing of models."""

from dataclasses import dataclass

from sokoban.board import Board
from sokoban.config import SokobanConfig
from sokoban.text import Content, instructions, observation, read_reply

ACTION_COST, BOX_PLACED, SOLVED = 0.1, 1.0, 10.0


@dataclass(frozen=True)
class Turn:
    reward: float
    """What its actions earned."""
    well_formed: bool
    num_actions: int
    effective: bool
    """Whether its last action moved the player."""


class Game:
    def __init__(self, config: SokobanConfig, board: Board) -> None:
        self.config, self.board = config, board
        self.turns: list[Turn] = []

    @property
    def actions_left(self) -> int:
        return self.config.budget - sum(turn.num_actions for turn in self.turns)

    @property
    def over(self) -> bool:
        return self.board.solved or not self.actions_left or len(self.turns) >= self.config.max_turns

    def message(self) -> Content:
        """What the player is told before its next turn."""
        if not self.turns:
            news = instructions(self.config)
        else:
            last = self.turns[-1]
            news = f"Reward: {last.reward:g}" + ("" if last.well_formed else "\nThat reply was not in the right form.")
        return observation(self.config, news, self.board, len(self.turns) + 1, self.actions_left)

    def play(self, reply: str) -> None:
        actions, well_formed = read_reply(self.config, reply)
        start, count, effective = self.board, 0, False
        for action in actions[: self.actions_left]:
            before, self.board = self.board, self.board.after(action)
            count, effective = count + 1, self.board != before
            if self.board.solved:
                break
        placed = self.board.boxes_placed - start.boxes_placed
        reward = BOX_PLACED * placed + SOLVED * self.board.solved - ACTION_COST * count
        self.turns.append(Turn(round(reward, 9), well_formed, count, effective))

    def turn_rewards(self) -> list[float]:
        """They add up to the episode's reward. A failure pays for the actions it left, so giving up gains nothing."""
        rewards = [turn.reward - abs(self.config.format_penalty) * (not turn.well_formed) for turn in self.turns]
        if rewards and not self.board.solved:
            rewards[-1] -= ACTION_COST * self.actions_left
        return [round(reward, 9) for reward in rewards]

    def reward(self) -> float:
        # Rounded, so that equal results are equal numbers however the moves were spread over turns.
        return round(sum(self.turn_rewards()), 9)

    def metrics(self) -> dict[str, float]:
        count = max(1, len(self.turns))
        return {
            "success": float(self.board.solved),
            "num_actions": float(self.config.budget - self.actions_left),
            "action_is_valid": sum(turn.num_actions > 0 for turn in self.turns) / count,
            "action_is_effective": sum(turn.effective for turn in self.turns) / count,
        }
