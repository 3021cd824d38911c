"""Build a v1 environment's config from the user's arguments, with defaults that keep a run on this machine.

Left alone, Verifiers gives an agent the `bash` harness and a sandbox in Prime's cloud.
"""

from __future__ import annotations  # Release 0.2 has no `AgentConfig`.

import inspect
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError

from skyrl_verifiers.errors import UserError
from skyrl_verifiers.worker.adapter import NotAllowed, refuse_unknown
from skyrl_verifiers.worker.judge_calls import has_judge
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.episodes import require_sandboxes
from skyrl_verifiers.worker.sandbox.prime_internals import restore_prime
from skyrl_verifiers.worker.v1 import chat_harness
from skyrl_verifiers.worker.v1.internals import resolve_api_key
from skyrl_verifiers.worker.v1.release_internals import env_config_type, loaders, resolve_env_config
from skyrl_verifiers.worker.v1.remote import runtime_types
from skyrl_verifiers.worker.v1.sandbox_internals import is_sandboxed, task_type, use_local_sandboxes
from skyrl_verifiers.worker.v1.sandbox_runtime import LocalSandboxConfig
from skyrl_verifiers.worker.wire import ALLOW_NETWORK

LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Calls to any address go to the judge, and no other request can reach this one.
NOWHERE = "http://judge.invalid/v1"
COLOCATED = (
    "A colocated toolset runs in its episode's sandbox, which has no network. If its tools need one, set "
    f"{ALLOW_NETWORK}=1, or set rollout.allow_code_execution=true to run them in the worker."
)
USES_ITS_RUNTIME = re.compile(r"\bruntime\.(run\w*|open_process|prepare_uv_script|read|write)\(")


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
    for name, client in () if has_judge() else _clients(config, ""):
        if urlparse(client.base_url).hostname not in LOOPBACK and resolve_api_key(client) == "EMPTY":
            raise NotAllowed(
                f"'{name}' calls a model at {client.base_url}, and its key is not set. Export {client.api_key_var}, "
                "or choose another judge with judge.base_url or judge.model."
            )


def with_safe_agents(config: vf.EnvConfig, args: dict[str, Any], allow_code: bool) -> vf.EnvConfig:
    require_keys(config)
    agents = {
        name: _safe_agent(name, agent, config.taskset.id, "runtime" in (args.get(name) or {}), allow_code)
        for name, agent in config
        if isinstance(agent, vf.AgentConfig)
    }
    chosen = {*runtime_types(args), *([] if link.is_local() else ["prime"])}
    if "prime" in chosen:
        restore_prime()
    use_local_sandboxes(config, chosen)
    sandboxed = [agent for agent in agents.values() if is_sandboxed(agent.runtime, chosen)]
    declared = loaders.taskset_class(config.taskset.id).toolsets
    shared = declared(config.taskset) if inspect.ismethod(declared) else []  # Otherwise it needs a loaded taskset.
    toolsets = [one.config for one in (*task_type(config.taskset.id).toolsets(config.taskset.task), *shared)]
    served = [one for one in toolsets if not one.url]
    colocated = any(getattr(one, "colocated", False) for one in served)
    if sandboxed and (colocated or USES_ITS_RUNTIME.search(link.own_code()) or any(map(_executes_code, sandboxed))):
        require_sandboxes("To run the code in the worker itself, set rollout.allow_code_execution=true.")
    elif any(is_sandboxed(one.runtime, chosen) for one in served if not getattr(one, "colocated", False)):
        require_sandboxes()
    if sandboxed and colocated and not link.settings["network"]:
        link.warn(COLOCATED)
    return config.model_copy(update=agents)


def _safe_agent(
    name: str, agent: vf.AgentConfig, taskset: str, user_chose_runtime: bool, allow_code: bool
) -> vf.AgentConfig:
    if agent.model is not None and agent.client is None:
        if not has_judge():
            raise NotAllowed(
                f"The agent '{name}' asks for the model {agent.model} but names no endpoint. Set judge.base_url or "
                f"judge.model, or set env.args.{name}.model=null to let the policy play it."
            )
        agent = agent.model_copy(update={"client": vf.EvalClientConfig(base_url=NOWHERE, api_key_var="JUDGE_API_KEY")})
    runtime, harness = agent.runtime, agent.harness or vf.default_agent_harness(taskset)
    named = "runtime" in agent.model_fields_set and not isinstance(runtime, vf.SubprocessConfig)
    # Where a container is asked for, Verifiers' default harness is how the policy would use it.
    wants_container = named or task_type(taskset).NEEDS_CONTAINER
    denied_a_shell = agent.harness is None and harness.id == "bash" and not wants_container
    if not (user_chose_runtime or named):
        default = LocalSandboxConfig(denied_a_shell=denied_a_shell) if link.is_local() else vf.PrimeConfig()
        runtime = vf.SubprocessConfig() if allow_code and not wants_container else default
    on_host = isinstance(runtime, vf.SubprocessConfig)
    if denied_a_shell or (harness.id == "null" and (on_host or not user_chose_runtime)):
        harness = vf.HarnessConfig(id=chat_harness.ID, tool_timeout=harness.tool_timeout)
    agent = agent.model_copy(update={"harness": harness, "runtime": runtime})
    if on_host and _executes_code(agent) and not allow_code:
        raise NotAllowed(
            f"The harness '{harness.id}' of the agent '{name}' would let the policy run commands on this machine. "
            f"Leave env.args.{name}.runtime out, so that it gets a sandbox, or set rollout.allow_code_execution=true."
        )
    return agent


def _executes_code(agent: vf.AgentConfig) -> bool:
    return vf.load_harness(agent.harness).EXECUTES_CODE


def _clients(value: Any, path: str) -> Iterator[tuple[str, vf.BaseClientConfig]]:
    """The endpoints that judges and agents name, anywhere in a config."""
    if isinstance(value, vf.BaseClientConfig):
        yield path.strip(".").removeprefix("taskset."), value
    elif isinstance(value, BaseModel | list):
        for key, child in enumerate(value) if isinstance(value, list) else value:
            yield from _clients(child, f"{path}.{key}")
