"""Sokoban as a Verifiers environment."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import verifiers.v1 as vf

from sokoban import baselines
from sokoban.board import Board
from sokoban.config import SokobanConfig
from sokoban.game import Game
from sokoban.generate import Level, mutate
from sokoban.splits import Splits
from sokoban.text import write_reply

# The fixed reply is chosen on this many training boards.
FITTING_BOARDS = 1000


class SokobanData(vf.TaskData):
    board: str
    """A row a line, always in the symbols `#_O√XPS`."""
    solution_length: int
    """The moves of a shortest solution."""


class SokobanTask(vf.Task[SokobanData]):
    pass


def _text_of(given: str | Path | None) -> str | None:
    path = os.path.expanduser(given or "")  # noqa: PTH111 - Path raises on a long text
    if os.path.isfile(path):  # noqa: PTH113
        return Path(path).read_text(encoding="utf-8-sig")
    if isinstance(given, Path) or re.fullmatch(r"\S*(/\S+|\.(txt|md))", path):
        raise ValueError(f"system_prompt names the file {given}, which does not exist. Correct it, or give the text")
    return given or None


def _prompt(game: Game) -> str | vf.Messages:
    content = game.message()
    return content if isinstance(content, str) else [vf.UserMessage(content=content)]


class SokobanTaskset(vf.Taskset[SokobanTask, SokobanConfig]):
    BASELINES = ("random", "fixed", "oracle")

    def __init__(self, config: SokobanConfig) -> None:
        # Verifiers takes `system_prompt` for a file, and GRL for the text.
        super().__init__(config.model_copy(update={"system_prompt": None}))
        self._system_prompt = _text_of(config.system_prompt)
        self._splits, self._validation = Splits(config), config.split == "validation"
        self._count = config.num_eval if self._validation else config.num_train
        self.INFINITE = self._count is None and self._splits.file(self._validation) is None

    def load(self) -> Iterator[SokobanTask]:
        return map(self._task, islice(self._splits.levels(self._validation), self._count))

    def _task(self, level: Level) -> SokobanTask:
        data = SokobanData(
            system_prompt=self._system_prompt,
            prompt=_prompt(Game(self.config, level.board)),
            board=level.board.text(),
            solution_length=level.solution_length,
        )
        return SokobanTask(data, self.config.task)

    def mutate(self, task: SokobanTask, rng: Random) -> SokobanTask | None:
        """A solvable neighbour of the board that is not for validation, if one is found."""
        board, held_out = Board.parse(task.data.board), self._splits.held_out
        level = mutate(rng, board, self.config.lengths, lambda edited: not held_out(edited.puzzle()))
        return self._task(level) if level else None

    def play_baseline(self, name: str, task: SokobanTask, rng: Random) -> dict[str, Any]:
        """The episode in which one of `BASELINES` plays the task."""
        game = Game(self.config, Board.parse(task.data.board))
        players: dict[str, Callable[[], list[int]]] = {
            "random": lambda: baselines.random_actions(game, rng),
            "fixed": lambda: baselines.fixed_actions(game, self._script),
            "oracle": lambda: baselines.oracle_actions(game),
        }
        system = task.data.system_prompt
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        while not game.over:
            reply = write_reply(self.config, players[name]())
            messages += [{"role": "user", "content": game.message()}, {"role": "assistant", "content": reply}]
            game.play(reply)
        return {"messages": messages, "reward": game.reward(), "metrics": game.metrics()}

    @cached_property
    def _script(self) -> list[int]:
        levels = islice(self._splits.levels(validation=False), FITTING_BOARDS)
        return baselines.best_script((level.board for level in levels), self.config.budget)


class SokobanEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class SokobanEnv(vf.Env[SokobanEnvConfig]):
    async def run(self, task: SokobanTask, agents: vf.Agents) -> None:
        game = Game(self.taskset.config, Board.parse(task.data.board))
        async with agents.player.interaction(task) as player:
            while not game.over:
                segment = await player.turn(_prompt(game) if game.turns else None)
                if segment.terminated:
                    break
                # A server may have taken the think block out of the text.
                thought = getattr(segment.messages[-1], "reasoning_content", None) is not None
                game.play(f"<think></think>{segment.last_reply}" if thought else segment.last_reply)
        player.trace.record_reward("game_reward", game.reward())
        player.trace.record_metrics(game.metrics())
        player.trace.info["turn_rewards"] = game.turn_rewards()
