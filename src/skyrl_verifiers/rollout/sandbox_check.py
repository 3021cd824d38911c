"""Refuse an environment that cannot have its sandboxes before a model is loaded for it."""

import asyncio
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.environments.sandbox.plan import SandboxPlan
from skyrl_verifiers.environments.sandbox.service import working_runtime
from skyrl_verifiers.names import bundled_folders
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.runner import Runner
from skyrl_verifiers.types import Task
from skyrl_verifiers.worker.sandbox.link import SandboxFailure


def check_sandboxes(tasks: Iterable[Task], cfg: RunConfig, reporter: Reporter) -> None:
    """Only a worker can tell whether its environment needs one, so workers are tried where none can start."""
    options, bundled = cfg.rollout, bundled_folders()
    # A bundled game runs no code, unless its arguments give it the means.
    tasks = [one for one in tasks if one.environment not in bundled or re.search("harness|runtime", one.env_args or "")]
    if options.sandbox.runtime == "prime" or not tasks:
        return
    with tempfile.TemporaryDirectory() as packages, suppress(SandboxFailure):
        working_runtime(SandboxPlan(options.sandbox.runtime, False, 1 << 30, 1 << 20, 16, packages, [], []), False)
        return

    async def start_workers() -> None:
        with tempfile.TemporaryFile("a") as log:
            async with Runner(
                replace(options, num_workers=1), reporter, log, judge=cfg.judge, lazy_judge=True
            ) as runner:
                await runner.start(tasks)

    with reporter.progress("Checking the environment"):
        asyncio.run(start_workers())
