"""Where Paddle is tapped. Each tap surrounds the original call, and leaves its arguments and its result alone."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.auto_parallel.api import _ShardOptimizer
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import (
    dygraph_sharding_optimizer,
    hybrid_parallel_optimizer,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import GroupShardedOptimizerStage2
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from suite.capture import layers
from suite.capture.holdings import Pairs
from suite.capture.inventory import Inventory, listed
from suite.patches import Patches

Scope = contextlib.AbstractContextManager[Any]
Around = Callable[..., Scope]
NOTHING = contextlib.nullcontext()
WRAPPERS = (
    hybrid_parallel_optimizer.HybridParallelOptimizer,
    dygraph_sharding_optimizer.DygraphShardingOptimizer,
    dygraph_sharding_optimizer.DygraphShardingOptimizerV2,
    GroupShardedOptimizerStage2,
    MixPrecisionOptimizer,
    _ShardOptimizer,
)
"""Optimizers that exchange gradients, have the one inside them update, and pass on the new weights."""


STOCK_STEPS = {f"paddle.optimizer.{name}" for name in ("optimizer", "adam", "adamw")}


class TapListener:
    """What the taps report to. Of calls within calls, it hears only the outermost."""

    def __init__(self) -> None:
        self.inventory = Inventory()

    def forward(self, layer: nn.Layer | None, inputs: Any) -> Scope:
        return NOTHING

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        """The next backward pass starts from this loss times the scaler's scale."""

    def backward(self, roots: Any, seeded: bool) -> Scope:
        """`seeded` if the roots come with gradients, as between the stages of a pipeline."""
        return NOTHING

    def update(self, optimizer: Any, scaler: Any) -> Scope:
        """All of an optimizer's step. `optimizer` is the one inside Paddle's wrappers, and `scaler` may be None."""
        return NOTHING

    def receive(self, optimizer: Any, pairs: Pairs) -> Scope:
        """Within `update`: the gradients are exchanged and unscaled, and the optimizer is about to clip them."""
        return NOTHING

    def clipped(self, optimizer: Any, pairs: Pairs) -> None:
        """Within `receive`: any clipping is done."""


class Hooks:
    """Patches that listen only in the thread that made them."""

    def __init__(self) -> None:
        self._owner = [threading.get_ident()]
        os.register_at_fork(after_in_child=self._owner.clear)  # to ask for the process's id would slow every tap

    @property
    def listening(self) -> bool:
        """Not in a data loader's workers, and not while a function is traced into a program."""
        return self.in_own_thread and paddle.in_dynamic_mode()

    @property
    def in_own_thread(self) -> bool:
        return threading.get_ident() in self._owner


class Taps(Hooks):
    def __init__(self) -> None:
        super().__init__()
        self.patches = Patches("capture")
        self._inside: set[str] = set()
        self._tapped: set[tuple[Any, str, str]] = set()

    def beside(self) -> Taps:
        """More taps on the same events, which can be lifted while these stay."""
        other = copy.copy(self)
        other.patches = Patches("capture")
        return other

    @property
    def listening(self) -> bool:
        return not self.patches.lifted and threading.get_ident() in self._owner and paddle.in_dynamic_mode()

    def is_in(self, *events: str) -> bool:
        return not self._inside.isdisjoint(events)

    @contextlib.contextmanager
    def inside(self, event: str) -> Iterator[None]:
        self._inside.add(event)
        try:
            yield
        finally:
            self._inside.discard(event)

    def surround(self, owner: Any, name: str, event: str, around: Around, unless_in: tuple[str, ...] = ()) -> None:
        """Layers call layers, and optimizers wrap optimizers, so a call within the same event is let through."""
        if (owner, name, event) in self._tapped:
            return
        self._tapped.add((owner, name, event))
        blockers = {event, *unless_in}

        def tapped(*arguments: Any, **options: Any) -> Any:
            original = tapped.__wrapped__  # type: ignore[attr-defined]
            if not self._inside.isdisjoint(blockers) or not self.listening:
                return original(*arguments, **options)
            self._inside.add(event)  # as `inside` does, which would be felt at each step of a long run
            try:
                with around(*arguments, **options):
                    return original(*arguments, **options)
            finally:
                self._inside.discard(event)

        self.patches.wrap(owner, name, tapped)

    def precede(self, owner: Any, name: str, notice: Callable[..., None]) -> None:
        def around(*arguments: Any, **options: Any) -> Scope:
            notice(*arguments, **options)
            return NOTHING

        self.surround(owner, name, f"before {name}", around)


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, WRAPPERS):
        optimizer = vars(optimizer).get("_inner_opt") or optimizer._optim
    return optimizer


def install(listener: TapListener) -> Taps:
    taps = Taps()

    @taps.patches.around(nn.Layer, "__init__")
    @taps.patches.around(nn.Layer, "__setstate__")  # a deep copy, such as a weight average, is never constructed
    def _(construct: Any, layer: nn.Layer, /, *arguments: Any, **options: Any) -> None:
        construct(layer, *arguments, **options)
        listener.inventory.add_layer(layer)

    def forward(layer: nn.Layer, /, *arguments: Any, **options: Any) -> Scope:
        return listener.forward(layer, [arguments, options])

    def backward(tensors: Any, seed: Any = None, *rest: Any, **options: Any) -> Scope:
        seeds = seed, options.get("grad_tensor"), options.get("grad_tensors")
        return listener.backward(tensors, any(each is not None for each in seeds))

    taps.surround(nn.Layer, "__call__", "forward", forward, unless_in=("backward", "update"))
    for owner in paddle.Tensor, paddle.autograd:
        taps.surround(owner, "backward", "backward", backward)
    taps.precede(paddle.amp.AmpScaler, "scale", lambda scaler, var: listener.scaled(scaler, var))
    _tap_optimizers(taps, listener)
    return taps


def _tap_optimizers(taps: Taps, listener: TapListener) -> None:
    def update(optimizer: Any, *arguments: Any, **options: Any) -> Scope:
        return listener.update(unwrapped(optimizer), None)

    def scaled_update(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Scope:
        return listener.update(unwrapped(optimizer), scaler)

    def apply(optimizer: Any, loss: Any, startup_program: Any, params_grads: Any, *rest: Any, **options: Any) -> Scope:
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        return listener.receive(unwrapped(optimizer), pairs)

    def own_step(optimizer: Any, *arguments: Any, **options: Any) -> Scope:
        trained = [each for each in listed(optimizer) if layers.is_trained(each)]
        return listener.receive(optimizer, [(each, layers.gradient_of(each)) for each in trained])

    def regularise(optimizer: Any, parameters_and_grads: Pairs, *rest: Any, **options: Any) -> None:
        listener.clipped(optimizer, parameters_and_grads)

    @contextlib.contextmanager
    def constructed(optimizer: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        yield
        listener.inventory.add_optimizer(optimizer, (arguments, options))

    def new(kind: Any, *arguments: Any, **options: Any) -> Any:
        if not issubclass(kind, WRAPPERS):
            taps.surround(kind, "__init__", f"constructing {id(kind)}", constructed)
            if kind.step.__module__ not in STOCK_STEPS:  # it need not go through `_apply_optimize`
                taps.surround(kind, "step", "receive", own_step)
            for name in "step", "minimize":
                taps.surround(kind, name, "update", update)
        return object.__new__(kind)

    # AdamW does not call its base's constructor, and a script's own subclass need not call its base's step.
    taps.patches.set(paddle.optimizer.Optimizer, "__new__", staticmethod(new))
    taps.surround(paddle.optimizer.Optimizer, "_apply_optimize", "receive", apply)
    taps.precede(paddle.optimizer.Optimizer, "append_regularization_ops", regularise)
    for kind in WRAPPERS:
        for name in filter(vars(kind).__contains__, ["step", "minimize", "_step"]):
            taps.surround(kind, name, "update", update)
    if issubclass(_ShardOptimizer, paddle.optimizer.Optimizer):  # it inherits its step
        taps.surround(_ShardOptimizer, "step", "update", update)
    taps.surround(paddle.amp.GradScaler, "step", "update", scaled_update)
    taps.surround(paddle.amp.AmpScaler, "minimize", "update", scaled_update)
