"""Build a v1 environment's config from the user's arguments, with defaults that keep a run on this machine.

Left alone, Verifiers gives an agent the `bash` harness and a sandbox in Prime's cloud.
"""

from __future__ import annotations  # Release 0.2 has no `AgentConfig`.

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import NotAllowed, refuse_unknown
from skyrl_verifiers.worker.v1 import chat_harness
from skyrl_verifiers.worker.v1.internals import resolve_api_key, runtime_is_local
from skyrl_verifiers.worker.v1.release_internals import env_config_type, resolve_env_config

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def env_config(module: str, args: dict[str, Any]) -> vf.EnvConfig:
    """An argument goes to the taskset's config if that has such a field, else to the environment's."""
    taskset_fields = vf.taskset_config_type(module).model_fields.keys() - {"id"}
    env_fields = env_config_type(module).model_fields.keys() - {"id", "taskset"}
    refuse_unknown(args, sorted(taskset_fields | env_fields))
    taskset = {name: value for name, value in args.items() if name in taskset_fields}
    others = {name: value for name, value in args.items() if name not in taskset_fields}
    try:
        return resolve_env_config({**others, "taskset": {**taskset, "id": module}})
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(str(part) for part in problem['loc'] if part != 'taskset')}: {problem['msg']}"
            for problem in error.errors()
        )
        raise UserError(f"Its arguments are wrong ({problems}). Set them with --env-args or env.args.NAME.") from error


def require_keys(config: vf.EnvConfig) -> None:
    for name, client in _clients(config, ""):
        if urlparse(client.base_url).hostname not in LOOPBACK and resolve_api_key(client) == "EMPTY":
            raise NotAllowed(
                f"'{name}' calls a model at {client.base_url}, and its key is not set. Export {client.api_key_var}, "
                "or give it another base_url and api_key_var in the environment's arguments."
            )


def with_safe_agents(config: vf.EnvConfig, args: dict[str, Any], allow_code: bool) -> vf.EnvConfig:
    require_keys(config)
    default_harness = vf.default_agent_harness(config.taskset.id)
    agents = {
        name: _safe_agent(name, agent, default_harness, "runtime" in (args.get(name) or {}), allow_code)
        for name, agent in config
        if isinstance(agent, vf.AgentConfig)
    }
    return config.model_copy(update=agents)


def _safe_agent(
    name: str, agent: vf.AgentConfig, default_harness: vf.HarnessConfig, user_chose_runtime: bool, allow_code: bool
) -> vf.AgentConfig:
    if agent.model is not None and agent.client is None:
        raise NotAllowed(
            f"The agent '{name}' asks for the model {agent.model} but names no endpoint. Set env.args.{name}.client."
            f"base_url and api_key_var, or set env.args.{name}.model=null to let the policy play it."
        )
    runtime = agent.runtime if "runtime" in agent.model_fields_set else vf.SubprocessConfig()
    if not runtime_is_local(runtime) and not user_chose_runtime:
        raise NotAllowed(
            f"The agent '{name}' would send its episodes to the remote runtime '{runtime.type}'. To allow that, set "
            f"env.args.{name}.runtime.type={runtime.type}. To keep them here, set it to docker."
        )
    on_host = isinstance(runtime, vf.SubprocessConfig)
    harness = agent.harness or default_harness
    unset = agent.harness is None and default_harness.id == "bash"
    if unset or (harness.id == "null" and on_host):
        if not on_host:  # A sandbox was asked for, and the harness is how the policy would use it.
            return agent
        harness = vf.HarnessConfig(id=chat_harness.ID, tool_timeout=harness.tool_timeout)
    if on_host and vf.load_harness(harness).EXECUTES_CODE and not allow_code:
        raise NotAllowed(
            f"The harness '{harness.id}' of the agent '{name}' would let the policy run commands on this machine. Give "
            f"it a container with env.args.{name}.runtime.type=docker, or set rollout.allow_code_execution=true."
        )
    return agent.model_copy(update={"harness": harness, "runtime": runtime})


def _clients(value: Any, path: str) -> Iterator[tuple[str, vf.BaseClientConfig]]:
    """The endpoints that judges and agents name, anywhere in a config."""
    if isinstance(value, vf.BaseClientConfig):
        yield path.strip(".").removeprefix("taskset."), value
    elif isinstance(value, BaseModel | list):
        for key, child in enumerate(value) if isinstance(value, list) else value:
            yield from _clients(child, f"{path}.{key}")
