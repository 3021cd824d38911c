"""The secrets of a Ray job. Ray puts a job's variables in its logs and on command lines, so these travel apart."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._raylet import (  # type: ignore[attr-defined]
    AuthenticationMode,
    AuthenticationTokenLoader,
    Config,
    get_authentication_mode,
)
from ray.exceptions import RayError
from ray.experimental import internal_kv

from skyrl_verifiers.backends.ray import server_patches
from skyrl_verifiers.files import replacing
from skyrl_verifiers.secrets import Redactor, is_secret_variable, remember

# Names the entry of Ray's key-value store that holds them.
ENTRY = "SKYVF_JOB_ENTRY"
DELETE_SECONDS = 10


def new_secret() -> str:
    secret = secrets.token_hex(32)
    remember(secret)
    return secret


@contextmanager
def private_token() -> Iterator[None]:
    """A Ray that starts in this block serves only its own processes and ours. The token is in no file."""

    def read_again() -> None:
        AuthenticationTokenLoader.instance().reset_cache()
        Config.initialize("")

    try:
        with patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=new_secret()):
            read_again()
            yield
    finally:
        read_again()


def uses_token() -> bool:
    return get_authentication_mode() != AuthenticationMode.DISABLED


def runtime_env(variables: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """What Ray is told of a job with these variables, and those of them that are left for `shared_with_workers`."""
    redact = Redactor()
    secret = {
        name: value for name, value in variables.items() if is_secret_variable(name, value) or redact(value) != value
    }
    public = {name: value for name, value in variables.items() if name not in secret}
    public[ENTRY] = f"skyvf-{secrets.token_hex(8)}"
    # By name, since vLLM's engines start jobs of their own from ours, and Ray cannot hand a function on to those.
    return {"env_vars": public, "worker_process_setup_hook": f"{__name__}.{set_up_worker.__name__}"}, secret


@contextmanager
def shared_with_workers(entry: str, variables: dict[str, str]) -> Iterator[None]:
    """The job's workers find these variables in the memory of Ray's head, until the block ends."""
    internal_kv._internal_kv_put(entry, json.dumps(variables))
    try:
        yield
    finally:
        with suppress(RayError):  # The head may be gone, and its memory with it.
            internal_kv.internal_kv_get_gcs_client().internal_kv_del(entry.encode(), False, timeout=DELETE_SECONDS)


def set_up_worker() -> None:
    """Ray calls this in each worker of the job, before any task."""
    os.environ.update(json.loads(internal_kv._internal_kv_get(os.environ[ENTRY])))
    server_patches.apply()


def redact_log(path: Path) -> None:
    """For a log that other processes wrote themselves, and have done with."""
    redact = Redactor()
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    with path.open(**text) as log:
        if all(redact(line) == line for line in log):
            return
        log.seek(0)
        with replacing(path) as temporary, temporary.open("w", **text) as redacted:
            redacted.writelines(map(redact, log))
