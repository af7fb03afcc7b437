"""The eager step that most strategies share."""

from __future__ import annotations

import contextlib
import functools
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet

from suite.errors import UnsupportedError
from suite.record import Promise
from suite.training import layers, optimizer, precision
from suite.training.loop import Loop
from suite.training.problem import Batch, mean_loss
from suite.training.strategy import Outcome, Strategy
from suite.training.tensors import LEARNING_RATE, Named, Tensors, keyed

INITIAL_LOSS_SCALE = 2.0**15


@dataclass
class Eager(Strategy):
    """A subclass overrides `distribute`, and is left with these attributes to set or keep."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.network: nn.Layer = None
        self.model: nn.Layer = None
        """The network as Paddle wrapped it."""
        self.named: layers.Parameters = {}
        self.inner: Any = None
        """The optimizer that holds the state."""
        self.optimizer: Any = None
        self.scaler: Any = None

    def promise(self) -> Promise:
        if self.case.precision in precision.MIXED and self.case.device != "gpu":
            raise UnsupportedError(f"Autocast does nothing on CPU, so {self.case.precision} would pass untested.")
        network, _ = self.problem.seeded()
        if self.case.recompute and not self._recomputed(network):
            raise UnsupportedError("The model has no stage to recompute: each has buffers, or no weights.")
        # Paddle restores the generator for a recomputed pass only on GPU.
        return Promise(dropout=not self.case.recompute or self.case.device == "gpu")

    def start(self, loop: Loop) -> None:
        self.network, self.inner = self.problem.seeded()
        self.model, self.optimizer, self.named = self.network, self.inner, layers.parameters(self.network)
        if self.case.precision in precision.MIXED:
            self.scaler = paddle.amp.GradScaler(init_loss_scaling=INITIAL_LOSS_SCALE, decr_every_n_nan_or_inf=1)
        for layer in self._recomputed(self.network) if self.case.recompute else []:
            options = {"use_reentrant": False, "preserve_rng_state": self.case.device == "gpu"}
            layer.forward = functools.partial(fleet.utils.recompute, layer.forward, **options)
        self.distribute(loop)

    def distribute(self, loop: Loop) -> None:
        """Hand the network and optimizer to Paddle's machinery."""

    def _recomputed(self, network: nn.Layer) -> list[nn.Layer]:
        """A stage with buffers is left out: its second pass would move batch norm's statistics twice."""
        stages = layers.stages(network, self.case.plan)
        return [s for s in stages if {layers.kind(p) for p in layers.parameters(s).values()} == {"weight"}]

    def start_apart(self, distance: int, names: list[str] | None = None) -> None:
        if distance:
            chosen = {name: self.named[name] for name in (self.named if names is None else names)}
            weights = {key.name: array for key, array in layers.values(chosen).items() if key.kind == "weight"}
            layers.assign(self.named, self.apart(weights, distance))

    def step(self, batches: list[Batch], loop: Loop) -> Outcome:
        losses = [self.accumulate(batch, batch is batches[-1], loop) for batch in batches]
        outcome = self.update(loop)
        outcome.loss = mean_loss([loss.item() for loss in losses], batches)
        return outcome

    def accumulate(self, batch: Batch, last: bool, loop: Loop) -> paddle.Tensor:
        """Forward and backward for one micro-batch."""
        if loop.verifying:
            self.problem.reseed(batch)
        with contextlib.nullcontext() if last else self.no_exchange():
            with loop.clock.phase("forward"):
                loss = self.problem.loss(self.model, self.optimizer, batch)
            with loop.clock.phase("backward"):
                weighted = loss if batch.scale == 1 else loss * batch.scale
                (self.scaler.scale(weighted) if self.scaler else weighted).backward()
        return loss

    def no_exchange(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps a backward pass from reducing gradients."""
        return contextlib.nullcontext()

    def update(self, loop: Loop) -> Outcome:
        outcome = Outcome(None, {LEARNING_RATE: np.array(optimizer.learning_rate(self.inner))})
        with loop.clock.phase("update"):
            if self.scaler:
                outcome.loss_scale = self.scaler._scale.item()
                self.scaler.unscale_(self.optimizer)
                outcome.overflow = bool(self.scaler._found_inf)
            if loop.verifying:
                with loop.clock.paused():
                    outcome.description = layers.sparse_gradients(self.named)
            with self.capture(loop) if loop.verifying else contextlib.nullcontext({}) as gradients:
                if self.scaler:
                    self.scaler.step(self.optimizer)
                    self.scaler.update()
                else:
                    self.optimizer.step()
            self.optimizer.clear_grad()
            optimizer.advance(self.inner)
        outcome.tensors |= keyed("gradient", gradients)
        return outcome

    def capture(self, loop: Loop) -> contextlib.AbstractContextManager[Named]:
        """Surrounds the optimizer's step, and gives the exchanged gradients."""
        with loop.clock.paused():
            return contextlib.nullcontext(layers.gradients(self.named))

    def tensors(self) -> Tensors:
        return layers.values(self.named) | layers.state(self.inner, self.named)

    def checkpoint(self) -> bytes:
        saved = io.BytesIO()
        scaler = self.scaler.state_dict() if self.scaler else {}
        paddle.save(
            {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "scaler": scaler}, saved
        )
        return saved.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        saved = paddle.load(io.BytesIO(checkpoint))
        self.model.set_state_dict(saved["model"])
        self.optimizer.set_state_dict(saved["optimizer"])
        if self.scaler:
            self.scaler.load_state_dict(saved["scaler"])
