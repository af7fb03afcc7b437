"""A worker as the controller sees it, with its log."""

from __future__ import annotations

import codecs
import contextlib
import io
import threading
import time
from dataclasses import dataclass, field, replace

from suite.devices import room
from suite.redaction import masked, secrets, without_named
from suite.schema.messages import Ended, Hello, Progress, Role
from suite.trace.channel import Channel

KEPT = 512 * 1024
"""Bytes kept of the start, and again of the end."""


class Log:
    def __init__(self) -> None:
        self._start, self._end, self._dropped = b"", b"", 0
        self._secrets = secrets()
        self._held = ""
        """The last characters read, which may be the first half of a secret."""
        self._lock = threading.Lock()
        self.closed = threading.Event()

    def drain(self, stream: io.BufferedIOBase) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        longest = max(map(len, self._secrets), default=0)
        with contextlib.suppress(OSError):
            while chunk := stream.read1(KEPT):
                with self._lock:
                    text = masked(self._held + decoder.decode(chunk), self._secrets)
                    safe = max(0, len(text) - longest)
                    self._keep(text[:safe].encode())
                    self._held = text[safe:]
        self.closed.set()

    def _keep(self, chunk: bytes) -> None:
        left = KEPT - len(self._start)
        self._start += chunk[:left]
        end = self._end + chunk[left:]
        self._dropped += max(0, len(end) - KEPT)
        self._end = end[-KEPT:]

    def text(self) -> str:
        with self._lock:
            gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
            return without_named((self._start + gap + self._end).decode(errors="replace") + self._held)

    def last(self, lines: int) -> str:
        return "\n".join(line[:300] for line in self.text().rstrip().splitlines()[-lines:])


LONGEST_ERROR, LAST_WORDS = 500, 20_000
LOST = Ended("vanished")
"""The end of one that gave no account of it."""


def worker_name(role: Role, rank: int) -> str:
    return f"{role}{rank}" if role in ("rank", "copy", "helper", "updater") else role


@dataclass
class Worker:
    role: Role
    rank: int
    hello: Hello | None = None
    channel: Channel | None = None
    log: Log = field(default_factory=Log)
    position: Progress | None = None
    ended: Ended | None = None
    ended_at: float = 0.0
    stack: str = ""
    """Where it was when its launch was found to hang."""

    @property
    def name(self) -> str:
        return worker_name(self.role, self.rank)

    @property
    def title(self) -> str:
        return f"rank {self.rank}" if self.role == "rank" else f"the {self.role}"

    @property
    def lacks(self) -> str:
        """What its device did not give it. A script may have caught the error, and printed it."""
        return room.lack(f"{self.log.text()[-LAST_WORDS:]}\n{self.ended.error if self.ended else ''}")

    def end(self, ended: Ended) -> None:
        if self.ended is None:
            if ended is not LOST:  # cut after masking, since half a password would not be recognised
                ended = replace(ended, error=without_named(masked(ended.error, secrets()))[:LONGEST_ERROR])
            self.ended, self.ended_at = ended, time.monotonic()
