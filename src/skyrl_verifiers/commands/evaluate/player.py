"""Play tasks through the generator that training uses, with no trainer."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import IO, Any

from skyrl.train.generators.utils import prepare_generator_input

from skyrl_verifiers.config import local
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.data.tasks import Item
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.generator import RunGenerator
from skyrl_verifiers.rollout.pool import Site
from skyrl_verifiers.types import Episode, Task


class Player(Reporter):
    """It is the generator's reporter too, to name each batch and to keep back warnings about what is trained on."""

    def __init__(self, cfg: RunConfig, engine: Any, tokenizer: Any, reporter: Reporter, log: IO[str]) -> None:
        # An episode of several rows is played, not refused.
        settings = copy.copy(cfg.generator)
        settings.step_wise_trajectories = True
        self._generator = RunGenerator(settings, engine, tokenizer, engine.model_name, cfg.rollout)
        self._generator.attach(self, log, Site())
        self._reporter, self._label = reporter, ""

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Player"]:
        try:
            yield self
        finally:
            await self._generator.aclose()

    async def start(self, tasks: list[Task]) -> None:
        with self._reporter.progress("Starting the environment"):
            await self._generator.start(tasks)

    async def play(
        self, label: str, items: list[Item], samples: int, phase: str, params: dict[str, Any] | None = None
    ) -> list[Episode]:
        """`params` go over the config's sampling settings for the phase."""
        self._label, episodes = label, list[Episode]()
        self._generator.observe(episodes.extend)
        await self._generator.generate(prepare_generator_input(items, samples, params, "", phase, 0)[0])
        return episodes

    def note(self, text: str) -> None:
        self._reporter.note(text)

    def warn(self, text: str) -> None:
        if "not trained on" not in text:  # Failures are part of the result.
            self._reporter.warn(text)

    @contextmanager
    def progress(self, label: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[], None]]:
        with self._reporter.progress(self._label, total, done) as advance:
            yield advance


def require_local_sampling(cfg: RunConfig) -> None:
    """A config for GPUs may hold sampling settings that only vLLM has."""
    view = copy.copy(cfg)
    view.trainer = copy.copy(cfg.trainer)
    view.trainer.fully_async = replace(cfg.trainer.fully_async, enabled=False)
    local.check(view)
