"""Have Verifiers use local sandboxes. It has no place to plug a runtime in, so two of its functions are replaced."""

import io
import os
import shlex
import sys
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1 import runtimes
from verifiers.v1.mcp import launch

from skyrl_verifiers.worker.sandbox.process import off_loop
from skyrl_verifiers.worker.v1.release_internals import loaders
from skyrl_verifiers.worker.v1.sandbox_runtime import LocalSandboxConfig, SandboxRuntime

CODE = "/opt/environment"
task_type = loaders.task_type


def is_sandboxed(runtime: Any, chosen: Collection[str]) -> bool:
    """Every container or cloud runtime is, but for those whose type the user has `chosen`."""
    return isinstance(runtime, LocalSandboxConfig) or runtime.type not in ("subprocess", *chosen)


def use_local_sandboxes(config: vf.EnvConfig, chosen: Collection[str]) -> None:
    usual_class, usual_install = runtimes._runtime_cls, launch._install_in_sandbox
    toolsets = task_type(config.taskset.id).toolsets(config.taskset.task)
    colocated = any(getattr(toolset.config, "colocated", False) for toolset in toolsets)

    def make(runtime: Any, name: str | None) -> SandboxRuntime:
        made = SandboxRuntime(runtime, name, runtimes.DockerRuntimeInfo(image=runtime.image))
        made.with_environment = colocated
        return made

    make.is_local = True  # type: ignore[attr-defined]

    def runtime_class(runtime: Any) -> Any:
        return make if is_sandboxed(runtime, chosen) else usual_class(runtime)

    async def install(server: Any, runtime: vf.Runtime) -> str:
        """The Python that can run a tool server. Verifiers would install one, which takes the network."""
        if not isinstance(runtime, SandboxRuntime):
            return await usual_install(server, runtime)
        runtime.with_environment = True
        await off_loop(runtime.reach_host)
        await off_loop(_copy_code, type(server).__module__.partition(".")[0], runtime)
        return f"{CODE}/python"

    runtimes._runtime_cls, launch._install_in_sandbox = runtime_class, install


def _copy_code(package: str, runtime: SandboxRuntime) -> None:
    """Only the package, and nothing else of the folder that it was installed from."""
    file = Path(sys.modules[package].__file__ or "")
    source, archive = file.parent if file.name == "__init__.py" else file, io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        if not source.is_relative_to(sys.prefix):
            tar.add(source, source.name)
    script = 'mkdir -p "$0" && tar -xo -C "$0" && printf %s "$1" > "$0/python" && chmod +x "$0/python"'
    variables = {"PYTHONPATH": CODE, "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", "")}
    words = ["exec", "env", *map("=".join, variables.items()), sys.executable]
    python = f'#!/bin/sh\n{shlex.join(words)} "$@"\n'
    if (result := runtime.started().run(["sh", "-c", script, CODE, python], data=archive.getvalue())).status:
        raise vf.SandboxError(f"A tool server's code cannot be copied to its sandbox. {result.texts[1]}")
