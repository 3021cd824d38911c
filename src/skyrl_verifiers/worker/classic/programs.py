"""Notice a program that a scorer's code names and that is not there. Many catch the error and give every reply 0."""

import functools
import subprocess
import sys
import traceback
from contextvars import ContextVar
from typing import Any

from skyrl_verifiers.worker.denials import in_generated_code
from skyrl_verifiers.worker.threads import follow_into_threads

MISSING_PROGRAMS: ContextVar[list[FileNotFoundError] | None] = ContextVar("missing_programs", default=None)


@functools.cache
def watch_programs() -> None:
    follow_into_threads(MISSING_PROGRAMS)
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def starting(*args: Any, **named: Any) -> None:
        if (missing := MISSING_PROGRAMS.get()) is None:
            missing = []
        try:
            start(*args, **named)
        except FileNotFoundError as error:
            if _is_in_the_code(name := error.filename):
                missing.append(FileNotFoundError(f"It cannot start '{name}'. Install that, and put it on your PATH."))
            raise
        missing.clear()  # It had another to fall back on.

    subprocess.Popen.__init__ = starting  # type: ignore[method-assign]


def _is_in_the_code(name: object) -> bool:
    """The policy may have chosen any other name. A path may be that of a program which it should have built."""
    constants = (value for frame, _ in traceback.walk_stack(sys._getframe()) for value in frame.f_code.co_consts)
    words = (word for value in constants for word in (value if isinstance(value, tuple) else [value]))
    return isinstance(name, str) and "/" not in name and name in words and not in_generated_code()
