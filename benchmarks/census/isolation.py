"""Run a stage in a fork of this process, so that torch and SkyRL are imported once, and take its network away."""

import fcntl
import json
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from skyrl_verifiers.errors import RunError, UserError, describe

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

Findings = dict[str, Any]
"""What a stage found out. It has the key `error` if the stage failed."""


def forked(stage: Callable[[Findings], None], seconds: float, log: Path) -> Findings:
    """All that the stage prints goes to `log`. If it outlasts `seconds`, it is ended with all that it started."""
    with tempfile.TemporaryFile("w+") as channel:

        def work() -> None:
            with log.open("a") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            findings: Findings = {}
            try:
                stage(findings)
            except (UserError, RunError) as error:
                findings["error"] = str(error)
                print(error, file=sys.stderr)
            except Exception as error:
                findings["error"] = describe(error)
                traceback.print_exc()
            json.dump(findings, channel)
            channel.flush()

        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        try:
            process.join(seconds)
        finally:
            if late := process.is_alive():
                _end(psutil.Process(process.pid))
                process.join()
        channel.seek(0)
        if text := channel.read():
            return json.loads(text)
        return {"error": f"It took over {seconds:g} s." if late else f"It ended with status {process.exitcode}."}


def leave_network() -> None:
    """From now on this process and its new children have a loopback of their own, and nothing else."""
    user, group = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWNET | (os.CLONE_NEWUSER if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _end(process: psutil.Process) -> None:
    """Workers and uv have process groups of their own."""
    for member in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            member.kill()


def left_behind(function: Callable[..., None]) -> Callable[..., None]:
    """The function, run by a fork that keeps the network and the variables which this process has now."""
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        ours.close()
        with suppress(EOFError, KeyboardInterrupt):
            while True:
                words, named = theirs.recv()
                try:
                    theirs.send(function(*words, **named))
                except Exception as error:
                    theirs.send(error)

    def call(*words: Any, **named: Any) -> None:
        ours.send((words, named))
        if error := ours.recv():
            raise error

    # A pool would start threads here, and a process with threads cannot enter a user namespace.
    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    theirs.close()
    return call
