"""Wordle as a Verifiers environment."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import verifiers.v1 as vf

from wordle import baselines
from wordle.config import WordleConfig
from wordle.game import Game, write_reply
from wordle.lexicon import split_words


class WordleData(vf.TaskData):
    secret: str


class WordleTask(vf.Task[WordleData]):
    pass


class WordleTaskset(vf.Taskset[WordleTask, WordleConfig]):
    BASELINES = ("random", "fixed", "oracle")

    def load(self) -> Iterator[WordleTask]:
        config, validation = self.config, self.config.split == "validation"
        words = split_words(config.word_length, validation)
        Random(str(config.seed)).shuffle(words)
        for word in words[: config.num_eval if validation else config.num_train]:
            prompt = Game(config, word).message()
            data = WordleData(system_prompt="You are a careful Wordle player.", prompt=prompt, secret=word)
            yield WordleTask(data, config.task)

    def play_baseline(self, name: str, task: WordleTask, rng: Random) -> dict[str, Any]:
        """The episode in which one of `BASELINES` plays the task."""
        game, length = Game(self.config, task.data.secret), self.config.word_length
        training = task.data.secret in baselines.known_words(length, training=True)

        def oracle() -> str:
            # The best guesses make one tree. A model that imitates it learns it by heart, and wins no held-out game.
            if training:
                return rng.choice(baselines.candidates(length, game.clues, training))
            return baselines.best_guess(length, game.clues, game.turns_left)

        players: dict[str, Callable[[], str]] = {
            "random": lambda: rng.choice(baselines.known_words(length, training)),
            "fixed": lambda: baselines.fixed_guess(length, len(game.turns)),
            "oracle": oracle,
        }
        messages = [{"role": "system", "content": task.data.system_prompt}] if task.data.system_prompt else []
        while not game.over:
            reply = write_reply(self.config, players[name]().upper())  # A new tokenizer spells capitals out.
            messages += [{"role": "user", "content": game.message()}, {"role": "assistant", "content": reply}]
            game.play(reply)
        return {"messages": messages, "reward": game.reward(), "metrics": game.metrics()}


class WordleEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class WordleEnv(vf.Env[WordleEnvConfig]):
    async def run(self, task: WordleTask, agents: vf.Agents) -> None:
        game = Game(self.taskset.config, task.data.secret)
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
