"""What goes into a script's updates: how many micro-batches, and which weights."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import paddle

from suite.capture import layers
from suite.capture.holdings import Holdings
from suite.capture.inventory import Inventory
from suite.capture.script.habits.journal import Journal
from suite.patches import Function
from suite.schema.habits import Accumulation, Overwrite
from suite.trace.arrays import Sketches, sketch

SWAPPED_BACK = 1e-6
"""Weights that are taken there and back by arithmetic return to within this, relative to their norm."""


class MicroBatches:
    def __init__(self, journal: Journal, inventory: Inventory) -> None:
        self._journal, self._inventory = journal, inventory
        self._passes: list[tuple[str, int] | None] = []
        self.divided: deque[tuple[paddle.Tensor, tuple[str, int]]] = deque(maxlen=8)
        """Losses, each with its line and divisor. They keep their graphs alive, so the next pass clears this."""

    def install(self) -> None:
        for name, power in ("__truediv__", 1), ("__mul__", -1), ("__rmul__", -1):
            self._journal.patches.around(paddle.Tensor, name)(functools.partial(self._scale, power))

    def _scale(self, power: int, scale: Function, /, loss: paddle.Tensor, factor: Any) -> Any:
        """A loss scaler multiplies by a tensor, before or after."""
        scaled, journal = scale(loss, factor), self._journal
        if isinstance(scaled, paddle.Tensor) and not loss.stop_gradient and loss.shape in ([], [1]):
            divisor = float(factor) ** power if isinstance(factor, int | float) and 1e-9 < factor < 1e9 else 0
            if divisor > 1.5 and math.isclose(divisor, round(divisor)) and journal.listening:
                self.divided.append((scaled, (journal.here()[1], round(divisor))))
            elif isinstance(factor, paddle.Tensor) and power < 0 and (division := self._division(loss)):
                self.divided.append((scaled, division))
        return scaled

    def _division(self, loss: Any) -> tuple[str, int] | None:
        return next((division for each, division in self.divided if each is loss), None)

    def backward(self, loss: Any) -> None:
        if any(self._passes) and self._were_dropped():
            self._passes = []
        self._passes.append(self._division(loss))
        self.divided.clear()

    def _were_dropped(self) -> bool:
        gradients = (layers.own_part(layers.gradient_of(each)) for each in self._inventory.trained().values())
        with self._journal.clock.paused():
            return not any(layers.array(g).any() for g in gradients if g is not None and g._is_initialized())

    def update(self) -> None:
        passes, self._passes, known = self._passes, [], self._journal.conduct.accumulations
        if len(set(passes)) == 1 and passes[0]:
            line, divisor = passes[0]
            if not any((each.line, each.divisor, each.passes) == (line, divisor, len(passes)) for each in known):
                self._journal.add(known, Accumulation(self._journal.step(), line, divisor, len(passes)))


class Overwrites:
    """Weights are read only if the script writes to one."""

    def __init__(self, journal: Journal, inventory: Inventory, holdings: Holdings) -> None:
        self._journal, self._inventory, self._holdings = journal, inventory, holdings
        self.updates: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._addresses: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
        """Of each optimizer's weights, until one is written to. `detach` and `state_dict` give the same memory."""
        self._left: WeakKeyDictionary[Any, tuple[int, str, Sketches]] = WeakKeyDictionary()

    def install(self) -> None:
        def tap(owner: Any, name: str, target: Callable[..., Any]) -> None:
            @self._journal.patches.around(owner, name)
            def _(write: Function, /, *arguments: Any, **options: Any) -> Any:
                if self._addresses and self._journal.listening and not self._journal.is_in("update"):
                    self._writing(_address(target(*arguments, **options)))
                return write(*arguments, **options)

        for name in "set_value", "copy_", "__setitem__":
            tap(paddle.Tensor, name, lambda tensor, *_, **__: tensor)
        tap(paddle.Tensor, "_share_buffer_to", lambda _, tensor: tensor)
        tap(paddle, "assign", lambda x, output=None: output)

    def _writing(self, address: int | None) -> None:
        for optimizer in [each for each, addresses in self._addresses.items() if address in addresses]:
            del self._addresses[optimizer]
            self._left[optimizer] = *self._journal.here(), self._sketches(optimizer)

    def _sketches(self, optimizer: Any) -> Sketches:
        with self._journal.clock.paused():
            held = self._holdings.values(self._inventory.trained(optimizer))
            return {key.name: sketch(array) for key, array in held.arrays.items()}

    def before(self, optimizer: Any) -> None:
        if left := self._left.pop(optimizer, None):
            step, line, then = left
            now = self._sketches(optimizer)
            changed = sum(math.dist(old, now.get(name, old)) > SWAPPED_BACK * old[0] for name, old in then.items())
            fact = Overwrite(step, line, self.updates[optimizer], changed / max(len(then), 1))
            self._journal.add(self._journal.conduct.overwrites, fact)

    def after(self, optimizer: Any) -> None:
        self.updates[optimizer] = self.updates.get(optimizer, 0) + 1
        self._addresses[optimizer] = set(filter(None, map(_address, self._inventory.trained(optimizer).values())))


def _address(tensor: Any) -> int | None:
    if not (isinstance(tensor, paddle.Tensor) and tensor._is_initialized() and (tensor.is_dense() or tensor.is_dist())):
        return None
    return layers.own_part(tensor).data_ptr()
