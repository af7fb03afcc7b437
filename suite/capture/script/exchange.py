"""A rank's gradients on either side of the exchange."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import paddle

from suite.capture import layers
from suite.capture.clock import Clock
from suite.capture.inventory import Inventory
from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors, equal
from suite.trace.kinds import Key, Kind


class Exchange:
    """DataParallel exchanges inside `backward`, so what a script does to gradients after that is its own affair.

    A script that exchanges by hand has until it unscales, clips or updates.
    """

    def __init__(self, inventory: Inventory, clock: Clock) -> None:
        self._inventory, self._clock = inventory, clock
        self._own: Named = {}
        self._reduced: Named = {}
        self.taken: set[str] = set()
        """The weights whose update in this step has begun."""
        self._clipped_early = self._exchanged_after_clipping = False
        self._synchronising: dict[int, bool] = {}
        """By wrapper, whether its last forward pass in this step was outside `no_sync`."""

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        trained = comparable(self._inventory.trained())
        with self._clock.paused():
            earlier, fresh = layers.gradients(trained), dict[str, Array]()

        def arrived(name: str, gradient: paddle.Tensor | None) -> None:
            if gradient is None:  # a kernel may leave one out, as batch norm's does for a scale that has no shift
                return
            with self._clock.paused():
                array = layers.dense(gradient, trained[name].shape)
                fresh[name] = spill.kept(fresh.get(name, earlier.get(name, 0)) + array)

        # Registered last, these run after the script's own hooks and before the reducer.
        handles = [parameter.register_hook(functools.partial(arrived, name)) for name, parameter in trained.items()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        with self._clock.paused():
            self._record(earlier, fresh, layers.gradients(trained))

    def _record(self, earlier: Named, fresh: Named, after: Named) -> None:
        own = {name: np.zeros_like(after[name]) for name in after.keys() - fresh.keys() - earlier.keys()}
        own |= earlier | fresh
        moved = {name for name in after if not equal(own[name], after[name])}
        for name in moved | (fresh.keys() & after.keys()):
            self._own[name] = own[name]
            self._reduced.pop(name, None)
            if moved:
                self._reduced[name] = after[name]

    def by_hand(self, tensor: paddle.Tensor) -> None:
        self._exchanged_after_clipping |= self._clipped_early and tensor.size > 1  # not a loss that is logged
        for name, parameter in self._inventory.trained().items() if self._reduced else ():
            gradient = parameter.grad
            if gradient is not None and gradient.is_dense() and gradient._is_shared_buffer_with(tensor):
                self._reduced.pop(name, None)

    def clipping(self) -> None:
        self._clipped_early |= bool(self._own) and not self._reduced
        self.settle()

    def settle(self) -> None:
        """The exchange is over, however it was made."""
        if pending := self._own.keys() - self._reduced.keys():
            with self._clock.paused():
                self._reduced |= layers.gradients({n: p for n, p in self._inventory.trained().items() if n in pending})

    def take(self, named: layers.Parameters, given: Named) -> Tensors:
        """For an update of `named` that is given these gradients. One that no backward pass touched is its own."""
        self.taken |= named.keys()
        own = {name: self._own.pop(name, given.get(name)) for name in comparable(named)}
        reduced = {name: self._reduced.pop(name, given.get(name)) for name in own}
        sides = {Kind.OWN_GRADIENT: own, Kind.REDUCED_GRADIENT: reduced}
        return {Key(kind, name): g for kind, side in sides.items() for name, g in side.items() if g is not None}

    def passed_through(self, wrapper: paddle.DataParallel) -> None:
        if paddle.is_grad_enabled():
            self._synchronising[id(wrapper)] = wrapper.grad_need_sync

    @property
    def is_synchronising(self) -> bool:
        """Whether the next backward pass will exchange, as far as `no_sync` tells."""
        return all(self._synchronising.values())

    def mistake(self, named: layers.Parameters) -> str | None:
        """Why DataParallel would leave some of these gradients out. A script may still exchange them by hand."""
        if self._exchanged_after_clipping:
            return "The script clips each rank's own gradients before it exchanges them: exchange first, then clip."
        wrappers = self._inventory.layers(paddle.DataParallel)
        if not wrappers:
            return "The script never wraps its model in paddle.DataParallel or fleet.distributed_model."
        wrapper_of = {id(parameter): id(wrapper) for wrapper in wrappers for parameter in wrapper.parameters()}
        for name, parameter in named.items():
            if id(parameter) not in wrapper_of:
                return f"The script trains {name}, which is outside every DataParallel."
            synchronising = self._synchronising.get(wrapper_of[id(parameter)])
            if synchronising is None:
                return "The forward pass bypasses the wrapper: call what DataParallel returned, not the layer inside."
            if not synchronising:
                return "The last forward pass before the update ran under no_sync, so DataParallel exchanged nothing."
        return None

    def next_step(self) -> None:
        self._synchronising.clear()
        self.taken.clear()
        self._clipped_early = self._exchanged_after_clipping = False


def comparable(named: layers.Parameters) -> layers.Parameters:
    """A sum in half precision depends too much on its order, and a weight marked `no_sync` is its rank's alone."""
    wide = {name: each for name, each in named.items() if each.dtype in (paddle.float32, paddle.float64)}
    return {name: each for name, each in wide.items() if not getattr(each, "no_sync", False)}
