"""A v1 environment whose tasks say how it should behave, and misbehave."""

import asyncio
import itertools
import os
import random
import signal
import time
from pathlib import Path
from typing import Literal

import verifiers.v1 as vf

from scenarios.tools import Calculator

print("Environments may print while they are imported.")
if (tripwire := Path(os.environ.get("SCENARIOS_TRIPWIRE", ""))).is_file():
    tripwire.unlink()
    os._exit(5)


class Data(vf.TaskData):
    observations: list[str] = []  # noqa: RUF012
    repeat: int = 1
    """How many times over each observation is sent, to make a huge one."""
    score: float | None = None
    """The reward. By default it follows from the last reply."""
    fault: str = ""
    info: dict = {}  # noqa: RUF012
    partner: Literal["", "frozen", "trained"] = ""


class Task(vf.Task[Data]):
    bonus = 0

    async def setup(self, runtime: vf.Runtime) -> None:
        if self.data.fault == "block":
            await runtime.run_background(["sleep", "3599"], {}, "sleep.log")
            time.sleep(3600)

    @vf.reward
    async def judged(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        fault, reply = self.data.fault, trace.last_reply
        if fault == "raise" or reply == "crash" or (fault == "sometimes" and len(reply) % 3 == 0):
            raise ValueError("the scorer broke")
        if fault == "command":
            try:
                return float((await runtime.run(["true"], {})).exit_code == 0)
            except Exception:
                return 0.0
        if fault == "coarse":
            return len(reply) % 2
        if fault == "literals":
            return self.bonus * (self.data.info == {1: (2, 3), "key": os.environ["MY_KEY"]})
        if fault in ("nan", "inf", "none"):
            return None if fault == "none" else float(fault)
        return len(reply) / 10 if self.data.score is None else self.data.score

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns

    @vf.stop
    async def told_to_stop(self, trace: vf.Trace) -> bool:
        return trace.last_reply == "enough"

    @vf.intercept
    async def censor(self, response: vf.Response) -> vf.Response | None:
        if self.data.fault == "rewrite":
            return response.model_copy(update={"message": vf.AssistantMessage(content="censored")})
        return None


class Config(vf.TasksetConfig):
    size: int = 12
    distinct: int | None = None
    endless: bool = False
    shuffled: bool = False
    fault: str = ""
    rules: str = ""
    tools: bool = False
    judge_api_key: str = ""
    split: Literal["train", "train_again"] = "train"


class Tasks(vf.Taskset[Task, Config]):
    @property
    def INFINITE(self) -> bool:
        return self.config.endless

    def load(self):
        config = self.config
        for index in itertools.count() if config.endless else range(config.size):
            if config.fault == "load" and index == 5:
                raise RuntimeError("the sixth task is missing")
            if config.fault == "die" and index == 5:
                os._exit(3)
            number = random.randrange(10**9) if config.shuffled else index % (config.distinct or 10**9)
            data = Data(name=f"task-{index}", prompt=f"Question {number}", observations=["Go on."], fault=config.fault)
            task = Task(data, config.task)
            if config.fault == "seeded":
                task = task.with_data(prompt="Play.", info={"seed": index})
            if config.rules:
                task = task.with_data(system_prompt=config.rules)
            if config.fault == "leak":
                raise RuntimeError(f"the service refused {config.judge_api_key}")
            if config.fault == "partners":
                task = task.with_data(partner="trained", fault="")
            if config.fault == "stateful":
                task.secret = object()
            if config.fault == "literals":
                task = task.with_data(info={1: (2, 3), "key": config.judge_api_key})
                task.bonus = 4
            yield task

    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())] if config.tools else []


class Agents(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()
    partner: vf.AgentConfig = vf.AgentConfig()


class Game(vf.Env[Agents]):
    async def run(self, task, agents):
        data = task.data
        if data.fault == "exit":
            os._exit(7)
        if data.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if data.fault == "hoard":
            self.hoard = b"x" * 10**9
            await asyncio.Future()
        if data.fault == "slow start":
            time.sleep(0.1)
        if data.fault == "slow and synchronous":
            time.sleep(7)
        if data.fault == "hang":
            await asyncio.Future()
        async with agents.player.interaction(task) as player:
            segment = await player.turn(None if data.prompt else "The environment speaks first.")
            for observation in data.observations:
                if not segment.terminated:
                    segment = await player.turn(observation * data.repeat)
        if data.partner:
            agents.partner.trainable = data.partner == "trained"
            await agents.partner.run(task.with_data(prompt="You are the partner.", score=5.0))
        if data.fault == "env":
            raise RuntimeError("the game broke")


__all__ = ["Game", "Tasks"]
