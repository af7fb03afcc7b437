"""Connections between the processes of one run. Nothing is unpickled from a peer that lacks the run's token."""

from __future__ import annotations

import contextlib
import hmac
import pickle
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

HANDSHAKE_SECONDS = 10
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
        connection = socket.create_connection((address.host, address.port), HANDSHAKE_SECONDS)
        connection.sendall(address.token.encode())
        return cls(connection)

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

    def receive(self) -> Any:
        try:
            return pickle.load(self.reader)
        except (OSError, pickle.UnpicklingError) as error:
            raise EOFError from error

    def close(self) -> None:
        for step in (lambda: self.socket.shutdown(socket.SHUT_RDWR), self._writer.close, self.socket.close):
            with contextlib.suppress(OSError):
                step()


class Listener:
    """Serves each peer that presents the token, in a thread of its own, so that a silent stranger blocks nobody."""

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
        token, offered = self.address.token.encode(), b""
        connection.settimeout(HANDSHAKE_SECONDS)
        with contextlib.suppress(OSError):
            while len(offered) < len(token) and (more := connection.recv(len(token) - len(offered))):
                offered += more
        if hmac.compare_digest(offered, token):
            with contextlib.suppress(EOFError):
                self._serve(Channel(connection))
        else:
            connection.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
