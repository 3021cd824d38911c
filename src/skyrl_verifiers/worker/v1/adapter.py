"""Export and play the tasks of a Verifiers v1 environment."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import verifiers.v1 as vf

from skyrl_verifiers.worker.adapter import Play, TaskStream, split_argument
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard
from skyrl_verifiers.worker.transport import http_session
from skyrl_verifiers.worker.v1 import RELEASE, chat_harness, early_harness
from skyrl_verifiers.worker.v1.client import route_to_gateway
from skyrl_verifiers.worker.v1.config import env_config, with_safe_agents
from skyrl_verifiers.worker.v1.internals import accept_lone_surrogates, cache_factory_signatures
from skyrl_verifiers.worker.v1.outcomes import as_scored, outcome_of
from skyrl_verifiers.worker.v1.release_internals import require_own_release, tasks_of
from skyrl_verifiers.worker.v1.remote import keep_servers_here
from skyrl_verifiers.worker.v1.scoring import score_persistently
from skyrl_verifiers.worker.v1.tasks import export_task, hash_any_data, rebuild_task
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, Outcome, TrialResult


class V1Adapter:
    api = "v1"

    def __init__(self, module: str) -> None:
        require_own_release(module)
        self._module = module
        self.split = split_argument(vf.taskset_config_type(module).model_fields)

    def tasks(self, args: dict[str, Any], wanted: list[str]) -> TaskStream:
        taskset = vf.load_taskset((config := env_config(self._module, args)).taskset)
        part, endless = "train" if "train" in wanted else None, getattr(taskset, "INFINITE", False)
        tasks = (export_task(task, taskset) for task in tasks_of(taskset))
        return TaskStream(tasks, part, ["train"], endless, self._is_single_turn(config, taskset))

    def misfit(self) -> TrialResult:
        return TrialResult()

    def prepare(self, args: dict[str, Any]) -> None:
        """Verifiers itself builds a v1 environment inside the loop."""

    @asynccontextmanager
    async def serving(self, args: dict[str, Any], base_url: str, allow_code: bool, retries: int) -> AsyncIterator[Play]:
        cache_factory_signatures()
        accept_lone_surrogates()
        hash_any_data()
        async with http_session() as http:
            chat_harness.install(http, allow_code)
            if RELEASE < (0, 4):
                early_harness.install()
            env, play = self._load(args, base_url, http, allow_code, retries)
            keep_servers_here(env, args)
            async with env.serving():
                yield play

    def _load(
        self, args: dict[str, Any], base_url: str, http: aiohttp.ClientSession, allow_code: bool, retries: int
    ) -> tuple[Any, Play]:
        """The environment, and how to play it while it is serving."""
        client = vf.EvalClientConfig(base_url=base_url, api_key_var=GATEWAY_KEY_VARIABLE)
        route_to_gateway(base_url, http)
        env = vf.load_environment(with_safe_agents(env_config(self._module, args), args, allow_code))
        score_persistently(env)

        async def play_one(payload: str, episode_id: str) -> Outcome:
            # The model's name tells the gateway which episode a call belongs to.
            context = vf.ModelContext(model=episode_id, client=client)
            (slot,) = env.slots(rebuild_task(json.loads(payload), env.taskset))
            SCORECARDS.set([card := Scorecard(retries)])
            episode = await env.run_slot(slot, context)
            return as_scored(outcome_of(episode, env.complete(episode), base_url), card)

        async def play(payload: str, episode_ids: list[str]) -> list[Outcome]:
            return await asyncio.gather(*(play_one(payload, episode_id) for episode_id in episode_ids))

        return env, play

    def _is_single_turn(self, config: vf.EnvConfig, taskset: vf.Taskset) -> bool:
        """True for a plain taskset: no game, no tools, no harness or container, and nothing set up for a task."""
        if vf.environment_class(config.taskset.id, config.id) is not vf.SingleAgentEnv:
            return False
        task, agent = taskset.task_type(), config.agent
        own_harness = agent.harness is not None or "runtime" in agent.model_fields_set
        has_tools = taskset.toolsets(taskset.config) or task.toolsets(taskset.config.task)
        has_place = task.NEEDS_CONTAINER or task.setup is not vf.Task.setup
        return not (own_harness or has_tools or has_place or vf.default_agent_harness(config.taskset.id).id != "bash")
