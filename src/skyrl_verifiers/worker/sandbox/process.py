"""One command in a sandbox. Its streams are pipes that lead straight to it."""

import asyncio
import contextvars
import io
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from skyrl_verifiers.worker.wire import encode

CHUNK = 1 << 16
# No pipe holds more, so this much is read after a command has ended, whatever it left running.
LARGEST_PIPE = 1 << 20


@dataclass(frozen=True)
class CommandResult:
    status: int
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False

    @property
    def texts(self) -> tuple[str, str]:
        return self.stdout.decode(errors="replace"), self.stderr.decode(errors="replace")


class Clipped:
    """The start and the end of a stream."""

    def __init__(self, limit: int) -> None:
        self._half, self._kept, self._dropped = (limit + 1) // 2, bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if len(self._kept) > 4 * self._half:
            self._clip()

    def _clip(self) -> None:
        self._dropped += max(0, len(self._kept) - 2 * self._half)
        del self._kept[self._half : -self._half]

    def __bytes__(self) -> bytes:
        self._clip()
        note = b"\n[%d bytes left out]\n" % self._dropped if self._dropped else b""
        return bytes(self._kept[: self._half] + note + self._kept[self._half :])


class SandboxProcess:
    """Its methods raise OSError if the sandbox has gone."""

    def __init__(self, door: socket.socket, request: dict[str, Any]) -> None:
        self._call, theirs = socket.socketpair()
        ends = [
            io.FileIO(descriptor, mode)
            for _ in range(3)
            for descriptor, mode in zip(os.pipe(), ("rb", "wb"), strict=True)
        ]
        self.stdin, self.stdout, self.stderr = ends[1], ends[2], ends[4]
        with theirs, ends[0], ends[3], ends[5]:
            streams = [ends[index].fileno() for index in (0, 3, 5)]
            for stream in streams:
                with suppress(OSError):
                    os.fchmod(stream, 0o666)  # The command may be another user's, and open /dev/stdout.
            socket.send_fds(door, [b"c"], [theirs.fileno(), *streams])
        self._call.sendall(encode(request))

    def signal(self, number: int) -> None:
        """To it and its process group."""
        with suppress(OSError):
            self._call.send(bytes([number]))

    def wait(self) -> int:
        with self._call:
            if not (status := self._call.recv(16)):
                raise ConnectionResetError("It ended while a command ran")
        return int(status)

    def communicate(self, data: bytes, seconds: float | None, limit: int) -> CommandResult:
        """Until it ends, and not until all that it started has. Of each stream, `limit` bytes are kept."""
        outputs = {self.stdout.fileno(): Clipped(limit), self.stderr.fileno(): Clipped(limit)}
        deadline, timed_out, unsent = seconds and time.monotonic() + seconds, False, memoryview(data)
        with selectors.PollSelector() as selector, self.stdin:
            for stream in (self.stdin, self.stdout, self.stderr):
                os.set_blocking(stream.fileno(), False)
                selector.register(stream, selectors.EVENT_WRITE if stream is self.stdin else selectors.EVENT_READ)
            selector.register(self._call, selectors.EVENT_READ)
            while True:
                ready = [key.fd for key, _ in selector.select(deadline and deadline - time.monotonic())]
                if self._call.fileno() in ready:
                    break
                if deadline and time.monotonic() >= deadline:
                    deadline, timed_out = None, True
                    self.signal(signal.SIGKILL)
                for descriptor in ready:
                    if descriptor not in outputs:
                        if not (unsent := _send(descriptor, unsent)):
                            selector.unregister(descriptor)
                            self.stdin.close()
                    elif (chunk := _read(descriptor, CHUNK)) is None:
                        selector.unregister(descriptor)
                    else:
                        outputs[descriptor].add(chunk)
        for stream in (self.stdout, self.stderr):
            outputs[stream.fileno()].add(_read(stream.fileno(), LARGEST_PIPE) or b"")
            if _read(stream.fileno(), 1) is None:
                stream.close()
            else:  # What it left running would end at its next write to a closed pipe.
                in_thread(_discard, stream)
        stdout, stderr = map(bytes, outputs.values())
        return CommandResult(self.wait(), stdout, stderr, timed_out)


def _read(descriptor: int, size: int) -> bytes | None:
    """None at the end of the stream."""
    try:
        return os.read(descriptor, size) or None
    except BlockingIOError:
        return b""


def _send(descriptor: int, data: memoryview) -> memoryview:
    """What is still to be sent."""
    try:
        return data[os.write(descriptor, data[:CHUNK]) :]
    except BlockingIOError:
        return data
    except BrokenPipeError:
        return data[:0]


def _discard(stream: io.FileIO) -> None:
    with stream:
        os.set_blocking(stream.fileno(), True)
        while stream.read(CHUNK):
            time.sleep(0.01)  # A flood then slows the one who floods, and not this worker.


def in_thread[Value](function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
    """A thread of its own. In a pool, commands that loop would keep the other episodes' waiting."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


async def off_loop[Value](function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
    return await asyncio.wrap_future(in_thread(function, *args, **kwargs))
