"""A process's output, of bounded size."""

from __future__ import annotations

import contextlib
import io
import threading

KEPT = 512 * 1024
"""Bytes kept of the start, and again of the end."""


class Log:
    def __init__(self) -> None:
        self._start, self._end, self._dropped = b"", b"", 0
        self._lock = threading.Lock()
        self.closed = threading.Event()

    def drain(self, stream: io.BufferedIOBase) -> None:
        with contextlib.suppress(OSError):
            while chunk := stream.read1(KEPT):
                with self._lock:
                    room = KEPT - len(self._start)
                    self._start += chunk[:room]
                    end = self._end + chunk[room:]
                    self._dropped += max(0, len(end) - KEPT)
                    self._end = end[-KEPT:]
        self.closed.set()

    def text(self) -> str:
        with self._lock:
            gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
            return (self._start + gap + self._end).decode(errors="replace")

    def last(self, lines: int) -> str:
        return "\n".join(line[:300] for line in self.text().rstrip().splitlines()[-lines:])
