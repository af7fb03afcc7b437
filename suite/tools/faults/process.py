"""Faults of a rank's process: it ends, stalls, slows or grows."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import paddle

from suite.programs.program import Strategy
from suite.programs.strategies.eager import Eager
from suite.tools.faults.base import Fault, after, around, before


@dataclass
class Ends(Fault):
    how: str = "raise"

    def __post_init__(self) -> None:
        if self.how not in ("raise", "exit", "kill", "segfault"):
            raise ValueError("how must be raise, exit, kill or segfault")

    def inject(self) -> None:
        @after(self.reporter, "begin")
        def end() -> None:
            if not self.here_and_now:
                return
            if self.how == "raise":
                raise RuntimeError("an injected crash")
            if self.how == "exit":
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL if self.how == "kill" else signal.SIGSEGV)


class FewerBatches(Fault):
    """One rank runs out of data and waits for the end of an epoch that the others are still in."""

    needs = Strategy

    def inject(self) -> None:
        @around(self.program.workload, "shard")
        def _(shard: Any, step: int, number: int) -> Any:
            if self.here and step == self.step:
                threading.Event().wait()
            return shard(step, number)


@dataclass
class Chatters(Fault):
    mebibytes: int = 1024

    def inject(self) -> None:
        @after(self.reporter, "begin")
        def flood() -> None:
            for _ in range(self.mebibytes if self.here_and_now else 0):
                sys.stdout.write(("x" * 1023 + "\n") * 1024)


@dataclass
class Pauses(Fault):
    seconds: float = 0.05

    def inject(self) -> None:
        @after(self.reporter, "begin")
        def pause() -> None:
            if self.here and self.begun:
                time.sleep(self.seconds)


@dataclass
class Slow(Fault):
    share: float = 0.1
    every: int = 1
    """The whole share falls on one step in so many."""

    def inject(self) -> None:
        @before(self.reporter, "end")
        def work_on() -> None:
            now = self.begun and (self.reporter.step + 1) % self.every == 0
            until = time.perf_counter() + self.reporter.clock.elapsed() * self.share * self.every * now
            while time.perf_counter() < until:
                pass  # work, not sleep: a sleep overshoots, and frees the core


class Leaks(Fault):
    """Keeps a copy of every step's gradients."""

    needs = Eager

    def inject(self) -> None:
        kept: list[paddle.Tensor] = []

        @after(paddle.Tensor, "backward")
        def keep() -> None:
            if self.begun:
                kept.extend(p.grad.detach().clone() for p in self.named.values() if p.grad is not None)


class InScript(Fault):
    """The script makes the mistake itself, as its arguments tell it to."""

    def inject(self) -> None:
        pass
