"""Where Paddle is tapped. Each tap surrounds the original call, and leaves its arguments and its result alone."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import paddle
import paddle.distributed as dist
from paddle import nn

if TYPE_CHECKING:
    from suite.adapters.script.observer import Observer

Around = Callable[..., contextlib.AbstractContextManager[Any]]


class Taps:
    def __init__(self) -> None:
        self._owner = os.getpid(), threading.get_ident()
        self._inside: set[Around] = set()

    def _watching(self) -> bool:
        """Not in a data loader's workers, and not while a function is traced into a program."""
        return (os.getpid(), threading.get_ident()) == self._owner and paddle.in_dynamic_mode()

    def surround(self, owner: Any, name: str, around: Around, unless_in: tuple[Around, ...] = ()) -> None:
        """Only the outermost call is seen: layers call layers, and optimizers wrap optimizers."""
        original, blockers = getattr(owner, name), {around, *unless_in}
        if getattr(original, "tapped", None) is self:
            return

        @functools.wraps(original)
        def tapped(*arguments: Any, **options: Any) -> Any:
            if not self._inside.isdisjoint(blockers) or not self._watching():
                return original(*arguments, **options)
            self._inside.add(around)
            try:
                with around(*arguments, **options):
                    return original(*arguments, **options)
            finally:
                self._inside.remove(around)

        tapped.tapped = self  # type: ignore[attr-defined]
        setattr(owner, name, tapped)

    def precede(self, owner: Any, name: str, notice: Callable[..., None]) -> None:
        def around(*arguments: Any, **options: Any) -> contextlib.AbstractContextManager[None]:
            notice(*arguments, **options)
            return contextlib.nullcontext()

        self.surround(owner, name, around)


def install(observer: Observer) -> None:
    taps, inventory, exchange = Taps(), observer.inventory, observer.exchange

    def new_optimizer(kind: type, *arguments: Any, **options: Any) -> Any:
        optimizer: Any = object.__new__(kind)
        inventory.add_optimizer(optimizer, (arguments, options))
        for name in "step", "minimize":
            taps.surround(kind, name, observer.update)
        return optimizer

    # AdamW does not call its base's constructor, and a script's own subclass need not call its base's step.
    paddle.optimizer.Optimizer.__new__ = staticmethod(new_optimizer)
    taps.precede(nn.Layer, "__init__", lambda layer, *_, **__: inventory.add_layer(layer))
    taps.surround(nn.Layer, "__call__", observer.forward, unless_in=(observer.backward, observer.update))
    taps.precede(paddle.DataParallel, "forward", lambda wrapper, *_, **__: exchange.passed_through(wrapper))
    for owner in paddle.Tensor, paddle.autograd:
        taps.surround(owner, "backward", observer.backward)
    taps.precede(paddle.amp.AmpScaler, "scale", lambda scaler, var: observer.scaled(var))
    taps.precede(dist, "all_reduce", lambda tensor, *_, **__: exchange.reduced_by_hand(tensor))
    for owner, name in (
        (paddle.amp.AmpScaler, "_unscale"),
        (nn.utils, "clip_grad_norm_"),
        (nn.utils, "clip_grad_value_"),
    ):
        taps.precede(owner, name, lambda *_, **__: exchange.settle())
    dist.spawn = lambda func, args=(), *_, **__: func(*args)  # the ranks that it would start are running
