"""What the eager strategies share: the training loop, its loader, its loss and its checkpoints."""

from __future__ import annotations

import contextlib
import functools
import io
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import paddle
from paddle import nn
from paddle.distributed import fleet

from suite.capture import groups, layers, taps
from suite.capture.reporter import Reporter
from suite.capture.watch import Watch
from suite.devices import local
from suite.devices.survey import PADDLE_2
from suite.errors import UnsupportedError
from suite.programs.program import Strategy, apart, scored
from suite.programs.strategies.resharding import Resharded
from suite.schema.record import Effect, Method, Note, Setup
from suite.trace.kinds import Kind
from suite.workloads import plan, precision
from suite.workloads.base import Batch, fed
from suite.workloads.network import EagerWorkload
from suite.workloads.optimizer import advance

ONE_RANK = "There is nothing to split over one rank. strategy=single runs the model whole."


@dataclass
class Eager(Strategy):
    workload: EagerWorkload
    reshards: ClassVar[bool] = True

    def inspect(self) -> Setup:
        setup = super().inspect()
        if self.case.verify.resume_world_size:
            setup = replace(setup, shims=(*setup.shims, "checkpoint_place"))
        return replace(setup, shims=(*setup.shims, "scaler_overflow")) if self.case.precision == "fp16" else setup

    def setup(self) -> Setup:
        if why := local.lacks_half_precision(self.case):
            raise UnsupportedError(why)
        if self.case.master_weights:
            self.model_workload()  # a user's file makes its own optimizer
        network, _ = self.workload.seeded()
        if self.case.recompute and not self._recomputed(network):
            raise UnsupportedError("The model has no stage to recompute: each has buffers, or no weights.")
        if not self.case.recompute:
            return Setup()
        return Setup(Method(dropout=self._restores_generator, draws="recorded"))

    @property
    def _restores_generator(self) -> bool:
        """For a recomputed pass. Paddle 2 refuses to on CPU."""
        return self.case.device != "cpu" or not PADDLE_2

    def unseeded(self, method: Method) -> Method:
        return replace(method, draws="recorded")

    def reseed(self, batch: Batch) -> None:
        """What is drawn then depends on the batch alone, and so is the same after a resume."""
        self.workload.reseed(batch)

    def run(self, reporter: Reporter) -> None:
        self.watch = Watch(reporter)
        self.losses: list[paddle.Tensor] = []
        """Of the open step's forward passes."""
        self._taps = self.watch.install() if reporter.profiling else taps.Taps()
        self.train()

    @abstractmethod
    def train(self) -> None:
        """Build and distribute the model, and `fit` it."""

    def fit(self, named: layers.Parameters, model: nn.Layer, optimizer: Any, scaler: Any) -> None:
        """The training loop. `named` is what this rank holds, as the whole model names it."""
        for batches in self.loader(named, model, optimizer, scaler):
            self.accumulate(model, optimizer, scaler, batches)
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            advance(taps.unwrapped(optimizer))

    def accumulate(self, model: nn.Layer, optimizer: Any, scaler: Any, batches: list[Batch]) -> None:
        """Of Paddle's wrappers, only `DataParallel` has to be told to exchange gradients in the last pass alone."""
        for batch in batches:
            early = isinstance(model, paddle.DataParallel) and batch is not batches[-1]
            with model.no_sync() if early else contextlib.nullcontext():
                scaler.scale(self.loss(model, optimizer, batch)).backward()

    def build(self) -> tuple[nn.Layer, Any]:
        """The network with its seeded weights, and its optimizer."""
        network, optimizer = self.workload.seeded()
        options = {"use_reentrant": False, "preserve_rng_state": self._restores_generator}
        for layer in self._recomputed(network) if self.case.recompute else []:
            layer.forward = functools.partial(fleet.utils.recompute, layer.forward, **options)
        return network, optimizer

    def _recomputed(self, network: nn.Layer) -> list[nn.Layer]:
        """A stage with buffers is left out: its second pass would move batch norm's statistics twice."""
        stages = plan.stages(network, self.case.plan)
        return [s for s in stages if {layers.kind(p) for p in layers.parameters(s).values()} == {Kind.WEIGHT}]

    def scaler(self) -> Any:
        return precision.scaler(self.case)

    def checkpointed(self, model: nn.Layer, optimizer: Any, scaler: Any) -> Checkpointed:
        return Checkpointed(model, optimizer, scaler)

    def loader(self, named: layers.Parameters, model: nn.Layer, optimizer: Any, scaler: Any) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step."""
        watch, reporter = self.watch, self.watch.reporter
        resized = self.case.verify.resume_world_size
        saved = Resharded(watch, named, optimizer, scaler) if resized else self.checkpointed(model, optimizer, scaler)
        watch.inventory.state_names(named)
        if reporter.task.checkpoint is not None:
            saved.load(reporter.task.checkpoint)
        shard = groups.position().shard
        watch.draws.take()  # those that built the model
        for step in reporter.steps:
            batches, self.losses = self.workload.shard(step, shard), []
            inputs = fed(batches) if watch.verifying else ""
            reporter.offer_checkpoint(step, saved.save)
            watch.begin(step)
            yield batches
            scored(watch.result, batches, [loss.item() for loss in self.losses], inputs)
            self._note_collective()
            watch.end()

    def _note_collective(self) -> None:
        reporter, call = self.watch.reporter, self.watch.collective
        if call and reporter.task.setup.reference.mode == "per_shard" and self.case.mesh.shards > 1:
            why = (
                f"the model calls {call}, which a per-shard reference cannot repeat: set verify.reference=global_batch"
            )
            reporter.note(Note(Effect.UNVERIFIED, why, ("loss", "gradients", "buffers")))

    def forward(self, model: nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        return self.workload.loss(model, optimizer, batch)

    def loss(self, model: nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        """One forward pass, weighted so that the ranks' mean gradient is that of the global batch."""
        if self.watch.reporter.verifying:
            self.reseed(batch)
        with self._taps.inside("forward"), self.watch.forward(model, batch.inputs):
            loss = self.forward(model, optimizer, batch)
        self.losses.append(loss.detach())
        return loss if batch.scale == 1 else loss * batch.scale


@dataclass(frozen=True)
class Checkpointed:
    model: nn.Layer
    optimizer: Any
    scaler: Any

    def save(self) -> bytes:
        saved = io.BytesIO()
        paddle.save({name: part.state_dict() for name, part in vars(self).items()}, saved)
        return saved.getvalue()

    def load(self, checkpoint: bytes) -> None:
        saved = paddle.load(io.BytesIO(checkpoint))
        self.model.set_state_dict(saved["model"])
        self.optimizer.set_state_dict(saved["optimizer"])
        if saved["scaler"]:  # one that is switched off saves nothing, and refuses to load that
            self.scaler.load_state_dict(saved["scaler"])


def kept_in(part: nn.Layer, whole: layers.Parameters) -> layers.Parameters:
    """Those of the whole model's tensors that this rank's part of it has."""
    held = set(map(id, layers.parameters(part).values()))
    return {name: each for name, each in whole.items() if id(each) in held}


def start_apart(named: layers.Parameters, distance: int) -> None:
    if distance:
        weights = {key.name: array for key, array in layers.values(named).items() if key.kind is Kind.WEIGHT}
        layers.assign(named, apart(weights, distance))
