"""Refuse an environment that cannot have its sandboxes before a model is loaded for it."""

import asyncio
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.environments.sandbox.plan import CannotStart, SandboxPlan
from skyrl_verifiers.environments.sandbox.service import working_runtime
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.runner import Runner
from skyrl_verifiers.types import Task


def check_sandboxes(tasks: Iterable[Task], cfg: RunConfig, reporter: Reporter) -> None:
    """Only a worker can tell whether its environment needs one, so workers are tried where none can start."""
    options = cfg.rollout
    if options.sandbox.runtime == "prime":
        return
    with tempfile.TemporaryDirectory() as packages, suppress(CannotStart):
        working_runtime(SandboxPlan(options.sandbox.runtime, False, 1 << 30, 1 << 20, 16, packages, [], []), False)
        return

    async def start_workers() -> None:
        with tempfile.TemporaryFile("a") as log:
            async with Runner(replace(options, num_workers=1), reporter, log, judge=cfg.judge) as runner:
                await runner.start(tasks)

    with reporter.progress("Checking the environment"):
        asyncio.run(start_workers())
