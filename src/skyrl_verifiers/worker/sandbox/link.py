"""The worker's link to the service that makes its sandboxes, and what the user has set for them."""

import json
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from skyrl_verifiers.worker.wire import encode


class SandboxFailure(RuntimeError):
    """The machine's doing, and not the policy's. `fatal` says that only the user can cure it."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


@dataclass
class OwnDownloads:
    """What earlier commands have shown to be the environment's."""

    packages: set[str] = field(default_factory=set)
    in_set_up: set[str] = field(default_factory=set)
    """The downloads before a first model call. Those are judged by how they end."""
    later: set[str] = field(default_factory=set)


settings: dict[str, Any] = {}
"""The `rollout.sandbox` keys, `network`, the environment's `modules` and `own` downloads, and `policy_called`."""
warnings: dict[str, None] = {}
"""For the user. They go out with the next outcome."""


def connect(given: dict[str, Any], modules: list[str]) -> None:
    settings.update(given, modules=modules, own=OwnDownloads(), service=socket.socket(fileno=given["descriptor"]))
    settings["service"].set_inheritable(False)


def is_local() -> bool:
    return settings.get("runtime") != "prime"


def warn(text: str) -> None:
    warnings[text] = None


def ask(request: dict[str, Any]) -> tuple[dict[str, Any], socket.socket]:
    """The answer, and the socket on which it came, which the caller must close."""
    try:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(settings["service"], [b"r"], [theirs.fileno()])
        ours.sendall(encode(request))
        with ours.makefile("rb") as lines:
            answer = json.loads(lines.readline())
    except (OSError, ValueError) as error:
        raise SandboxFailure(f"The process that makes sandboxes does not answer ({error}).") from error
    if "error" in answer:
        ours.close()
        raise SandboxFailure(answer["error"], answer["fatal"])
    return answer, ours


@cache
def own_code() -> str:
    """The text of the environment's modules, once it has loaded."""
    loaded = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] in settings["modules"])
    text = ""
    for file in filter(None, (getattr(module, "__file__", None) for module in loaded)):
        with suppress(OSError):
            text += Path(file).read_text(errors="replace") + "\n"
    return text
