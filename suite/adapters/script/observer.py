"""Cuts a running script into steps, and reports each as a strategy would."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import paddle
import paddle.distributed as dist

from suite.adapters import files
from suite.adapters.script import hooks
from suite.adapters.script.exchange import Exchange, comparable
from suite.adapters.script.inventory import Inventory
from suite.errors import UnsupportedError
from suite.messages import Remark
from suite.record import Place, Promise
from suite.training import layers, recipes, seeding
from suite.training.loop import Loop
from suite.training.strategy import Outcome, Strategy
from suite.training.tensors import Array, Key, Tensors, digest, keyed

STRATEGIES = "data_parallel", "sync_batch_norm", "single"


class Enough(BaseException):
    """Ends the script. As with KeyboardInterrupt, its `except Exception` lets this through."""


@dataclass
class Pending:
    """What the open step has seen so far."""

    inputs: list[str] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    updated: set[str] = field(default_factory=set)
    tensors: Tensors = field(default_factory=dict)
    recipes: list[recipes.Recipe] = field(default_factory=list)


@dataclass
class Observer(Strategy):
    """A step ends once every trained weight has been updated, or else at the first forward pass after an update.

    The next begins at once, so that its time includes loading its data.
    """

    path: Path
    arguments: list[str]

    def promise(self) -> Promise:
        case = self.case
        if case.strategy.name not in STRATEGIES:
            raise UnsupportedError(f"A script distributes itself: choose a strategy from {', '.join(STRATEGIES)}.")
        if case.precision != "fp32" or case.accumulate > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("A script settles its own precision, accumulation, recomputation and loss.")
        shared = case.strategy.name == "sync_batch_norm"
        return Promise(reference="observed", shared_buffers=shared, shims=("sync_batch_norm",) if shared else ())

    def start(self, loop: Loop) -> None:
        self.place = Place(dp=dist.get_rank())
        self.inventory = Inventory()
        self.exchange = Exchange(self.inventory, loop.clock)
        self._loop, self._pending = loop, Pending()
        self._taken, self._begun, self._inputs = 0, False, ""
        self._unscaled: paddle.Tensor | None = None
        self._remark("resume", "a script keeps its own checkpoints")
        if self.case.world_size == 1:
            self._remark("reduction", "one rank exchanges nothing")
        hooks.install(self)

    def train(self, loop: Loop) -> None:
        # Apart, as the generators of a plain launch are. A script that wants them alike seeds them itself.
        seeding.seed_all(self.case.seed, self.place.dp)
        with contextlib.suppress(Enough):
            try:
                files.run_as_main(self.path, self.arguments)
            except SystemExit as leaving:
                if leaving.code:
                    if isinstance(leaving.code, str):
                        self._remark("cause of completion", leaving.code)
                    raise
            if self._pending.updated:
                self._close()
            if loop.verifying and self._taken < len(loop.steps):
                self._remark("cause of completion", self._shortfall())
                raise SystemExit(0)

    def _shortfall(self) -> str:
        if self._taken:
            return f"The script ended after {self._taken} of {self.case.steps} steps: lower steps, or train for longer."
        return "The script ended without taking a step: it never called step or minimize on an eager Paddle optimizer."

    @contextlib.contextmanager
    def forward(self, layer: paddle.nn.Layer, /, *arguments: Any, **options: Any) -> Iterator[None]:
        training = paddle.is_grad_enabled()
        if training and self._pending.updated:
            self._close()
        if training and self._loop.verifying:
            with self._loop.clock.paused():
                if arrays := list(_arrays([arguments, options])):
                    self._pending.inputs.append(digest(*arrays))
        with self._loop.clock.phase("forward" if training else "evaluation"):
            yield

    def scaled(self, loss: paddle.Tensor) -> None:
        self._unscaled = loss

    @contextlib.contextmanager
    def backward(self, tensors: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        self._open()
        loop, roots, self._unscaled = self._loop, tensors if self._unscaled is None else self._unscaled, None
        with contextlib.ExitStack() as stack:
            if loop.verifying:
                stack.enter_context(self.exchange.backward())
                with loop.clock.paused():
                    self._pending.losses += [float(array.sum(dtype=np.float64)) for array in _arrays(roots)]
            for parameter in self.inventory.trained().values() if loop.profiling else ():
                stack.callback(parameter.register_hook(lambda gradient: loop.clock.gradient_ready()).remove)
            with loop.clock.phase("backward"):
                yield

    @contextlib.contextmanager
    def update(self, optimizer: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        self._open()
        if getattr(optimizer, "_auxiliary_vars", {}).get("found_inf"):
            self._pending.losses.clear()  # a loss scaler has told the optimizer to sit this one out
            yield
            return
        clock, named = self._loop.clock, self.inventory.trained(optimizer)
        if self._pending.updated & named.keys():
            self._close()
        if self._loop.verifying:
            with clock.paused():
                self._before_update(optimizer, named)
        with clock.phase("update"):
            yield
        if self._loop.verifying:
            with clock.paused():
                self._pending.tensors |= _held(optimizer, named)
        self._pending.updated |= named.keys()
        if self._pending.updated >= self.inventory.trained().keys():
            self._close()

    def _before_update(self, optimizer: Any, named: layers.Parameters) -> None:
        gradients = layers.gradients(named)
        old = {Key(recipes.OLD + key.kind, key.name): array for key, array in _held(optimizer, named).items()}
        self._pending.tensors |= old | keyed("gradient", gradients) | self.exchange.take(named, gradients)
        if gradients and not comparable(named):
            self._remark("reduction", "the weights are in half precision")
        try:
            recipe = recipes.write(optimizer, self.inventory.arguments(optimizer), named)
            self._pending.recipes.append(copy.deepcopy(recipe))
        except UnsupportedError as error:
            self._remark("update", str(error))
        if mistake := self.exchange.mistake({name: named[name] for name in gradients}):
            self._remark("cause of reduction", mistake)
            self._remark("cause of replicas", mistake)

    def _open(self) -> None:
        """Step 0 waits for a backward pass, as a script may try its network out before it wraps it."""
        if self._taken == len(self._loop.steps):
            raise Enough
        if not self._begun:
            self._begun = True
            self._loop.begin(self._taken)

    def _close(self) -> None:
        step, self._pending = self._pending, Pending()
        # A script that calls no layer shows its data only through its gradients.
        own = [array for key, array in step.tensors.items() if key.kind == "own gradient"]
        if step.inputs or step.losses:
            self._inputs = digest(np.array(step.inputs)) if step.inputs else digest(*own)
        loss = sum(step.losses) if step.losses else None
        self._loop.end(Outcome(loss, step.tensors, description=step.recipes), [], inputs=self._inputs)
        self.exchange.next_step()
        self._taken, self._begun = self._taken + 1, False
        self._open()

    def _remark(self, check: str, text: str) -> None:
        self._loop.control.send(Remark(check, text))

    def tensors(self) -> Tensors:
        return self.inventory.tensors()

    def checkpoint(self) -> bytes:
        return b""

    def step(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("A script takes its own steps, from its own beginning.")

    restore = step


def _held(optimizer: Any, named: layers.Parameters) -> Tensors:
    return layers.values(named) | (layers.state(optimizer, named) if hasattr(optimizer, "_accumulators") else {})


def _arrays(nested: Any) -> Iterator[Array]:
    if isinstance(nested, paddle.Tensor):
        if nested.is_dense():
            yield (nested.astype("float32") if nested.dtype == paddle.bfloat16 else nested).numpy()
    elif isinstance(nested, np.ndarray) and nested.dtype != object:
        yield nested
    elif isinstance(nested, Mapping | list | tuple):
        for each in nested.values() if isinstance(nested, Mapping) else nested:
            yield from _arrays(each)
