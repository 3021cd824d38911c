"""Carry connections between a sandbox's own network and this machine's loopback, for one port."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from skyrl_verifiers.worker.sandbox.process import CHUNK, in_thread

LOOPBACK = "127.0.0.1"
# Each takes two threads of the worker, and the policy's code can open them.
MOST_CONNECTIONS = 32


class Relay:
    """It listens with one side's socket, and reaches `port` with new sockets of the other side."""

    def __init__(self, listener: socket.socket, at: int, new_socket: Callable[[], socket.socket], port: int) -> None:
        self._listener, self._new_socket, self._target = listener, new_socket, (LOOPBACK, port)
        listener.bind((LOOPBACK, at))
        listener.listen()
        self.port: int = listener.getsockname()[1]
        self._room = threading.Semaphore(MOST_CONNECTIONS)
        in_thread(self._accept)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while self._room.acquire():
                in_thread(self._carry, self._listener.accept()[0])

    def _carry(self, near: socket.socket) -> None:
        try:
            with near, self._new_socket() as far:
                far.connect(self._target)
                answering = in_thread(_copy, far, near)
                _copy(near, far)
                answering.result()
        finally:
            self._room.release()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(CHUNK):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
