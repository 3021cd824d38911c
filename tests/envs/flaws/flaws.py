"""A small v1 environment that is healthy, or has one flaw. The second word of a reply is its answer."""

from typing import Literal

import verifiers.v1 as vf

COLOURS = ("red", "green", "blue")


class Data(vf.TaskData):
    answer: str
    flaw: str
    split: str = ""


class Task(vf.Task[Data]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        words, flaw = trace.last_reply.split(), self.data.flaw
        if flaw == "raises" or (flaw == "raises on empty" and not words):
            raise ValueError("the scorer broke")
        if flaw == "constant":
            return 1.0
        if flaw == "empty wins":  # Only a mistake is punished.
            return float(all(word == self.data.answer for word in words))
        if flaw == "length":
            return len(words) / 100
        if flaw == "penalty":  # Silence beats a weak model, and loses to an answer.
            return 2.0 * (words[1:2] == [self.data.answer]) - len(words) / 20
        if flaw == "boxed":  # Sound, like the next two, but beyond a model that says only colours.
            return float(words == [f"\\boxed{{{self.data.answer}}}"])
        if flaw == "boxed and brief":
            return float(words == [f"\\boxed{{{self.data.answer}}}"]) - len(words) / 100
        if flaw == "own format":
            return float(words == [f"colour={self.data.answer}"]) - 0.1 * bool(words)
        if flaw == "only penalties":
            return -0.1 * sum(word != self.data.answer for word in words)
        return float(words[1:2] == [self.data.answer]) + (flaw == "format too" and len(words) > 1)


class Config(vf.TasksetConfig):
    flaw: str = ""
    split: Literal["train", "validation"] = "train"


class Tasks(vf.Taskset[Task, Config]):
    def load(self):
        flaw, split = self.config.flaw, self.config.split
        held_out = {"leak": range(40), "labelled leak": range(12), "some overlap": range(35, 47)}
        for number in range(40) if split == "train" else held_out.get(flaw, range(40, 52)):
            answer, label = COLOURS[number % 3], split if flaw == "labelled leak" else ""
            task = Task(
                Data(prompt=f"Task {number}: say a word, then {answer}.", answer=answer, flaw=flaw, split=label)
            )
            if flaw == "stateful":
                task.secret = object()
            yield task


class Agents(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Game(vf.Env[Agents]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as player:
            segment = await player.turn()
            while task.data.flaw == "endless" and not segment.terminated and "red" not in segment.last_reply:
                segment = await player.turn("Again.")


__all__ = ["Game", "Tasks"]
