"""The same game, played by SkyRL's own generator and by stock Verifiers v1."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import rig
import skyrl_gym
import verifiers.v1 as vf
from skyrl.train.config import SkyRLGymConfig
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl_gym.envs.base_text_env import BaseTextEnv


class Relay(BaseTextEnv):
    def __init__(self, env_config: Any, extras: dict[str, Any]) -> None:
        super().__init__()
        self._task = extras

    def step(self, action: str) -> dict[str, Any]:
        self.turns += 1
        done = self.turns >= self._task["turns"]
        return {
            "observations": [] if done else [{"role": "user", "content": self._task["observation"]}],
            "reward": rig.signature(self._task["number"], action) if done else 0.0,
            "done": done,
            "metadata": {},
        }


skyrl_gym.register("relay", entry_point=Relay)


def skyrl_generator(client: Any) -> SkyRLGymGenerator:
    return SkyRLGymGenerator(rig.config(), SkyRLGymConfig(), client, rig.tokenizer(), "base")


@asynccontextmanager
async def stock_verifiers(url: str) -> AsyncIterator[Callable[[list[rig.Play]], Awaitable[None]]]:
    """With its plainest harness, on this machine, and with the client that records no tokens and so costs least."""
    sys.path.append(str(rig.HERE / "games" / "v1"))
    from relay_v1 import Data, Task

    player = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    env = vf.load_environment(vf.resolve_env_config({"taskset": {"id": "relay_v1"}, "player": player}))
    context = vf.ModelContext("base", vf.EvalClientConfig(base_url=f"{url}/v1", api_key_var="RELAY_NEEDS_NO_KEY"))

    async def play_one(play: rig.Play) -> None:
        data = Data(prompt=rig.RULES, number=play.number, turns=play.turns, observation=rig.OBSERVATION)
        (slot,) = env.slots(Task(data, env.taskset.config.task))
        episode = await env.run_slot(slot, context)
        if not episode.ok or episode.traces[0].num_turns != play.turns:
            raise RuntimeError(f"Stock Verifiers failed: {episode.errors or episode.traces[0].errors}")

    async def play(wanted: list[rig.Play]) -> None:
        await asyncio.gather(*map(play_one, wanted))

    async with env.serving():
        yield play
