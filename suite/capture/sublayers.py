"""A tap on every sublayer, for the steps that a red case repeats. Ranks and references install the same one."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import nn

from suite.capture.inventory import Inventory
from suite.capture.lines import Lines
from suite.capture.recording import CONSTRUCTED, Names, Recorder
from suite.case import Tree
from suite.patches import Patches
from suite.trace.mesh import Position


class SublayerTap:
    """Made before the model is, so that it sees where layers are constructed. With no steps, it does nothing."""

    def __init__(
        self, steps: tuple[int, ...], tree: Tree, send: Callable[[Any], None], inventory: Inventory | None = None
    ) -> None:
        """With an inventory, calls count once it has an optimizer: a script may first try its network out."""
        self._steps, self.send, self._inventory = steps, send, inventory
        self._recorder: Recorder | None = None
        self._taken: set[tuple[int, int]] = set()
        self._owner = os.getpid(), threading.get_ident()
        if steps:
            self._lines = Lines(tree)
            self._install(Patches("watching sublayers"))

    def start(self, step: int) -> None:
        self._recorder = Recorder(self._lines, self.send, step) if step in self._steps else None

    def finish(self, names: Callable[[], Names], position: Position, loss_scale: float) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            self.send(recorder.finish(names(), position, loss_scale))

    @contextlib.contextmanager
    def watching(self, step: int, network: nn.Layer, shard: int, loss_scale: float) -> Iterator[None]:
        """For a reference, which may take a step again from nudged weights. Only the first time is recorded."""
        if (step, shard) not in self._taken:
            self._taken.add((step, shard))
            self.start(step)
        yield
        self.finish(lambda: [("", network)], Position(shard), loss_scale)

    def _listening(self) -> Recorder | None:
        """Not in a data loader's workers, and not while a function is traced into a program."""
        here = (os.getpid(), threading.get_ident()) == self._owner and paddle.in_dynamic_mode()
        return self._recorder if here and (self._inventory is None or self._inventory.optimizers) else None

    def _install(self, patches: Patches) -> None:
        @patches.around(nn.Layer, "__init__")
        def _(construct: Any, layer: nn.Layer, /, *arguments: Any, **options: Any) -> None:
            construct(layer, *arguments, **options)
            vars(layer)[CONSTRUCTED] = self._lines.caller(skip=layer)  # on the layer, so that its copies have it too

        @patches.around(nn.Layer, "__call__")
        def _(call: Any, layer: nn.Layer, /, *arguments: Any, **options: Any) -> Any:
            if (recorder := self._listening()) is None:
                return call(layer, *arguments, **options)
            views: dict[int, paddle.Tensor] = {}
            arguments = tuple(_own_view(each, views) for each in arguments)
            options = {key: _own_view(each, views) for key, each in options.items()}
            return recorder.call(layer, [arguments, options], lambda: call(layer, *arguments, **options))

        for owner in paddle.Tensor, paddle.autograd:

            @patches.around(owner, "backward")
            def _(backward: Any, /, *arguments: Any, **options: Any) -> Any:
                with self._backward():
                    return backward(*arguments, **options)

    @contextlib.contextmanager
    def _backward(self) -> Iterator[None]:
        recorder = self._listening()
        with recorder.backward() if recorder else contextlib.nullcontext():
            yield


def _own_view(given: Any, views: dict[int, paddle.Tensor]) -> Any:
    """A tensor's gradient is the sum over all that use it. That of a view is what this one call gives back."""
    if type(given) is not paddle.Tensor or given.stop_gradient or not paddle.is_grad_enabled() or given.is_sparse():
        return given
    if id(given) not in views:
        with paddle.amp.auto_cast(enable=False):
            views[id(given)] = paddle._C_ops.reshape(given, given.shape)  # `reshape` would return it as it is
    return views[id(given)]
