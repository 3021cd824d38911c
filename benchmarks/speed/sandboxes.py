"""How long a sandbox takes to start."""

import os
import time
from statistics import median

import rig

from skyrl_verifiers.config.rollout import RolloutOptions, SandboxOptions
from skyrl_verifiers.environments.install import bundled
from skyrl_verifiers.environments.sandbox.offer import offering_sandboxes, sandbox_settings
from skyrl_verifiers.worker.sandbox import link
from skyrl_verifiers.worker.sandbox.episodes import require_sandboxes
from skyrl_verifiers.worker.sandbox.sandbox import Sandbox

STARTS, MOST_MILLISECONDS = 64, 100


async def start() -> list[bool]:
    """From asking for one to the result of its first command. The earlier ones stay up meanwhile."""
    settings = sandbox_settings(RolloutOptions(sandbox=SandboxOptions(runtime="bubblewrap")))
    with offering_sandboxes(bundled("reverse-words"), settings) as descriptor:
        link.connect({**settings, "descriptor": os.dup(descriptor)}, [])
        require_sandboxes()  # As a worker does when it starts.
        sandboxes, times = [], []
        for _ in range(STARTS):
            began = time.perf_counter()
            sandboxes.append(Sandbox("", {}))
            assert sandboxes[-1].run(["echo", "up"]).stdout == b"up\n"
            times.append(1000 * (time.perf_counter() - began))
    figure, measured = f"Starting a sandbox, {STARTS} in turn", f"{min(times):.0f} to {max(times):.0f} ms"
    result, target = f"median {median(times):.0f} ms", f"under {MOST_MILLISECONDS} ms"
    return [rig.report(figure, measured, "", result, target, met=median(times) < MOST_MILLISECONDS)]
