"""FrozenLake as a Verifiers environment."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

import verifiers.v1 as vf

from frozen_lake import baselines
from frozen_lake.config import FrozenLakeConfig
from frozen_lake.game import Game, write_reply
from frozen_lake.lake import Lake, generate, slips

# The fixed reply is chosen on this many training maps.
FITTING_MAPS = 1000


class FrozenLakeData(vf.TaskData):
    board: str
    solution_length: int
    """The moves of a shortest path, if none slips."""
    slip_seed: int
    """Every attempt at a task slips on the same moves, so that a group's rewards differ by play and not by luck."""


class FrozenLakeTask(vf.Task[FrozenLakeData]):
    def game(self, config: FrozenLakeConfig) -> Game:
        return Game(config, Lake.parse(self.data.board), self.data.slip_seed)


class FrozenLakeTaskset(vf.Taskset[FrozenLakeTask, FrozenLakeConfig]):
    BASELINES = ("random", "fixed", "oracle")

    def __init__(self, config: FrozenLakeConfig) -> None:
        super().__init__(config)
        self._validation = config.split == "validation"
        self._count = config.num_eval if self._validation else config.num_train
        self.INFINITE = self._count is None

    def load(self) -> Iterator[FrozenLakeTask]:
        for lake, length, slip_seed in islice(generate(self.config, self._validation), self._count):
            data = FrozenLakeData(
                system_prompt="You are a careful FrozenLake player.",
                prompt=Game(self.config, lake, slip_seed).message(),
                board="\n".join(lake.rows(lake.start)),
                solution_length=length,
                slip_seed=slip_seed,
            )
            yield FrozenLakeTask(data, self.config.task)

    def play_baseline(self, name: str, task: FrozenLakeTask, rng: Random) -> dict[str, Any]:
        """The episode in which one of `BASELINES` plays the task."""
        game = task.game(self.config)
        players: dict[str, Callable[[], list[int]]] = {
            "random": lambda: baselines.random_actions(game, rng),
            "fixed": lambda: baselines.fixed_actions(game, self._script),
            "oracle": lambda: baselines.oracle_actions(game),
        }
        messages = [{"role": "system", "content": task.data.system_prompt}] if task.data.system_prompt else []
        while not game.over:
            reply = write_reply(self.config, players[name]())
            messages += [{"role": "user", "content": game.message()}, {"role": "assistant", "content": reply}]
            game.play(reply)
        return {"messages": messages, "reward": game.reward(), "metrics": game.metrics()}

    @cached_property
    def _script(self) -> list[int]:
        config = self.config
        maps = islice(generate(config, validation=False), FITTING_MAPS)
        games = [(lake, slips(seed, config.slip_chance, config.budget)) for lake, _, seed in maps]
        return baselines.best_script(games, config.budget)


class FrozenLakeEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class FrozenLakeEnv(vf.Env[FrozenLakeEnvConfig]):
    async def run(self, task: FrozenLakeTask, agents: vf.Agents) -> None:
        game = task.game(self.taskset.config)
        async with agents.player.interaction(task) as player:
            while not game.over:
                segment = await player.turn(game.message() if game.turns else None)
                if segment.terminated:
                    break
                # A server may have taken the think block out of the text.
                thought = getattr(segment.messages[-1], "reasoning_content", None) is not None
                game.play(f"<think></think>{segment.last_reply}" if thought else segment.last_reply)
        player.trace.record_reward("game_reward", game.reward())
        player.trace.record_metrics(game.metrics())
        player.trace.info["turn_rewards"] = game.turn_rewards()
