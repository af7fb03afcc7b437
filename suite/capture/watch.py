"""Gathers what the taps see of an eager program into steps. Every eager program is watched through this class."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.capture import collectives, groups, in_flight, layers, sharding_faults, taps
from suite.capture.draws import DrawRecorder
from suite.capture.excerpts import Excerpter
from suite.capture.holdings import Holdings, Pairs
from suite.capture.operators import OperatorTap
from suite.capture.reporter import Reporter, StepResult
from suite.capture.sublayers import SublayerTap
from suite.devices.virtual import streams
from suite.schema.record import Effect, Note
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Local


class Watch(taps.TapListener):
    """Whoever knows where a step begins and ends, a built-in loader or a script's watch, calls `begin` and `end`."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self.reporter, self.clock, self.verifying = reporter, reporter.clock, reporter.verifying
        self.holdings = Holdings(self.inventory)
        self.draws = DrawRecorder(reporter.note)
        self.sublayers = SublayerTap(reporter.task.watched, reporter.control.send, self.inventory)
        self.sublayers.start(reporter.steps[0])
        if (excerpt := reporter.task.excerpt) and excerpt[0] == reporter.rank:
            OperatorTap(self.sublayers, Excerpter(*excerpt[1:], reporter.control.send).notice)
        elif reporter.task.operators:
            OperatorTap(self.sublayers)
        self.result = StepResult()
        """Of the open step, so far."""
        self.collective = ""
        """The first that the model or its loss called by itself, with its file and line."""
        self._scoring = False
        self.lasting = self._detailed = taps.Taps()
        """The first are the taps that a long run keeps after its detailed steps."""
        streams.on_race(self._raced)

    def install(self, listener: taps.TapListener | None = None) -> taps.Taps:
        """`listener` hears the taps in this watch's place, and passes on what it will."""
        self.lasting = taps.install(listener or self)
        installed = self._detailed = self.lasting.beside()
        if self.verifying:
            collectives.watch(installed.patches, self._called)
        if self.reporter.task.reference and self.reporter.task.setup.reference.draws == "recorded":
            self.draws.install(installed.patches)
        return installed

    def begin(self, step: int) -> None:
        if not self.reporter.late:
            self.reporter.follow(groups.position(), self.held)
        self.reporter.begin(step)

    def end(self) -> None:
        result, self.result = self.result, StepResult()
        result.draws = self.draws.take()
        self.reporter.end(result)
        if self.reporter.late and self.verifying:
            self.verifying = False
            self._detailed.patches.lift()
        self.sublayers.finish(self.inventory.named_networks, self.reporter.position, result.loss_scale)
        self.sublayers.start(self.reporter.step + 1)

    def held(self) -> Local:
        held = self.holdings.values(self.inventory.tensors())
        for optimizer in self.inventory.optimizers:
            held |= self.holdings.state(optimizer)
        return held

    def _raced(self, how: str, address: int) -> None:
        for name, weight in self.inventory.tensors().items():
            for what, tensor in (name, weight), (f"the gradient of {name}", layers.gradient_of(weight)):
                if tensor is not None and address in in_flight.memory(tensor):
                    self.reporter.raced(f" on {what}: {how}", name)
        self.reporter.raced(f": {how}", None)

    def _called(self, collective: str) -> None:
        if self._scoring:
            self.collective = self.collective or collective

    @contextlib.contextmanager
    def forward(self, layer: nn.Layer | None, inputs: Any) -> Iterator[None]:
        self._scoring = paddle.is_grad_enabled()
        with self.clock.phase("forward" if self._scoring else "evaluation"):
            yield

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        self._read_scale(scaler)

    def _read_scale(self, scaler: Any) -> None:
        if self.verifying and scaler.is_enable():
            self.result.loss_scale = layers.array(scaler._scale).item()

    @contextlib.contextmanager
    def backward(self, roots: Any, seeded: bool) -> Iterator[None]:
        self._scoring = False
        for note in sharding_faults.before_backward(self.inventory) if self.reporter.step == 0 else ():
            self.reporter.note(note)
        with contextlib.ExitStack() as hooks:
            if self.reporter.profiling:
                with self.clock.paused():
                    self._time_gradients(hooks)
            with self.clock.phase("backward"):
                yield

    def _time_gradients(self, hooks: contextlib.ExitStack) -> None:
        """These fire before the reducer's hooks, and so tell a rank's own work from its wait for the others."""
        for parameter in self.inventory.trained().values() if self.inventory.layers(paddle.DataParallel) else ():
            hooks.callback(parameter.register_hook(lambda gradient: self.clock.gradient_ready()).remove)

    @contextlib.contextmanager
    def update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        self._read_rate(optimizer)
        if scaler is not None and self.result.loss_scale == 1:  # only a pipeline's last stage scales a loss
            self._read_scale(scaler)
        with self.clock.phase("update"):
            yield
        self._read_overflow(scaler)

    def _read_overflow(self, scaler: Any) -> None:
        if scaler is not None and scaler.is_enable():
            with streams.watching():
                self.result.overflow |= bool(scaler._cache_found_inf)

    @contextlib.contextmanager
    def receive(self, optimizer: Any, pairs: Pairs) -> Iterator[None]:
        if self.verifying:
            with self.clock.paused():
                self._read_rate(optimizer)
                self._read_gradients(pairs)
                for note in sharding_faults.before_update(optimizer, pairs):
                    self.reporter.note(note)
        yield

    def clipped(self, optimizer: Any, pairs: Pairs) -> None:
        if not self.verifying or optimizer._grad_clip is None:
            return
        if self.reporter.case.master_weights or any(g is not None and g.dtype in layers.HALF for _, g in pairs):
            with self.clock.paused():
                found = self.holdings.gradients(pairs)[0]
                for key, array in found.arrays.items():
                    if np.isfinite(array).all():  # else the step is skipped, or the weights show it
                        self.result.tensors.add(
                            Key(Kind.CLIPPED_GRADIENT, key.name), array, found.placements.get(key, ())
                        )

    def _read_rate(self, optimizer: Any) -> None:
        if self.reporter.verifying and (name := self.rate_name(optimizer)) is not None:
            self.result.tensors.add(Key(Kind.LEARNING_RATE, name), np.array(float(optimizer.get_lr())))

    def rate_name(self, optimizer: Any) -> str | None:
        """What tells this optimizer's learning rate from those of others, or None if it is not to be read."""
        return ""

    def _read_gradients(self, pairs: Pairs) -> None:
        with self.reporter.depositing() as deposits:
            gradients, strange = self.holdings.gradients(pairs, deposits)
        self.result.tensors |= gradients
        self.result.sparse |= layers.sparse_gradients({n: p for p, _ in pairs if (n := self.inventory.name_of(p))})
        if strange:
            why = f"the optimizer updates {strange[0]}, which shares memory with none of the model's weights"
            self.reporter.note(Note(Effect.UNVERIFIED, why, ("gradients", "update")))
