"""What the commands that take config keys share: reading their words, and loading SkyRL quietly."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loguru import logger

from skyrl_verifiers import machine
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.config.mix import MIX, VALIDATION, members
from skyrl_verifiers.config.settings import Settings
from skyrl_verifiers.environments.install import require_installable
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError

OVERRIDE = re.compile(r"\s*\+{0,2}[\w.-]*\s*=")
PROCESS_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must fail, not start Ray.
    "TQDM_DISABLE": "1",  # SkyRL's own bars, which would draw over ours when they are collected.
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch's tensors, which saves most of a CPU run's page faults.
}


def split_words(words: list[str]) -> tuple[str | None, list[str]]:
    """The ENV_ID, and the overrides. A path or URL may hold a '=' too, but only after a slash."""
    names = [word for word in words if not OVERRIDE.match(word)]
    if len(names) > 1:
        raise UserError(f"'{names[1]}' is not an override. Write key=value, and quote it if it holds spaces.")
    return (names[0] if names else None), [word for word in words if OVERRIDE.match(word)]


def require_environments(settings: Settings) -> None:
    """So that a mistyped id does not wait for SkyRL."""
    listed = [member.id for key in (MIX, VALIDATION) for member in members(key, settings.values.get(key, []))]
    for env_id in dict.fromkeys(filter(None, [settings.values.get("env.id"), *listed])):
        require_installable(Store(), env_id)


@contextmanager
def loading_skyrl(terminal: Terminal) -> Iterator[None]:
    """For the block that imports SkyRL and resolves a config."""
    for name, value in PROCESS_DEFAULTS.items():
        os.environ.setdefault(name, value)
    with silenced(terminal), terminal.progress("Loading SkyRL"):
        yield


@contextmanager
def silenced(terminal: Terminal) -> Iterator[None]:
    """Only the terminal is heard. SkyRL logs to both streams, also as it is imported."""
    logger.remove()
    logging.disable(logging.INFO)
    try:
        with Path(os.devnull).open("w") as nowhere, terminal.diverting_output(nowhere):
            yield
    finally:
        logging.disable(logging.NOTSET)


def show_only(devices: str | None, again: list[str]) -> None:
    """CUDA may have read the variable while SkyRL was imported, so where there are GPUs the command starts afresh."""
    if devices is None or devices == os.environ.get("CUDA_VISIBLE_DEVICES"):
        return
    had_gpus = machine.nvidia_gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = devices
    if had_gpus or machine.nvidia_gpus():
        os.execv(sys.executable, [sys.executable, "-P", "-m", *again])
