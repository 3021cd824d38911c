"""Mask secrets in what a process prints, on its way to a log.

The filter is a process of its own, so that the last words of one that crashes still reach the log.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from skyrl_verifiers.secrets import Redactor, known_secrets

# The end of the input cannot be waited for, since any process that was started meanwhile may hold the pipe open.
END = "\0end of the log\0\n"


@contextmanager
def redacting(log: IO[Any] | None) -> Iterator[IO[str]]:
    """Yield a pipe to `log`, or to standard error. When the block ends, all that was written has arrived."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=log or 2,
        bufsize=1,
        encoding="utf-8",
        errors="backslashreplace",
        start_new_session=True,  # Ctrl-C is not for it.
    ) as process:
        assert process.stdin is not None
        process.stdin.write(json.dumps(known_secrets()) + "\n")
        try:
            yield process.stdin
        finally:
            process.communicate(END)


def _copy() -> None:
    redact = Redactor(json.loads(sys.stdin.buffer.readline()))
    for raw in sys.stdin.buffer:
        line = raw.decode(errors="backslashreplace")
        with suppress(OSError):  # A full disk must not break the pipe of the process that prints.
            os.write(1, redact(line.removesuffix(END)).encode())
        if line.endswith(END):
            return


if __name__ == "__main__":
    _copy()
