"""Watches a script, which says nothing of its steps, its loss or its data: all that is read off its calls."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.capture import groups, layers, recipes, taps
from suite.capture.deposits import content
from suite.capture.holdings import Pairs
from suite.capture.inventory import Inventory, is_wrapper
from suite.capture.reporter import Reporter
from suite.capture.script.exchange import Exchange, comparable
from suite.capture.script.habits import HabitWatch
from suite.capture.script.inputs import StepInputs
from suite.capture.script.observations import arrays
from suite.capture.script.omissions import Omissions
from suite.capture.script.process_meshes import ProcessMeshes
from suite.capture.watch import Watch
from suite.errors import UnsupportedError
from suite.schema.record import Effect, Note
from suite.trace import nests
from suite.trace.digests import digest
from suite.trace.kinds import Kind
from suite.trace.steps import ScriptStep

TRAINING = "forward", "backward", "update"


class Cutter:
    """A step ends once every trained weight has been updated, or else at the first forward pass after an update."""

    def __init__(self, inventory: Inventory, close: Callable[[], None]) -> None:
        self._inventory, self._close = inventory, close
        self._updated: set[str] = set()

    def close_if_updated(self) -> None:
        if self._updated:
            self._updated = set()
            self._close()

    @contextlib.contextmanager
    def update(self, optimizer: Any) -> Iterator[None]:
        names = self._inventory.trained(optimizer).keys()
        if self._updated & names:
            self.close_if_updated()
        yield
        last, self._updated = self.is_last(optimizer), self._updated | names
        if last:
            self.close_if_updated()

    def is_last(self, optimizer: Any) -> bool:
        """Whether the step ends with this optimizer's update."""
        return self._updated | self._inventory.trained(optimizer).keys() >= self._inventory.trained().keys()


class Losses:
    """A script's loss is the sum of what it calls `backward` on, before a scaler multiplies it."""

    def __init__(self) -> None:
        self.unscaled: paddle.Tensor | None = None
        self.values: list[float] = []

    def backward(self, roots: Any) -> None:
        roots, self.unscaled = roots if self.unscaled is None else self.unscaled, None
        if isinstance(roots, paddle.Tensor) and roots.is_dist() and roots._is_initialized():
            roots = groups.local(roots)[0]
        found = [layers.array(roots)] if layers.is_readable(roots) else arrays(roots)
        self.values += [float(array.sum(dtype=np.float64) if array.ndim else array) for array in found]

    def take(self) -> float | None:
        values, self.values = self.values, []
        return sum(values) if values else None


class ScriptWatch(Watch):
    """Each step begins as the one before it ends, so that its time includes loading its data."""

    def __init__(self, reporter: Reporter, finished: Callable[[], None]) -> None:
        """`finished` is called once the last step has been reported."""
        super().__init__(reporter)
        self.taken = 0
        reporter.streams_start = False  # stages reach their first backward pass one after another, and must not wait
        self.cutter = Cutter(self.inventory, self._close)
        self.step_inputs = StepInputs(reporter, self.inventory, self.holdings)
        self._exchange, self._meshes = Exchange(self.inventory, self.clock, reporter.examine), ProcessMeshes()
        self._finished, self._begun, self._losses = finished, False, Losses()
        self._omissions = Omissions(reporter)
        self.habits = HabitWatch(self.clock, lambda: self.taken, self.inventory, self.holdings)
        self._inputs: list[str] = []
        self._last_inputs = self._crossing = ""
        self._updating, self._latest_optimizers = list[Any](), list[Any]()
        """Kept alive, so that what the last step left can be read once the script has ended."""

    def install(self, listener: taps.TapListener | None = None) -> taps.Taps:
        if self.verifying:
            self.habits.install(self.step_inputs.loaders)
        installed, exchange = super().install(listener), self._exchange
        self._meshes.install(installed.patches)
        if self.verifying:
            self.step_inputs.outlets.install(self.lasting, installed)
            self.step_inputs.install(installed, self.draws.take)  # what is drawn before the first batch is only set-up
            installed.precede(paddle.DataParallel, "forward", self._wrapper_called)
            self._omissions.install(installed)
            installed.precede(paddle.distributed, "all_reduce", lambda tensor, *_, **__: exchange.by_hand(tensor))
            installed.precede(paddle.amp.AmpScaler, "_unscale", lambda *_, **__: exchange.settle())
            for name in "clip_grad_norm_", "clip_grad_value_":
                installed.precede(nn.utils, name, lambda *_, **__: exchange.clipping())
        if self.reporter.ticker and self.reporter.case.to_end:
            self.lasting.precede(paddle.Tensor, "set_value", self._overwriting)
            self.lasting.precede(paddle.Tensor, "copy_", self._overwriting)
        return installed

    def _overwriting(self, tensor: paddle.Tensor, *arguments: Any, **options: Any) -> None:
        if self.reporter.ticker and self.inventory.name_of(tensor) and not self.lasting.is_in(*TRAINING):
            self.reporter.ticker.keep()

    def _wrapper_called(self, wrapper: paddle.DataParallel, *arguments: Any, **options: Any) -> None:
        self._exchange.passed_through(wrapper)
        self._omissions.wrapper_called(wrapper)

    def _called(self, collective: str) -> None:
        super()._called(collective)
        self._omissions.collective()
        self._crossing = self._crossing or collective

    @property
    def replicates_whole(self) -> bool:
        """Whether every rank holds and updates the whole model, with gradients that it exchanges in plain sight."""
        wrappers = [each for each in self.inventory.layers() if is_wrapper(each)]
        plain = all(isinstance(each, paddle.DataParallel) for each in wrappers)
        return plain and not self._meshes.in_use and groups.mesh().axes.keys() <= {"dp"}

    @contextlib.contextmanager
    def forward(self, layer: Any, inputs: Any) -> Iterator[None]:
        self._omissions.forward()
        if paddle.is_grad_enabled():
            self.cutter.close_if_updated()
        if self.verifying and paddle.is_grad_enabled():
            with self.clock.paused():
                given = list(arrays([layers.own_part(leaf) for leaf in nests.leaves(inputs)]))
                self._inputs += [digest(*given)] if given else []
        accounted = self.step_inputs.forward(layer, inputs) if self.verifying else contextlib.nullcontext()
        with accounted, super().forward(layer, inputs):
            yield

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        self._losses.unscaled = loss if self.reporter.verifying else None
        super().scaled(scaler, loss)

    @contextlib.contextmanager
    def backward(self, roots: Any, seeded: bool) -> Iterator[None]:
        self._open()
        with self.clock.paused() if self.verifying else taps.NOTHING:
            self.read_loss(roots, seeded)
        with contextlib.ExitStack() as stack:
            if self.verifying:
                with self.clock.paused():
                    whole = self.replicates_whole
                    self.step_inputs.step.crossing = self._crossing
                    self.step_inputs.backward(whole and not self._exchange.is_synchronising)
                if whole:
                    self._omissions.backward()
                    stack.enter_context(self._exchange.backward())
            with super().backward(roots, seeded):
                yield

    @contextlib.contextmanager
    def update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        self._open()
        self._omissions.updated()
        with self.cutter.update(optimizer), self.habits.update(optimizer):
            self._hold(optimizer, old=True)
            passes = len(self.step_inputs.step.unexchanged)
            with super().update(optimizer, scaler):
                yield
            if len(self.step_inputs.step.unexchanged) > passes:
                self.step_inputs.step.obstacle = f"{type(optimizer).__name__} takes its own backward passes"
            if self.verifying and self.cutter.is_last(optimizer):  # the step's report reads them where they lie
                self.result.foreseeable = self.step_inputs.step.all_written
            else:
                self._hold(optimizer, old=False)

    def read_loss(self, roots: Any, seeded: bool) -> None:
        if self.reporter.verifying and not (seeded and groups.mesh()["pp"] > 1):
            self._losses.backward(roots)

    def late_forward(self, layer: nn.Layer) -> taps.Scope:
        """With `read_loss` and `late_update`, all that is done for a long run once its detailed steps are over."""
        if paddle.is_grad_enabled():
            self.cutter.close_if_updated()
        self.reporter.progress()
        if layer.training:
            return taps.NOTHING
        self.step_inputs.outlets.tap_loggers()
        return self.step_inputs.observations.evaluating(layer)

    @contextlib.contextmanager
    def late_update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        """The only optimizer's update ends the step, so the weights need not be gone through."""
        alone = len(self.inventory.optimizers) == 1 and optimizer in self.inventory.optimizers
        with taps.NOTHING if alone else self.cutter.update(optimizer):
            self._updating.append(optimizer)
            self._read_rate(optimizer)
            yield
            self._read_overflow(scaler)
        if alone:
            self._close()

    def _hold(self, optimizer: Any, old: bool) -> None:
        """On either side of the update, since a script may change weights between its updates."""
        if self.verifying:
            with self.clock.paused(), self.reporter.depositing() as deposits:
                self.holdings.values(self.inventory.trained(optimizer), old, deposits)
                self.result.tensors |= self.holdings.state(optimizer, old, deposits)

    def rate_name(self, optimizer: Any) -> str | None:
        return self.inventory.optimizer_name(optimizer)

    @contextlib.contextmanager
    def receive(self, optimizer: Any, pairs: Pairs) -> Iterator[None]:
        with super().receive(optimizer, pairs):
            if self.verifying:
                with self.clock.paused():
                    self._note_schedule(optimizer)
                    self._write_down(optimizer, self.inventory.trained(optimizer))
            yield

    def _note_schedule(self, optimizer: Any) -> None:
        if (name := self.rate_name(optimizer)) and hasattr(optimizer._learning_rate, "last_epoch"):
            self.step_inputs.step.schedules[name] = optimizer._learning_rate.last_epoch

    def _write_down(self, optimizer: Any, named: layers.Parameters) -> None:
        """What lets the exchange and the update be repeated without the script."""
        step = self.step_inputs.step
        if not self.replicates_whole:
            step.all_written = False
            why = "the ranks do not each exchange and update the whole model's own gradients"
            self.reporter.note(Note(Effect.NOT_APPLICABLE, why, ("reduction",)))
            return
        if named.keys() <= self._exchange.taken:  # an optimizer receives its groups one by one
            return
        gradients = layers.held_gradients(named)
        self.result.tensors |= self._exchange.take(named)
        if gradients and not comparable(named):
            self.reporter.note(Note(Effect.NOT_APPLICABLE, "the weights are in half precision", ("reduction",)))
        try:
            step.recipes.append(copy.deepcopy(recipes.write(optimizer, self.inventory.arguments(optimizer), named)))
        except UnsupportedError:  # its copy takes the step
            step.all_written = False
        if mistake := self._exchange.mistake({name: named[name] for name in gradients}):
            self.reporter.note(Note(Effect.REMARK, mistake, ("reduction", "gradients", "replicas")))

    def _open(self) -> None:
        """Step 0 waits for a backward pass, as a script may try its network out before it wraps it."""
        if not self._begun and self.taken < len(self.reporter.steps):
            self._begun = True
            if not self.taken:
                self._meshes.settle(self.inventory.trained())
            if self.verifying:
                self._check_world()
                self.inventory.trained()
                shared = [each for norm in self.inventory.layers(nn.SyncBatchNorm) for each in norm.parameters()]
                self.reporter.shared_buffers = set(filter(None, map(self.inventory.name_of, shared)))
            self.begin(self.taken)

    def _check_world(self) -> None:
        if (believed := groups.mesh().size) != (started := self.reporter.case.world_size):
            why = f"{started} ranks were started, and the script's Paddle takes there to be {believed}"
            self.reporter.note(Note(Effect.UNVERIFIED, why, ("completion",)))

    def _close(self) -> None:
        if self.verifying:
            with self.clock.paused():
                self._complete()
        elif self.reporter.late:
            self.result.loss = self._losses.take()
            self.result.script = ScriptStep(observed=self.step_inputs.observations.take_step())
            self._latest_optimizers, self._updating = self._updating, []
        self.end()
        if not self.verifying:
            self.habits.lift()
        self.taken, self._begun = self.taken + 1, False
        if self.taken == len(self.reporter.steps):
            self._finished()
        self._open()

    def _complete(self) -> None:
        result, tensors = self.result, self.result.tensors.arrays
        result.loss, inputs, self._inputs = self._losses.take(), self._inputs, []
        # A script that calls no layer shows its data only through its gradients.
        own = [content(array) for key, array in tensors.items() if key.kind is Kind.OWN_GRADIENT]
        if inputs or result.loss is not None:
            self._last_inputs = digest(np.array(inputs)) if inputs else digest(*own)
        result.inputs = self._last_inputs
        if result.overflow:
            self.step_inputs.step.recipes.clear()
            for key in [key for key in tensors if key.kind in (Kind.OWN_GRADIENT, Kind.REDUCED_GRADIENT)]:
                del tensors[key]
        self.step_inputs.close(result, self.collective or ("dtensor_from_local" if self._meshes.in_use else ""))
        self._exchange.next_step()
