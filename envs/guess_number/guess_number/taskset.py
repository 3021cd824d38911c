"""Guessing a number, as a Verifiers environment."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

import verifiers.v1 as vf

from guess_number.config import GuessNumberConfig
from guess_number.game import Game

# One list in this many is for validation.
SHARE = 5
MOST_LISTS = 1000


class GuessNumberData(vf.TaskData):
    candidates: list[int]
    secret: int


class GuessNumberTask(vf.Task[GuessNumberData]):
    pass


def split_lists(config: GuessNumberConfig, validation: bool) -> list[tuple[int, ...]]:
    """A list's side follows from the list alone, so no seed or size can put it on both."""
    rng, numbers = Random(str(config.seed)), range(config.largest + 1)
    drawn: dict[tuple[int, ...], None] = {}
    while len(drawn) < min(math.comb(len(numbers), config.num_candidates), MOST_LISTS):
        drawn[tuple(sorted(rng.sample(numbers, config.num_candidates)))] = None
    lists = [one for one in drawn if (hashlib.sha256(str(one).encode()).digest()[0] % SHARE == 0) == validation]
    if not lists:
        raise ValueError(f"{len(drawn)} lists are too few to split. Raise largest")
    return lists


class GuessNumberTaskset(vf.Taskset[GuessNumberTask, GuessNumberConfig]):
    BASELINES = ("random", "fixed", "oracle")

    def load(self) -> Iterator[GuessNumberTask]:
        config, validation = self.config, self.config.split == "validation"
        # Each list comes with each of its secrets, so that a list says nothing of which one it is.
        games = ((candidates, secret) for candidates in split_lists(config, validation) for secret in candidates)
        for candidates, secret in islice(games, config.num_eval if validation else config.num_train):
            prompt = Game(config, candidates, secret).message()
            yield GuessNumberTask(GuessNumberData(prompt=prompt, candidates=candidates, secret=secret), config.task)

    def play_baseline(self, name: str, task: GuessNumberTask, rng: Random) -> dict[str, Any]:
        """The episode in which one of `BASELINES` plays the task."""
        game = Game(self.config, task.data.candidates, task.data.secret)
        players: dict[str, Callable[[], int]] = {
            "random": lambda: rng.randint(0, self.config.largest),
            "fixed": lambda: self._commonest[len(game.turns) % len(self._commonest)],
            "oracle": lambda: game.possible[len(game.possible) // 2],
        }
        messages: list[dict[str, str]] = []
        while not game.over:
            reply = str(players[name]())
            messages += [{"role": "user", "content": game.message()}, {"role": "assistant", "content": reply}]
            game.play(reply)
        return {"messages": messages, "reward": game.reward(), "metrics": game.metrics()}

    @cached_property
    def _commonest(self) -> list[int]:
        """The secrets of the training tasks, commonest first. No fixed sequence wins more of those."""
        counts = Counter(number for candidates in split_lists(self.config, validation=False) for number in candidates)
        return [number for number, _ in counts.most_common()]


class GuessNumberEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class GuessNumberEnv(vf.Env[GuessNumberEnvConfig]):
    async def run(self, task: GuessNumberTask, agents: vf.Agents) -> None:
        game = Game(self.taskset.config, task.data.candidates, task.data.secret)
        async with agents.player.interaction(task) as player:
            while not game.over:
                segment = await player.turn(game.message() if game.turns else None)
                if segment.terminated:
                    break
                game.play(segment.last_reply)
        player.trace.record_reward("game_reward", game.reward())
        player.trace.record_metrics(game.metrics())
        player.trace.info["turn_rewards"] = game.turn_rewards()
