"""A v1 environment whose scoring goes wrong in the way that the policy's reply names."""

import asyncio
import datetime
import math
import zoneinfo
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy
import verifiers.v1 as vf

MOMENT = datetime.datetime(2025, 3, 1, 9, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
VALUES = {
    "due": MOMENT,
    "raw": b"\xff",
    "limit": math.nan,
    "info": {"asked": datetime.date(2025, 3, 1), 1: (Decimal("1.50"), math.nan)},
    "board": numpy.eye(2, dtype="float32"),
}
calls = Counter()


class Data(vf.TaskData):
    due: datetime.datetime
    raw: bytes
    limit: float
    info: dict
    board: Any


class Task(vf.Task[Data]):
    @vf.reward
    async def judged(self, trace: vf.Trace) -> float:
        calls[reply := trace.last_reply] += 1
        first = calls[reply] == 1
        if reply == "broken" or (reply == "blip" and first):
            raise ValueError("the scorer broke")
        if reply == "hang" and first:
            await asyncio.Future()
        return math.nan if reply == "nan" and first else 1.0

    @vf.metric
    async def intact(self, trace: vf.Trace) -> float:
        return all(repr(getattr(self.data, name)) == repr(value) for name, value in VALUES.items())


class Tasks(vf.Taskset[Task, vf.TasksetConfig]):
    def load(self):
        return [Task(Data(prompt="Go.", **VALUES), self.config.task)]


class Agents(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Game(vf.Env[Agents]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as player:
            if (await player.turn()).last_reply == "go on":
                await player.turn("And then?")

    async def finalize(self, task, episode):
        (trace,) = episode.traces
        if trace.last_reply == "late blip":
            trace.record_reward("bonus", trace.reward)
            calls["finalize"] += 1
            if calls["finalize"] == 1:
                raise ValueError("the comparison broke")


__all__ = ["Game", "Tasks"]
