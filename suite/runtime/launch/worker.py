"""What the controller knows of one worker."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

from suite.channel import Channel
from suite.messages import Ended, Hello, Progress, Role
from suite.redaction import masked, secrets
from suite.runtime.launch.log import Log

LONGEST_ERROR = 500
LOST = Ended("vanished")
"""The end of one that gave no account of it."""


def worker_name(role: Role, rank: int) -> str:
    return f"{role}{rank}" if role in ("rank", "copy", "updater") else role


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

    @property
    def name(self) -> str:
        return worker_name(self.role, self.rank)

    @property
    def title(self) -> str:
        return f"rank {self.rank}" if self.role == "rank" else f"the {self.role}"

    def end(self, ended: Ended) -> None:
        if self.ended is None:
            if ended is not LOST:  # cut after masking, since half a password would not be recognised
                ended = replace(ended, error=masked(ended.error, secrets())[:LONGEST_ERROR])
            self.ended, self.ended_at = ended, time.monotonic()
