"""Export and play the tasks of a Verifiers v1 environment."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.worker.adapter import Play, TaskStream, split_argument
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard
from skyrl_verifiers.worker.transport import http_session
from skyrl_verifiers.worker.v1 import chat_harness
from skyrl_verifiers.worker.v1.client import route_to_gateway
from skyrl_verifiers.worker.v1.config import env_config, with_safe_agents
from skyrl_verifiers.worker.v1.internals import accept_lone_surrogates, cache_factory_signatures
from skyrl_verifiers.worker.v1.outcomes import outcome_of
from skyrl_verifiers.worker.v1.scoring import score_persistently
from skyrl_verifiers.worker.v1.tasks import export_task, hash_any_data, rebuild_task
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, Outcome


class V1Adapter:
    api = "v1"

    def __init__(self, module: str) -> None:
        self._module = module
        self.split = split_argument(vf.taskset_config_type(module).model_fields)

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> TaskStream:
        taskset = vf.load_taskset((config := env_config(self._module, args)).taskset)
        part = "train" if "train" in wanted else None
        tasks = (export_task(task, taskset) for task in taskset)
        return TaskStream(tasks, part, ["train"], taskset.INFINITE, _is_single_turn(config, taskset))

    @asynccontextmanager
    async def serving(self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int) -> AsyncIterator[Play]:
        client = vf.EvalClientConfig(base_url=base_url, api_key_var=GATEWAY_KEY_VARIABLE)
        cache_factory_signatures()
        accept_lone_surrogates()
        async with http_session() as http:
            chat_harness.install(http, allow_code)
            route_to_gateway(base_url, http)
            env = vf.load_environment(with_safe_agents(env_config(self._module, args), args, allow_code))
            score_persistently(env)
            hash_any_data()

            async def play_one(payload: str, episode_id: str) -> Outcome:
                # The model's name tells the gateway which episode a call belongs to.
                context = vf.ModelContext(model=episode_id, client=client)
                (slot,) = env.slots(rebuild_task(json.loads(payload), env.taskset))
                SCORECARDS.set([card := Scorecard(retries)])
                episode = await env.run_slot(slot, context)
                outcome = outcome_of(episode, env.complete(episode), base_url)
                return replace(outcome, in_scoring=bool(card.failure and outcome.error), rescored=card.rescored)

            async def play(payload: str, episode_ids: list[str]) -> list[Outcome]:
                return await asyncio.gather(*(play_one(payload, episode_id) for episode_id in episode_ids))

            async with env.serving():
                yield play


def _is_single_turn(config: vf.EnvConfig, taskset: vf.Taskset) -> bool:
    """True for a plain taskset: no game, no tools, no harness or container, and nothing set up for a task."""
    if vf.environment_class(config.taskset.id, config.id) is not vf.SingleAgentEnv:
        return False
    task, agent = taskset.task_type(), config.agent
    own_harness = agent.harness is not None or "runtime" in agent.model_fields_set
    has_tools = taskset.toolsets(taskset.config) or task.toolsets(taskset.config.task)
    has_place = task.NEEDS_CONTAINER or task.setup is not vf.Task.setup
    return not (own_harness or has_tools or has_place or vf.default_agent_harness(config.taskset.id).id != "bash")
