"""Keep an environment's servers on this machine. A toolset may name a runtime in a cloud, and a tunnel to reach us."""

from collections.abc import Iterator
from typing import Any

from skyrl_verifiers.worker.adapter import NotAllowed
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.v1.internals import mcp_launch, open_no_tunnel, runtime_is_local
from skyrl_verifiers.worker.v1.release_internals import SERVER_RUNTIME

REMOTE_RUNTIMES = ("prime", "modal", "e2b")


def keep_servers_here(env: Any, args: dict[str, Any]) -> None:
    """Unless the user's arguments or `rollout.sandbox.runtime` name a remote runtime."""
    if not link.is_local() or any(kind in REMOTE_RUNTIMES for kind in runtime_types(args)):
        return
    usual = getattr(mcp_launch, SERVER_RUNTIME)

    def local_runtime(config: Any, *more: Any, **named: Any) -> Any:
        if not runtime_is_local(config):
            raise NotAllowed(
                f"One of its servers would run in the remote runtime '{config.type}'. To allow that, name that type as "
                "the server's runtime in the environment's arguments. To keep it here, name subprocess or docker."
            )
        return usual(config, *more, **named)

    setattr(mcp_launch, SERVER_RUNTIME, local_runtime)
    # The tunnel would be opened first. Release 0.2.1 even opens one whenever it cannot tell where a server runs.
    open_no_tunnel(env)


def runtime_types(args: dict[str, Any]) -> Iterator[str]:
    """Those that the user has given to an agent, a harness or a server. Any other `type` is no permission."""
    for name, value in args.items():
        if isinstance(value, dict):
            yield from [value["type"]] if name == "runtime" and "type" in value else runtime_types(value)
