"""A game that costs nothing to play. Its reward names the task and the replies, and a task may ask for a fault."""

import asyncio
import os
import signal
import time
import zlib
from collections.abc import Iterator

import verifiers.v1 as vf


class Data(vf.TaskData):
    number: int
    turns: int
    observation: str
    fault: str = ""


class Task(vf.Task[Data]):
    @vf.reward
    async def signature(self, trace: vf.Trace) -> float | None:
        if self.data.fault == "scorer":
            raise ValueError("the scorer broke")
        if self.data.fault in ("nan", "missing"):
            return float("nan") if self.data.fault == "nan" else None
        return self.data.number + zlib.crc32(trace.last_reply.strip().encode()) % 1024 / 1024


class Config(vf.TasksetConfig):
    size: int = 12


class Tasks(vf.Taskset[Task, Config]):
    def load(self) -> Iterator[Task]:
        for number in range(self.config.size):
            prompt = f"Game {number}. " + "Say what comes next. " * 20
            yield Task(Data(prompt=prompt, number=number, turns=2, observation="Go on."), self.config.task)


class Agents(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Game(vf.Env[Agents]):
    async def run(self, task: Task, agents: vf.Agents) -> None:
        async with agents.player.interaction(task) as player:
            await player.turn(None)
            await self._misbehave(task.data.fault)
            for _ in range(task.data.turns - 1):
                await player.turn(task.data.observation)

    async def _misbehave(self, fault: str) -> None:
        if fault == "raise":
            raise RuntimeError("the game broke")
        if fault == "exit":
            os._exit(7)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "block":
            time.sleep(3600)
        if fault == "hoard":
            self.hoard = b"x" * 10**9
        if fault in ("hang", "hoard"):
            await asyncio.Future()


__all__ = ["Game", "Tasks"]
