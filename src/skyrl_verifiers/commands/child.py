"""Run a command in a child process, show what it prints, and read what it hands over. `cli/for_api.py` is the child.

A command takes over its process: the streams, the logging, the signals and the event loop, and on GPUs the very
interpreter. So the caller's process never runs one.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from skyrl_verifiers.config.functions import SEARCH_PATH
from skyrl_verifiers.errors import RunError, Stopped, UserError

CHILD = "skyrl_verifiers.cli.for_api"
POLL_SECONDS, LAST_WORDS = 0.1, 2000
# A notebook asks its children for colour, but cannot redraw a progress bar.
VARIABLES = {"TTY_COMPATIBLE": "0", "PYTHONIOENCODING": "utf-8:backslashreplace"}


def run_in_child(words: list[str]) -> Any:
    """The command's result, as JSON has it. Its error is raised here."""
    with tempfile.TemporaryDirectory(prefix="skyvf-api-") as name:
        folder = Path(name)
        status, interrupted = _run(words, folder)
        outcome = folder / "outcome.json"
        handed = json.loads(outcome.read_text(encoding="utf-8")) if outcome.exists() else {}
        printed = (folder / "stderr").read_text(encoding="utf-8", errors="replace").strip()
    if interrupted or "stopped" in handed:
        run_dir = handed.get("run_dir", "")
        begun = run_dir and Path(run_dir, "run.json").exists()
        raise Stopped(handed.get("stopped", ""), Path(run_dir) if begun else None)
    if "refused" in handed:
        raise UserError(handed["refused"])
    if "failed" in handed:
        raise RunError(handed["failed"])
    if "result" in handed:
        return handed["result"]
    if status == 2:  # From the parser of the flags.
        raise UserError(printed.partition("error: ")[2])
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    raise RunError(f"`skyvf {words[0]}` {how}. Its last words were:\n{printed[-LAST_WORDS:]}")


def _run(words: list[str], folder: Path) -> tuple[int, bool]:
    """The exit status, and whether the caller was interrupted.

    The child writes to files, since with a pipe it could not save the run once the caller had died. It stays in the
    caller's process group, so Ctrl-C reaches it even where asyncio's handler keeps that from the caller.
    """
    command = [sys.executable, "-P", "-m", CHILD, str(folder / "outcome.json"), str(os.getpid()), *words]
    variables = {**os.environ, **VARIABLES, SEARCH_PATH: os.pathsep.join(map(str, sys.path))}
    interrupted = False
    with ExitStack() as stack:
        out, err = (stack.enter_context((folder / name).open("wb")) for name in ("stdout", "stderr"))
        readers = [stack.enter_context((folder / name).open("rb")) for name in ("stdout", "stderr")]
        child = stack.enter_context(
            subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        )
        stack.callback(child.terminate)  # If any other exception ends the wait, the run saves and stops.
        while True:
            try:
                return _show_until_done(child, *readers), interrupted
            except KeyboardInterrupt:
                interrupted = True
                child.send_signal(signal.SIGINT)


def _show_until_done(child: subprocess.Popen[bytes], out: IO[bytes], err: IO[bytes]) -> int:
    while True:
        with suppress(subprocess.TimeoutExpired):
            child.wait(POLL_SECONDS)
        for file, stream in ((err, sys.stderr), (out, sys.stdout)):
            if text := file.read().decode(errors="replace"):
                print(text, end="", file=stream, flush=True)
        if child.returncode is not None:
            return child.returncode
