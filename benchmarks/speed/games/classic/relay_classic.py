"""The game of `relay_v1`, for Verifiers' classic API and without its faults."""

import zlib
from typing import Any

import verifiers as vf
from datasets import Dataset


class Game(vf.MultiTurnEnv):
    async def env_response(self, messages: Any, state: Any, **kwargs: Any) -> Any:
        return [vf.UserMessage(content=state["info"]["observation"])]

    @vf.stop
    async def played_out(self, state: Any) -> bool:
        return len(state["trajectory"]) >= state["info"]["turns"]


def signature(completion: Any, info: dict[str, Any], **kwargs: Any) -> float:
    return info["number"] + zlib.crc32(completion[-1]["content"].strip().encode()) % 1024 / 1024


def load_environment() -> Game:
    rows = [{"question": "Play.", "info": {"number": 0, "turns": 2, "observation": "Go on."}}]
    return Game(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[signature]))
