"""Tell the parent when the environment reaches for a path that its confinement withholds.

The environment may catch the error, and Verifiers scores a reward function that raises as 0. Either would hide that
the episode went otherwise than it would have unconfined. This only reports: the sandbox does the denying.
"""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect", "subprocess.Popen"})
WRITING = os.O_WRONLY | os.O_RDWR
NOT_THE_USERS = ("/proc", "/sys", "/dev", "/etc", "/run", "/var/run", "/usr/lib")


def watch(roots: dict[str, str], report: Callable[[str, bool], None]) -> None:
    """`roots` says of each folder whether it is for `read`, `write` or `scratch`."""
    process = os.getpid()
    # Python looks through these by itself, and may leave bytecode in them.
    ignored = {*sys.path, "/", "/tmp"}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in EVENTS or not isinstance(arguments[0], str | os.PathLike) or os.getpid() != process:
            return
        name = os.fsdecode(arguments[0])
        write = bool(arguments[2] & WRITING) if event == "open" else event == "os.mkdir"
        if "__pycache__" in name or name in ignored or "\0" in name:
            return
        if event == "os.mkdir" and os.path.lexists(name):
            return
        if event == "subprocess.Popen" and os.sep not in name:
            missed = _missed(program, False, roots) if (program := shutil.which(name)) else name
        else:
            missed = _missed(os.path.abspath(name), write, roots)  # noqa: PTH100 - links are followed only if need be
        if missed and not _in_generated_code():
            report(missed, write)

    sys.addaudithook(hook)


def _missed(path: str, write: bool, roots: dict[str, str]) -> str | None:
    if path.startswith(tuple(f"{folder}/" for folder in NOT_THE_USERS)):
        return None
    mode = _mode(path, roots)
    if mode == "write" or (mode == "read" and not write and not os.path.islink(path)):  # noqa: PTH114
        return None
    path = os.path.realpath(path)
    mode = _mode(path, roots)
    if mode == "scratch":
        reached = os.path.exists(Path(path).parent if write else path)  # noqa: PTH110 - Path raises on a long name
    else:
        reached = mode == "write" or (mode == "read" and not write)
    # Libraries look for hidden settings, such as ~/.netrc, and do well without.
    optional = not write and (Path(path).name.startswith(".") or path.startswith(f"{Path.home()}/."))
    return None if reached or optional else path


def _mode(path: str, roots: dict[str, str]) -> str | None:
    while path not in roots and path != "/":
        path = path.rpartition("/")[0] or "/"
    return roots.get(path)


def _in_generated_code() -> bool:
    """A reply that the environment runs with `exec` is the policy's doing, and is scored as it turns out."""
    frame = sys._getframe().f_back
    while frame and not (frame.f_code.co_filename.startswith("<") and "frozen" not in frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
