"""Tell the parent when the environment reaches for a path that its confinement withholds.

The environment may catch the error, and Verifiers scores a reward function that raises as 0. Either would hide that
the episode went otherwise than it would have unconfined. This only reports: the sandbox does the denying.
"""

import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

STARTING = ("subprocess.Popen", "os.system")
EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect", *STARTING})
WRITING = os.O_WRONLY | os.O_RDWR
NOT_THE_USERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/var/run/", "/usr/lib/")


def watch(roots: dict[str, str], report: Callable[[str, bool], None]) -> None:
    """`roots` says of each folder whether it is for `read`, `write` or `scratch`."""
    process = os.getpid()
    # Python looks through these by itself.
    ignored = {*sys.path, "/", "/tmp"}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in EVENTS or not isinstance(arguments[0], str | bytes | os.PathLike) or os.getpid() != process:
            return
        name = os.fsdecode(arguments[0])
        if "__pycache__" in name or ".pyc" in name or name in ignored or "\0" in name:
            return
        write = bool(arguments[2] & WRITING) if event == "open" else event == "os.mkdir"
        if event in STARTING:
            missed = _missed_program(_program(event, name, arguments), roots)
        else:
            missed = _missed(name, write, roots) if _counts(event, name, write, arguments) else None
        if missed and not in_generated_code():
            report(missed, write)

    sys.addaudithook(hook)


def _counts(event: str, name: str, write: bool, arguments: tuple[Any, ...]) -> bool:
    if event == "os.mkdir":
        # `Path.mkdir(parents=True)` first fails like this, and then makes the parent.
        makes_parent = sys._getframe(2).f_locals.get("parents") and not os.path.lexists(Path(name).parent)
        return not (os.path.lexists(name) or makes_parent)
    # `os.open` does not say which folder a relative name is in, and `shutil.rmtree` opens each folder so.
    if event == "open" and arguments[1] is None and not name.startswith("/"):
        return False
    # Libraries look for hidden settings, such as ~/.netrc, and do well without.
    return write or not (Path(name).name.startswith(".") or name.startswith(f"{Path.home()}/."))


def _program(event: str, name: str, arguments: tuple[Any, ...]) -> str:
    """A shell would turn a missing program into an exit status, so its command's first word is taken."""
    words = ["-c", name] if event == "os.system" else arguments[1][1:]
    if (
        isinstance(words, list)
        and len(words) > 1
        and words[0] == "-c"
        and (event == "os.system" or name.endswith("sh"))
    ):
        return next(iter(os.fsdecode(words[1]).split()), name)
    return name


def _missed_program(name: str, roots: dict[str, str]) -> str | None:
    program = name if "/" in name else shutil.which(name)
    return _missed(program, False, roots) if program else name


def _missed(name: str, write: bool, roots: dict[str, str]) -> str | None:
    if name.startswith(NOT_THE_USERS):
        return None
    path = os.path.realpath(name)
    mode = _mode(path, roots)
    if mode == "scratch":
        reached = os.path.exists(Path(path).parent if write else path)  # noqa: PTH110 - Path raises on a long name
    else:
        reached = mode == "write" or (mode == "read" and not write)
    return None if reached else path


def _mode(path: str, roots: dict[str, str]) -> str | None:
    while path not in roots and path != "/":
        path = path.rpartition("/")[0] or "/"
    return roots.get(path)


def in_generated_code() -> bool:
    """A reply that the environment runs with `exec` is the policy's doing, and is scored as it turns out."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    # A dataclass's `__init__` is generated too.
    return any(re.match("<(?!frozen)", code.co_filename) and code.co_name != "__init__" for code in codes)
