"""How long-running work tells a person what it is doing. The command line supplies a terminal version."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO

from skyrl_verifiers.secrets import redact

logger = logging.getLogger("skyrl_verifiers")


class Reporter:
    """Sends notes to Python's logging, and shows no progress."""

    program = "skyvf"
    """How the user can call our command again."""

    def note(self, text: str) -> None:
        logger.info(redact(text))

    def warn(self, text: str) -> None:
        logger.warning(redact(text))

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        """A training step, or the evaluation before the first, has been logged."""

    @contextmanager
    def progress(self, label: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[], None]]:
        """Yield a function to call once for each finished unit of work."""
        yield lambda: None

    @contextmanager
    def diverting_output(self, log: IO[str]) -> Iterator[None]:
        """Send whatever else is printed during the block to `log`."""
        yield
