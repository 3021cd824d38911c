"""What Verifiers has moved or reshaped since 0.2.0, each under one name for all releases.

`tests/test_early_v1.py` plays an environment under each of the early ones.
"""
# ruff: noqa: F401

import inspect
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from typing import Any

import verifiers.v1 as vf

from skyrl_verifiers.worker.v1 import HAS_AGENTS, RELEASE

if HAS_AGENTS:
    from verifiers.v1 import env_config_type, resolve_env_config
    from verifiers.v1.clients.client import resolve_client
    from verifiers.v1.configs.client import resolve_api_key
    from verifiers.v1.utils import loaders
else:
    from verifiers.v1 import loaders
    from verifiers.v1.clients.config import resolve_api_key, resolve_client
    from verifiers.v1.decorators import discover_decorated
    from verifiers.v1.retries import run_with_retry
    from verifiers.v1.task import task_config_cls, task_data_cls
    from verifiers.v1.utils.generic import generic_type

    resolve_env_config = vf.EnvConfig.model_validate

    def env_config_type(module: str) -> type[vf.EnvConfig]:
        return vf.EnvConfig


if RELEASE >= (0, 4):
    from verifiers.v1.harnesses.utils.compaction import bound_tool_message
    from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
else:
    from verifiers.v1.harnesses.null import program

    def bound_tool_message(message: dict[str, Any]) -> dict[str, Any]:
        return message

    async def connect_mcp(config: dict[str, Any], stack: AsyncExitStack) -> Any:
        if RELEASE >= (0, 2, 1):
            return await program.connect_mcp(config)
        return *await program.connect_mcp(stack, config), {}

    async def call_mcp(servers: dict[str, Any], *call: Any) -> Any:
        return await (program.call_mcp(servers, *call) if RELEASE >= (0, 2, 1) else program.call_mcp(*call))


# The function with which `verifiers.v1.mcp.launch` gets a runtime for a server of tools.
SERVER_RUNTIME = "provision_runtime" if RELEASE >= (0, 4) else "make_runtime"


def tasks_of(taskset: vf.Taskset) -> Iterable[vf.Task]:
    return taskset if HAS_AGENTS else taskset.load()


def task_type(taskset: vf.Taskset) -> type[vf.Task]:
    return taskset.task_type() if HAS_AGENTS else generic_type(type(taskset), vf.Task, origin=vf.Taskset) or vf.Task


def data_type(task_class: type[vf.Task]) -> type[vf.TaskData]:
    return task_class.data_type() if HAS_AGENTS else task_data_cls(task_class)


def config_type(task_class: type[vf.Task]) -> type[vf.TaskConfig]:
    return task_class.config_type() if HAS_AGENTS else task_config_cls(task_class)


def reward_parts(trace: vf.Trace) -> Iterator[tuple[str, float | None, float | None]]:
    """Each reward's name, its score, and its weighted value. Release 0.2 keeps only the last."""
    for name, reward in trace.rewards.items():
        yield (name, reward.score, reward.value) if HAS_AGENTS and reward is not None else (name, reward, reward)


def kept_usages(trace: vf.Trace) -> list[vf.Usage]:
    """Those of the calls that a trace kept to train on. Branches repeat the calls of the history that they share."""
    if RELEASE < (0, 2, 1):
        return [node.usage for node in trace.nodes if node.sampled]
    return [call.usage for branch in trace.branches if getattr(branch, "trainable", True) for call in branch.calls]


def require_own_release(module: str) -> None:
    """Most code for another release fails by itself. This would play without its tools, or fail only in training."""
    ours, theirs = ["tools", "tool_servers"], ["toolsets"]
    if HAS_AGENTS:
        ours, theirs = theirs, ours
    for owner, base in ((loaders.taskset_class(module), vf.Taskset), (loaders.task_type(module), vf.Task)):
        declared = [name for name in theirs if _declares_tools(owner, name)]
        if declared and not any(_declares_tools(owner, name, base) for name in ours):
            raise TypeError(f"{owner.__name__} declares tools in `{declared[0]}`, which this Verifiers release ignores")
    harness = loaders.harness_class(loaders.default_harness_id(module))
    launch = inspect.signature(harness.launch)
    try:
        launch.bind_partial(*range(8)) if HAS_AGENTS else launch.bind(*range(7))  # Release 0.3 added `data`.
    except TypeError as error:
        raise TypeError(f"{harness.__name__}.launch has the parameters of another Verifiers release") from error


def _declares_tools(owner: type, name: str, base: type = object) -> bool:
    value = inspect.getattr_static(owner, name, None)
    if name == "tools":  # From 0.3 on, the name is free for other uses.
        return isinstance(value, tuple | list) and any(vf.Toolset in getattr(one, "__mro__", ()) for one in value)
    return value is not inspect.getattr_static(base, name, None)
