"""Notes plain facts about a script's habits. Those that are wrong on one rank too, no reference can show."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle import nn

from suite import callers
from suite.capture.clock import Clock
from suite.capture.holdings import Holdings
from suite.capture.inventory import Inventory
from suite.capture.script.habits.chance import Chance
from suite.capture.script.habits.journal import Journal
from suite.capture.script.habits.modes import LayerModes
from suite.capture.script.habits.updates import MicroBatches, Overwrites
from suite.capture.script.loaders import Loaders, Receipt
from suite.capture.script.observations import holders
from suite.capture.taps import Scope
from suite.patches import Function
from suite.schema.habits import Conduct, FileWrite, Traversal

CHECKPOINT = re.compile(r"\.(pd\w\w+|pkl|pickle|np[yz]|ckpt|pth?|bin|safetensors)$")
MOST_TRAVERSALS, MOST_FETCHES, MOST_INDICES = 64, 16, 32


class HabitWatch:
    def __init__(self, clock: Clock, step: Callable[[], int], inventory: Inventory, holdings: Holdings) -> None:
        self._journal, self._inventory = Journal(clock, step), inventory
        self._modes, self._chance = LayerModes(self._journal), Chance(self._journal, inventory)
        self._micro_batches = MicroBatches(self._journal, inventory)
        self._overwrites = Overwrites(self._journal, inventory, holdings)
        self._numbers: dict[object, int] = {}
        """Of the traversals."""
        self._fed: set[int] = set()
        """Those whose last batch a backward pass has followed."""
        self._latest: int | None = None
        """That of the last batch, until a backward pass."""
        self._rows: int | None = None
        self._drew = self._installed = False

    def install(self, loaders: Loaders) -> None:
        """Before any other tap, since some of those ask who called them."""
        journal, loaders.onlooker, self._installed = self._journal, self._taken, True
        for part in self._modes, self._chance, self._micro_batches, self._overwrites:
            part.install()
        journal.surround(nn.Layer, "__call__", "forward", self._forward, unless_in=("backward", "update"))
        for owner in paddle.Tensor, paddle.autograd:
            journal.surround(owner, "backward", "backward", self._backward)
        for owner in builtins, io:  # like the built-in, a partial does not become a method of a class
            journal.patches.set(owner, "open", functools.wraps(owner.open)(functools.partial(self._open, owner.open)))

    def lift(self) -> None:
        """The late steps of a long run are not watched."""
        if self._installed:
            self._installed = False
            self._journal.patches.lift()

    def conduct(self) -> Conduct:
        self._modes.settle()
        return self._journal.conduct

    @contextlib.contextmanager
    def _forward(self, layer: nn.Layer, /, *arguments: Any, **options: Any) -> Iterator[None]:
        traversals, trains = self._journal.conduct.traversals, paddle.is_grad_enabled()
        self._micro_batches.divided.clear()
        if trains and self._rows is None:
            self._rows = next((len(each) for each in holders([arguments, options]) if each.ndim), 0)
        drew = self._chance.watching_masks() if trains else lambda: False
        with self._modes.forward(layer, self._latest is not None and not traversals[self._latest].trains):
            yield
        self._drew |= drew()
        if not (trains and layer.training) and self._modes.is_trained(layer):
            self._chance.forget()

    def _backward(self, loss: Any = None, *rest: Any, **options: Any) -> Scope:
        self._modes.settle()
        self._chance.backward()
        self._micro_batches.backward(loss)
        self._fed, self._latest = set(self._numbers.values()), None
        return contextlib.nullcontext()

    def update(self, optimizer: Any) -> Scope:
        return self._update(optimizer) if self._installed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _update(self, optimizer: Any) -> Iterator[None]:
        with self._journal.clock.paused():
            weights = set(map(id, self._inventory.trained(optimizer).values()))
            for network in self._inventory.networks():
                if not weights.isdisjoint(map(id, network.parameters())):
                    self._modes.update(network, self._drew)
            self._chance.update(self._rows or -1)
            self._micro_batches.update()
            self._rows, self._drew = None, False
        self._overwrites.before(optimizer)
        with self._journal.inside("update"):
            yield
        self._overwrites.after(optimizer)
        self._journal.conduct.optimizers = len(self._overwrites.updates)

    def _taken(self, which: object, source: str, length: int, receipt: Receipt | None) -> None:
        """The script has asked a loader for a batch. With no receipt, it had no more."""
        journal, traversals = self._journal, self._journal.conduct.traversals
        if which not in self._numbers and receipt and len(traversals) < MOST_TRAVERSALS:
            self._numbers[which] = len(traversals)
            traversals.append(Traversal(*journal.here(), source, length))
        number = self._numbers.get(which)
        self._modes.settle(number if number == self._latest else None)
        self._chance.forget()
        self._latest = number if receipt else None
        if number is not None:
            traversal = traversals[number]
            traversal.trains |= number in self._fed
            self._fed.discard(number)
            if receipt and receipt.fetch:
                shuffles = (
                    replace(each, step=journal.step()) for each in receipt.fetch.shuffles if not receipt.fetch.worker
                )
                journal.add(journal.conduct.shuffles, *shuffles)
                if len(traversal.fetches) < MOST_FETCHES:
                    traversal.fetches.append(replace(receipt.fetch, shuffles=()))
                    traversal.indices = [*traversal.indices, *(receipt.indices or ())][:MOST_INDICES]

    def _open(self, open_file: Function, /, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        """Before the first step, a file that `paddle.save` does not write is more likely a cache of data."""
        if self._installed and {"w", "b"} <= set(mode) and isinstance(file, str | os.PathLike):
            modules, path = [callers.module_of(each) for each in callers.outwards()], os.fsdecode(file)
            is_named_so = self._journal.step() > 0 and CHECKPOINT.search(path)
            is_shared_out = any(each.startswith("paddle.distributed.") and "checkpoint" in each for each in modules)
            if (is_named_so or "paddle.framework.io" in modules) and not is_shared_out and path != os.devnull:
                write = FileWrite(*self._journal.here(), callers.relative(path))
                self._journal.add(self._journal.conduct.writes, write)
        return open_file(file, mode, *rest, **options)
