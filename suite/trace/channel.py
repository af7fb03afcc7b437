"""Connections between the processes of one run. Nothing is unpickled from a peer that lacks the run's token."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

CONNECT_SECONDS, ANSWER_SECONDS = 10, 60
SILENT_SECONDS = 20
"""A machine that acknowledges nothing for this long has died or is cut off."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token: str = field(repr=False)


class Channel:
    """Python objects over a socket. A peer that has gone raises EOFError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.reader = connection.makefile("rb")
        self._writer = connection.makefile("wb")

    @classmethod
    def connect(cls, address: Address) -> Channel:
        channel = cls(socket.create_connection((address.host, address.port), CONNECT_SECONDS))
        with contextlib.suppress(EOFError, OSError), channel.framed() as frames:  # the first message reports a loss
            answer_challenge(frames, address.token.encode())
        return channel

    def framed(self) -> Connection:
        """For the standard library's handshake. Its messages would copy each tensor, so they are used for no more."""
        return Connection(os.dup(self.socket.fileno()))

    def expect_presence(self) -> None:
        """End the connection if the peer's machine falls silent. Only for a peer that always reads what it is sent."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_SECONDS * 1000)

    def send(self, message: Any) -> None:
        try:
            pickle.dump(message, self._writer, protocol=5)
            self._writer.flush()
        except OSError as error:
            raise EOFError from error

    def send_soon(self, message: Any) -> None:
        """The kernel gathers these for a fifth of a second, so the peer seldom wakes. None is lost in a crash."""
        try:
            self.socket.sendall(pickle.dumps(message, protocol=5), socket.MSG_MORE)
        except OSError as error:
            raise EOFError from error

    def receive(self) -> Any:
        try:
            return pickle.load(self.reader)
        except (OSError, pickle.UnpicklingError) as error:
            raise EOFError from error

    def close(self) -> None:
        for step in (lambda: self.socket.shutdown(socket.SHUT_RDWR), self._writer.close, self.socket.close):
            with contextlib.suppress(OSError):
                step()


def send_at_once(port: int) -> None:
    """Turn Nagle's delay off for this process's sockets to and from a port, whoever opened them.

    Paddle's store writes each request and reply in pieces, and would wait 40 ms for the first to be acknowledged.
    """
    for number in [int(entry.name) for entry in Path("/proc/self/fd").iterdir() if entry.is_socket()]:
        with contextlib.suppress(OSError):  # it has been closed, or has no peer
            blocking = os.get_blocking(number)
            with socket.socket(fileno=os.dup(number)) as found:
                os.set_blocking(number, blocking)  # a default timeout, which a script may set, has just changed it
                internet = found.family in (socket.AF_INET, socket.AF_INET6)
                if internet and (found.getsockname()[1] == port or found.getpeername()[1] == port):
                    found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Listener:
    """Serves each peer that knows the token, in a thread of its own, so that a silent stranger blocks nobody."""

    def __init__(self, host: str, serve: Callable[[Channel], None]) -> None:
        self._socket = socket.create_server((host, 0), backlog=512)
        self._serve = serve
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=[self._socket.accept()[0]], daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        impatience = threading.Timer(ANSWER_SECONDS, channel.close)
        impatience.start()
        try:
            with channel.framed() as frames:
                deliver_challenge(frames, self.address.token.encode())
        except (AuthenticationError, EOFError, OSError):
            channel.close()
            return
        finally:
            impatience.cancel()
        with contextlib.suppress(EOFError):
            self._serve(channel)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
