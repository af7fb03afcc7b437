"""Writes down each collective as a rank begins it, so that a hang or an abort can be traced to the call."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import collective

from suite import callers
from suite.capture import layers
from suite.capture.taps import Scope, Taps
from suite.devices.virtual import streams
from suite.patches import Patches
from suite.trace import collective_calls, nests
from suite.trace.collective_calls import BACKWARD, CollectiveCall

SPELLING = {"allreduce": "all_reduce", "alltoall": "all_to_all"}
begun = Counter[str]()
"""How often this rank has begun each."""


class FlightRecorder(Taps):
    """At the process groups, through which both a script's calls and fleet's own go."""

    def __init__(self, scratch: Path, rank: int) -> None:
        super().__init__()
        self.patches = Patches("recording collectives")
        self._slots = collective_calls.mapped(collective_calls.file_of(scratch, rank))
        self._order, self._numbers = itertools.count(), Counter[tuple[int, str]]()
        self._reducing: dict[int, Any] = {}
        """The groups over which the next backward pass exchanges gradients."""

    def install(self) -> None:
        for kind in paddle.base.core.ProcessGroup.__subclasses__():
            for name in dir(kind):
                if found := streams.COLLECTIVE.match(name):
                    begin = functools.partial(self._begin, SPELLING.get(found[0], found[0]))
                    self.surround(kind, name, "collective", begin)  # one event: a shim may make one call of several
        self.precede(paddle.DataParallel, "forward", self._arm)
        self.precede(paddle.Tensor, "backward", self._backward)
        self.precede(paddle.autograd, "backward", self._backward)

    def _begin(self, operation: str, process_group: Any, /, *arguments: Any, **options: Any) -> Scope:
        for group in collective._group_map.values():
            if group.process_group is process_group:
                self._record(group, operation, [*arguments, *options.values()])
                break
        return contextlib.nullcontext()

    def _arm(self, wrapper: Any, *arguments: Any, **options: Any) -> None:
        if hasattr(wrapper, "_reducer") and wrapper.grad_need_sync and paddle.is_grad_enabled():
            self._reducing[wrapper.group.id] = wrapper.group

    def _backward(self, *arguments: Any, **options: Any) -> None:
        while self._reducing:
            self._record(self._reducing.popitem()[1], BACKWARD, [])

    def _record(self, group: Any, operation: str, given: list[Any]) -> None:
        ranks = group.ranks
        if operation in ("send", "recv"):
            ranks = [ranks[group.rank], ranks[given[1]]][:: 1 if operation == "send" else -1]
        members = collective_calls.spelled(ranks)
        key = -1 - group.id if operation in ("send", "recv") else group.id, members
        size, dtype = _smallest(given) if given else (0, "")
        line = str(callers.line() or "")
        call = CollectiveCall(next(self._order), key[0], members, self._numbers[key], operation, size, dtype, line)
        collective_calls.write(self._slots, call)
        self._numbers[key] += 1
        begun[operation] += 1


def _smallest(given: list[Any]) -> tuple[int, str]:
    tensors = (each for each in nests.leaves(given) if isinstance(each, paddle.Tensor))
    return min(((math.prod(each.shape), layers.dtype_name(each)) for each in tensors), default=(0, ""))
