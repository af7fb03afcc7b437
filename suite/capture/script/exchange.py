"""A rank's gradients on either side of the exchange."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Set

import numpy as np
import paddle

from suite.capture import borrowing, layers
from suite.capture.clock import Clock
from suite.capture.deposits import Examiner, are_equal
from suite.capture.inventory import Inventory
from suite.trace import spill
from suite.trace.arrays import Array
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Examined, Local

Kept = dict[str, Array | Examined]
"""Gradients by name. Of a large one, only a digest and a sketch."""


class Exchange:
    """DataParallel exchanges inside `backward`, so what a script does to gradients after that is its own affair.

    A script that exchanges by hand has until it unscales, clips or updates.
    """

    def __init__(self, inventory: Inventory, clock: Clock, examine: Examiner) -> None:
        self._inventory, self._clock, self._examine = inventory, clock, examine
        self._own: Kept = {}
        self._reduced: Kept = {}
        self._zeros: dict[tuple[tuple[int, ...], str], Array | Examined] = {}
        self.taken: set[str] = set()
        """The weights whose update in this step has begun."""
        self._clipped_early = self._exchanged_after_clipping = False
        self._synchronising: dict[int, bool] = {}
        """By wrapper, whether its last forward pass in this step was outside `no_sync`."""

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        trained = comparable(self._inventory.trained())
        with self._clock.paused():
            earlier, fresh = self._read(trained), Kept()

        def arrived(name: str, gradient: paddle.Tensor | None) -> None:
            if gradient is None:  # a kernel may leave one out, as batch norm's does for a scale that has no shift
                return
            with self._clock.paused(), borrowing.singly():
                array, held = layers.dense(gradient, trained[name].shape), trained[name].grad
                fresh[name] = self._kept((0 if held is None else layers.dense(held, trained[name].shape)) + array)

        # Registered last, these run after the script's own hooks and before the reducer.
        handles = [parameter.register_hook(functools.partial(arrived, name)) for name, parameter in trained.items()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        with self._clock.paused():
            self._record(trained, earlier | fresh, fresh.keys())

    def _read(self, named: layers.Parameters) -> Kept:
        with borrowing.singly():
            return {name: self._kept(array) for name, array in layers.each_gradient(named)}

    def _kept(self, array: Array) -> Array | Examined:
        """Most that a pass finds have just been cleared."""
        if spill.is_large(array) and not array.flat[0] and not array.view(f"u{array.itemsize}").max():
            return self._zero(array.shape, array.dtype.name)
        return self._examine.sketched(array)

    def _zero(self, shape: tuple[int, ...], dtype: str) -> Array | Examined:
        if (shape, dtype) not in self._zeros:
            self._zeros[shape, dtype] = self._examine.sketched(np.zeros(shape, dtype))
        return self._zeros[shape, dtype]

    def _record(self, trained: layers.Parameters, own: Kept, fresh: Set[str]) -> None:
        after = self._read(trained)
        for name in after.keys() - own.keys():
            own[name] = self._zero(tuple(trained[name].shape), layers.dtype_name(trained[name]))
        moved = {name for name in after if not are_equal(own[name], after[name])}
        for name in moved | (fresh & after.keys()):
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
                self._reduced |= self._read({n: p for n, p in self._inventory.trained().items() if n in pending})

    def take(self, named: layers.Parameters) -> Local:
        """As the update of `named` begins. A gradient that no backward pass touched is its own."""
        self.taken |= named.keys()
        wide, sides = comparable(named), {Kind.OWN_GRADIENT: self._own, Kind.REDUCED_GRADIENT: self._reduced}
        given = self._read({name: each for name, each in wide.items() if name not in self._reduced})
        found = {Key(kind, name): side.pop(name, given.get(name)) for kind, side in sides.items() for name in wide}
        return Local({key: each for key, each in found.items() if each is not None})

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
