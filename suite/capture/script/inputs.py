"""Writes down what a copy of the script will need to take each step again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.capture import layers
from suite.capture.holdings import Holdings
from suite.capture.inventory import Inventory
from suite.capture.reporter import Reporter, StepResult
from suite.capture.script import generators
from suite.capture.script.epochs import counters
from suite.capture.script.evaluations import EvaluationWatch, trains
from suite.capture.script.loaders import Loaders
from suite.capture.script.observations import Observations, arrays, output_hook
from suite.capture.script.outlets import Outlets
from suite.capture.script.sources import SourceRecorder
from suite.capture.taps import Taps
from suite.trace import nests
from suite.trace.arrays import summarised
from suite.trace.kinds import Key, Kind
from suite.trace.steps import ForwardPass, Local, ScriptStep

PRECISIONS = {"float16": "fp16", "bfloat16": "bf16"}


class StepInputs:
    def __init__(self, reporter: Reporter, inventory: Inventory, holdings: Holdings) -> None:
        self._reporter, self._inventory, self._holdings = reporter, inventory, holdings
        self.loaders = Loaders(reporter.clock, reporter.task.setup.reference.collates_alike)
        self._sources = SourceRecorder(reporter.clock)
        self.observations = Observations(reporter.clock, reporter.rank)
        self.evaluations = EvaluationWatch(inventory, self._read_evaluated, self._sources.note_result)
        self.outlets = Outlets(self.observations, self.evaluations)
        self._precision: str | None = None
        self._has_trained = False
        self._next_step()

    def _next_step(self) -> None:
        self.step, self.start, self._evaluated, self._rows = ScriptStep(), Local(), Local(), 0

    def install(self, taps: Taps, at_first_batch: Callable[[], object]) -> None:
        self.loaders.install(taps, at_first_batch)
        self._sources.install(taps)
        self.evaluations.install(taps)
        taps.precede(paddle.amp, "auto_cast", self._autocast)

    def _autocast(self, enable: bool = True, *given: Any, dtype: str = "float16", **options: Any) -> None:
        if enable and self._reporter.case.device != "cpu" and not self._reporter.task.setup.arithmetic.widened:
            self._precision = PRECISIONS.get(given[3] if len(given) > 3 else dtype, self._precision)

    @contextlib.contextmanager
    def forward(self, layer: nn.Layer, inputs: Any) -> Iterator[None]:
        with self._reporter.clock.paused():
            self.outlets.tap_loggers()
            # Before its first backward pass a script may only be trying its network out, to wrap or load it after.
            if paddle.is_grad_enabled() and not (self.start.arrays and self._has_trained):
                self._read_start()
            if trains(layer):
                given = list(arrays(inputs))
                self._rows += len(np.atleast_1d(given[0])) if given else 0
                self.step.samples = self.step.samples or self._rows
                self.step.forwards.append(ForwardPass(generators.save(), given if self.loaders.fresh else None))
            self.loaders.forward(trains(layer))
        with contextlib.ExitStack() as hooks:
            with self._reporter.clock.paused():
                hooks.enter_context(self.evaluations.forward(layer, inputs))
            if not layer.training:
                hooks.enter_context(self.observations.evaluating(layer))
            elif trains(layer) and len(self.step.forwards) == 1:
                hooks.enter_context(output_hook(layer, self._keep_first))
            yield

    def _keep_first(self, output: Any) -> None:
        tensor = next((leaf for leaf in nests.leaves(output) if isinstance(leaf, paddle.Tensor)), None)
        if tensor is not None and tensor.is_dense() and tensor.ndim > 1 and tensor.shape[0]:
            with self._reporter.clock.paused():
                self.step.first_output = layers.array(tensor.detach()[0])

    def _read_start(self) -> None:
        """Every tensor that the forward pass may use, a teacher's included."""
        reporter, owned = self._reporter, self._inventory.tensors()
        observed = summarised(max(reporter.step, 0), reporter.case.verified_steps - 1)
        with reporter.depositing(kept=lambda key: observed and key.name not in owned) as deposits:
            held, self.start = self._holdings.values(self._inventory.everything(), into=deposits), Local()
        for key, array in held.arrays.items():
            self.start.add(Key(Kind.START, key.name), array, held.placements.get(key, ()))

    def _read_evaluated(self, number: int) -> None:
        if self._reporter.case.verify.evaluation and self._reporter.step < self._reporter.case.verified_steps:
            with self._reporter.depositing() as deposits:
                held = self._holdings.values(self._inventory.everything(), into=deposits)
            for key, array in held.arrays.items():
                self._evaluated.add(Key(Kind.EVALUATED, key.name, str(number)), array, held.placements.get(key, ()))

    def backward(self, unexchanged: bool) -> None:
        self.evaluations.backward()
        self._has_trained = True
        self.loaders.backward()
        self.step.unexchanged.append(unexchanged)
        self.step.counters = counters() if self._reporter.task.setup.shortening else {}

    def close(self, result: StepResult, collective: str) -> None:
        """Add the step's inputs to its result."""
        step, reporter, trained = self.step, self._reporter, self._inventory.trained()
        self._add_inputs(step)
        step.collective, step.synchronised = collective, frozenset(reporter.shared_buffers)
        halves = (PRECISIONS[layers.dtype_name(p)] for p in trained.values() if p.dtype in layers.HALF)
        step.precision = next(halves, self._precision)
        step.obstacle = step.obstacle or self.loaders.obstacle
        if summarised(reporter.step, reporter.case.verified_steps - 1):
            owned = self._inventory.tensors()
            for key, array in self.start.arrays.items():
                if key.name not in owned:
                    self.observations.add(f"extra {key.name}", array)
        step.observed = self.observations.take_step()
        result.script, result.beside = step, self.start | self._evaluated
        self._add_samples(result)
        self._next_step()

    def _add_inputs(self, step: ScriptStep) -> None:
        self.outlets.flush()
        step.evaluated = self.evaluations.take_step()
        step.evaluated.sites = self._sources.evaluations_own(bool(step.evaluated.numbers))
        step.loaders, step.batches = list(self.loaders.names.in_order), self.loaders.take_step()
        step.intakes = self._sources.take_step()

    def conclusion(self) -> StepResult:
        """What the script has done since its last step. A copy starts from the weights that were evaluated first."""
        step, start = ScriptStep(observed=self.observations.take_step()), Local()
        self._add_inputs(step)
        for key, array in self._evaluated.arrays.items():
            if key.slot == "0":
                start.add(Key(Kind.START, key.name), array, self._evaluated.placements.get(key, ()))
        return StepResult(script=replace(step, intakes={}), beside=start | self._evaluated)

    def _add_samples(self, result: StepResult) -> None:
        batches = [batch for taken in self.step.batches.values() for batch in taken if batch]
        if batches and all(batch.indices is not None and batch.data_set for batch in batches):
            samples = tuple(index for batch in batches for index in batch.indices or ())
            self.step.takes_share = self._rows < len(samples)
            if not self.step.takes_share:
                result.samples, result.data_set = samples, " ".join(dict.fromkeys(b.data_set for b in batches))
