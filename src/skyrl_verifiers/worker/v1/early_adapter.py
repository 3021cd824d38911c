"""Play the tasks of Verifiers 0.2, in which one harness plays a task's rollouts and they are scored as a group."""

import asyncio
import json
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
import verifiers.v1 as vf

from skyrl_verifiers.worker.adapter import NotAllowed, Play
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.prime_internals import restore_prime
from skyrl_verifiers.worker.scoring import SCORECARDS, Scorecard
from skyrl_verifiers.worker.v1 import chat_harness
from skyrl_verifiers.worker.v1.adapter import V1Adapter
from skyrl_verifiers.worker.v1.client import EarlyGatewayClient
from skyrl_verifiers.worker.v1.config import env_config, require_keys
from skyrl_verifiers.worker.v1.early_harness import EarlyChatConfig
from skyrl_verifiers.worker.v1.internals import runtime_is_local
from skyrl_verifiers.worker.v1.outcomes import agent_outcome, as_scored, failure_of, refusal_of
from skyrl_verifiers.worker.v1.release_internals import discover_decorated, run_with_retry, task_type
from skyrl_verifiers.worker.v1.remote import runtime_types
from skyrl_verifiers.worker.v1.scoring import persist, score_trace, unusable_reward
from skyrl_verifiers.worker.v1.tasks import rebuild_task
from skyrl_verifiers.worker.wire import GATEWAY_KEY_VARIABLE, Outcome

# The harness of a taskset that names none, in 0.2.0 and in 0.2.1.
DEFAULT_HARNESSES = ("default", "bash")
NEEDS_A_GROUP = (
    "Its rewards compare the episodes of a task, so it cannot score one alone. Set generator.n_samples_per_prompt and "
    "generator.eval_n_samples_per_prompt to 2 or more."
)


class RolloutAdapter(V1Adapter):
    def _load(
        self, args: dict[str, Any], base_url: str, http: aiohttp.ClientSession, allow_code: bool, retries: int
    ) -> tuple[Any, Play]:
        require_keys(config := env_config(self._module, args))
        harness = _safe_harness(config.harness, args.get("harness") or {}, allow_code)
        if "prime" in runtime_types(args) or not link.is_local():
            restore_prime()
        env = vf.Environment(config.model_copy(update={"harness": harness}))
        client = EarlyGatewayClient(vf.BaseClientConfig(base_url=base_url, api_key_var=GATEWAY_KEY_VARIABLE), http)
        return env, partial(_play, env, client, retries)

    def _is_single_turn(self, config: vf.EnvConfig, taskset: vf.Taskset) -> bool:
        task, harness = task_type(taskset), config.harness
        plain = harness.id in DEFAULT_HARNESSES and harness.runtime.type == "subprocess"
        has_servers = taskset.tools or task.tools or task.user or task.user_server is not vf.Task.user_server
        has_place = task.NEEDS_CONTAINER or task.setup is not vf.Task.setup
        return plain and not (has_servers or has_place or task.tool_servers is not vf.Task.tool_servers)


def _safe_harness(harness: vf.HarnessConfig, chosen: dict[str, Any], allow_code: bool) -> vf.HarnessConfig:
    """By the rules for an agent in `config`. Here the runtime is the harness's, and none says whether it runs code."""
    runtime = harness.runtime
    if not runtime_is_local(runtime) and "runtime" not in chosen:
        raise NotAllowed(
            f"The harness '{harness.id}' would send its episodes to the remote runtime '{runtime.type}'. To allow "
            f"that, set env.args.harness.runtime.type={runtime.type}. To keep them here, set it to docker."
        )
    if runtime.type != "subprocess":
        return harness
    if harness.id == "null" or (harness.id in DEFAULT_HARNESSES and "id" not in chosen):
        return EarlyChatConfig(id=chat_harness.ID, runtime=runtime)
    if not allow_code:
        raise NotAllowed(
            f"The harness '{harness.id}' may let the policy run commands on this machine. Give it a container with "
            "env.args.harness.runtime.type=docker, or set rollout.allow_code_execution=true."
        )
    return harness


async def _play(env: Any, client: Any, retries: int, payload: str, episode_ids: list[str]) -> list[Outcome]:
    """In place of `Episode.run`, which gives all rollouts one model name and scores the failed ones with the rest."""
    task = rebuild_task(json.loads(payload), env.taskset)
    compares = bool(discover_decorated(task, "group_reward"))
    if compares and len(episode_ids) < 2:
        return [Outcome(error=NEEDS_A_GROUP, fatal=True)]
    context = vf.ModelContext("", client, vf.SamplingConfig())
    group, cards = env.episode(task, context, len(episode_ids)), [Scorecard(retries) for _ in episode_ids]
    task.score = partial(score_trace, task.score, seconds=group.rollouts[0].scoring_timeout)

    async def roll_out(rollout: Any, episode_id: str, card: Scorecard) -> vf.Trace:
        rollout.ctx, rollout.scoring_timeout = replace(context, model=episode_id), None
        SCORECARDS.set([card])
        return await run_with_retry(rollout, group.retry)

    traces = await asyncio.gather(*map(roll_out, group.rollouts, episode_ids, cards))
    if compares and not any(trace.errors or unusable_reward(trace) for trace in traces):
        SCORECARDS.set(cards)
        try:
            await persist(partial(task.score_group, traces), traces)
        except Exception as error:
            for trace in traces:
                trace.capture_error(error)
    outcomes = (replace(_outcome(trace), relative=compares) for trace in traces)
    return list(map(as_scored, outcomes, cards))


def _outcome(trace: vf.Trace) -> Outcome:
    if refusal := refusal_of([trace]):
        return refusal
    if trace.errors:
        return failure_of(trace.errors)
    if cause := unusable_reward(trace):
        return Outcome(error=cause)
    return Outcome([agent_outcome("agent", trace)])
