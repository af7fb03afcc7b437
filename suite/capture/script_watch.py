"""Cuts a running script into steps. It cannot be asked where they begin and end, so that is read off its calls."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.capture import groups, layers, recipes, taps
from suite.capture.exchange import Exchange, comparable
from suite.capture.holdings import Pairs
from suite.capture.inventory import is_wrapper
from suite.capture.reporter import Reporter
from suite.capture.watch import Watch
from suite.errors import UnsupportedError
from suite.record import Effect, Note
from suite.trace import nests
from suite.trace.arrays import Array, digest
from suite.trace.kinds import Kind
from suite.trace.scripts import ScriptStep
from suite.trace.steps import Local


def arrays(nest: Any) -> Iterator[Array]:
    for leaf in nests.leaves(nest):
        if isinstance(leaf, paddle.Tensor) and leaf.is_dense() and leaf._is_initialized():
            yield layers.array(leaf)
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            yield leaf


class ScriptWatch(Watch):
    """A step ends once every trained weight has been updated, or else at the first forward pass after an update.

    The next begins at once, so that its time includes loading its data.
    """

    def __init__(self, reporter: Reporter, enough: Callable[[], None]) -> None:
        """`enough` stops the script, and is called whenever it goes on after its last step."""
        super().__init__(reporter)
        self.taken = 0
        self.exchange = Exchange(self.inventory, self.clock)
        self._enough, self._begun, self._last_inputs = enough, False, ""
        self._unscaled: paddle.Tensor | None = None
        self._optimizers: dict[int, str] = {}
        self._next_step()

    def _next_step(self) -> None:
        self.script = self.result.script = ScriptStep()
        self._inputs: list[str] = []
        self._losses: list[float] = []
        self._updated: set[str] = set()
        self.exchange.next_step()

    def install(self) -> taps.Taps:
        installed, exchange = super().install(), self.exchange
        installed.precede(paddle.DataParallel, "forward", lambda wrapper, *_, **__: exchange.passed_through(wrapper))
        installed.precede(paddle.distributed, "all_reduce", lambda tensor, *_, **__: exchange.reduced_by_hand(tensor))
        installed.precede(paddle.amp.AmpScaler, "_unscale", lambda *_, **__: exchange.settle())
        for name in "clip_grad_norm_", "clip_grad_value_":
            installed.precede(nn.utils, name, lambda *_, **__: exchange.clipping())
        return installed

    @property
    def replicates_whole(self) -> bool:
        """Whether every rank holds and updates the whole model, with gradients that it exchanges in plain sight."""
        wrappers = [each for each in self.inventory.layers() if is_wrapper(each)]
        plain = all(isinstance(each, paddle.DataParallel) for each in wrappers)
        return plain and groups.mesh().axes.keys() <= {"dp"}

    @contextlib.contextmanager
    def forward(self, layer: nn.Layer | None, inputs: Any) -> Iterator[None]:
        if self.taken == len(self.reporter.steps):
            self._enough()
        if paddle.is_grad_enabled():
            self.close_if_updated()
            if self.verifying:
                with self.clock.paused():
                    self._inputs += [digest(*given)] if (given := list(arrays(inputs))) else []
        with super().forward(layer, inputs):
            yield

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        self._unscaled = loss
        super().scaled(scaler, loss)

    @contextlib.contextmanager
    def backward(self, roots: Any, seeded: bool) -> Iterator[None]:
        self._open()
        roots, self._unscaled = roots if self._unscaled is None else self._unscaled, None
        with contextlib.ExitStack() as stack:
            if self.verifying and self.replicates_whole:
                stack.enter_context(self.exchange.backward())
            if self.verifying and not (seeded and groups.mesh()["pp"] > 1):
                with self.clock.paused():
                    self._losses += [float(array.sum(dtype=np.float64)) for array in arrays(roots)]
            with super().backward(roots, seeded):
                yield

    @contextlib.contextmanager
    def update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        self._open()
        named = self.inventory.trained(optimizer)
        if self._updated & named.keys():
            self.close_if_updated()
        self._hold(optimizer, named, old=True)
        with super().update(optimizer, scaler):
            yield
        self._hold(optimizer, named, old=False)
        self._updated |= named.keys()
        if self._updated >= self.inventory.trained().keys():
            self.close_if_updated()

    def _hold(self, optimizer: Any, named: layers.Parameters, old: bool) -> None:
        """On either side of the update, since a script may change weights between its updates."""
        if self.verifying:
            with self.clock.paused():
                self.result.tensors |= self.holdings.values(named, old) | self.holdings.state(optimizer, old)

    def rate_name(self, optimizer: Any) -> str | None:
        if not hasattr(optimizer, "_learning_rate"):
            return None
        return self._optimizers.setdefault(id(optimizer), f"optimizer {len(self._optimizers)}")

    @contextlib.contextmanager
    def receive(self, optimizer: Any, pairs: Pairs) -> Iterator[None]:
        with super().receive(optimizer, pairs):
            if self.verifying:
                with self.clock.paused():
                    self._account(optimizer, self.inventory.trained(optimizer))
            yield

    def _account(self, optimizer: Any, named: layers.Parameters) -> None:
        """What lets the exchange and the update be repeated without the script."""
        if not self.replicates_whole:
            why = "the ranks do not each hold and update the whole model"
            self.reporter.note(Note(Effect.SKIPS, why, ("reduction", "update")))
            return
        if named.keys() <= self.exchange.taken:  # an optimizer receives its groups one by one
            return
        gradients = layers.gradients(named)
        self.result.tensors |= Local(self.exchange.take(named, gradients))
        if gradients and not comparable(named):
            self.reporter.note(Note(Effect.SKIPS, "the weights are in half precision", ("reduction",)))
        try:
            recipe = recipes.write(optimizer, self.inventory.optimizers[optimizer].arguments, named)
            self.script.recipes.append(copy.deepcopy(recipe))
        except UnsupportedError as error:
            self.reporter.note(Note(Effect.SKIPS, str(error), ("update",)))
        if mistake := self.exchange.mistake({name: named[name] for name in gradients}):
            self.reporter.note(Note(Effect.EXPLAINS, mistake, ("reduction", "replicas")))

    def _open(self) -> None:
        """Step 0 waits for a backward pass, as a script may try its network out before it wraps it."""
        if self.taken == len(self.reporter.steps):
            self._enough()
        if not self._begun:
            self._begun = True
            synchronised = [p for norm in self.inventory.layers(nn.SyncBatchNorm) for p in norm.parameters()]
            self.inventory.trained()
            self.reporter.shared_buffers = set(filter(None, map(self.inventory.name_of, synchronised)))
            self.begin(self.taken)

    def close_if_updated(self) -> None:
        if not self._updated:
            return
        result, tensors = self.result, self.result.tensors.arrays
        # A script that calls no layer shows its data only through its gradients.
        own = [array for key, array in tensors.items() if key.kind is Kind.OWN_GRADIENT]
        if self._inputs or self._losses:
            self._last_inputs = digest(np.array(self._inputs)) if self._inputs else digest(*own)
        result.loss, result.inputs = sum(self._losses) if self._losses else None, self._last_inputs
        if result.overflow:
            self.script.recipes.clear()
            for key in [key for key in tensors if key.kind in (Kind.OWN_GRADIENT, Kind.REDUCED_GRADIENT)]:
                del tensors[key]
        self.end()
        self._next_step()
        self.taken, self._begun = self.taken + 1, False
        self._open()
