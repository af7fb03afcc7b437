"""Static programs through `fleet.distributed_optimizer`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from suite.errors import UnsupportedError
from suite.record import Place, Promise
from suite.strategies import rewrites
from suite.strategies.static import Static
from suite.training import layers, optimizer, precision, programs
from suite.training.loop import Loop
from suite.training.problem import Batch, mean_loss
from suite.training.strategy import Outcome
from suite.training.tensors import LEARNING_RATE, Key, Named
from suite.training.workloads import are_classes


@dataclass
class StaticFleet(Static):
    fuse_all_reduce: bool = False
    gradient_merge: bool = False
    recompute: bool = False
    passes: list[str] = field(default_factory=list)
    fp16_allreduce: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.recompute = self.recompute or self.case.recompute
        self._fetched: dict[str, Any] = {}
        self._checkpoints: list[str] = []

    def promise(self) -> Promise:
        if self.fuse_all_reduce and (self.case.pieces > 1 or self.case.world_size == 1):
            raise UnsupportedError("Fleet fuses no all-reduce on one rank, or under gradient merge.")
        shims = self.examine()
        if self.passes:
            with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
                network = self.workload_problem().network()
                self.problem.optimizer_for(network).minimize(self._forward(network))
                rewrites.try_passes(self.passes)
        wire = "fp16" if self.fp16_allreduce else None
        return Promise(float32_scalars=True, dropout=False, evaluates=True, wire=wire, shims=("static_gloo", *shims))

    def start(self, loop: Loop) -> None:
        self.place = Place(dp=dist.get_rank())
        network, initial = self.static_network()
        self.main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
        objective = self._forward(network)
        self._inference = self.main.clone(for_test=True)
        strategy = self._fleet_strategy()
        fleet.init(is_collective=True, strategy=strategy)
        with contextlib.ExitStack() as stack:
            self._copies = stack.enter_context(programs.keeping_gradients()) if loop.verifying else {}
            fleet.distributed_optimizer(self.wrap(self.inner), strategy).minimize(objective)
        for rewrite in [*self.rewrites(), *rewrites.apply_passes(self.passes)]:
            loop.control.send(rewrite)
        weights = {name: array for name, array in initial.items() if layers.kind(self.named[name]) == "weight"}
        programs.preset(startup, self.named, initial | self.apart(weights, self.place.dp), self.device)
        self._executor = paddle.static.Executor(self.device)
        self._executor.run(startup)

    def wrap(self, inner: Any) -> Any:
        """The optimizer that fleet is given."""
        return inner

    def _forward(self, network: paddle.nn.Layer) -> Any:
        """Add the forward pass to the default program, and return what is minimised."""
        for stage in layers.stages(network, self.case.plan) if self.recompute else []:
            stage.register_forward_post_hook(lambda layer, inputs, output: self._checkpoints.append(output.name))
        batch = self.problem.batch([0])
        x, y = self.placeholders(batch, None)
        output = network(x)
        self._fetched = {"prediction": output, "loss": self.workload_problem().workload.loss(output, y)}
        if are_classes(batch.labels):
            self._fetched["accuracy"] = paddle.static.accuracy(output, y)
        return paddle.mean(self._fetched["loss"] * paddle.static.data("scale", [1], precision.dtype(self.case)))

    def _fleet_strategy(self) -> Any:
        strategy = fleet.DistributedStrategy()
        strategy.without_graph_optimization = True
        strategy.fuse_all_reduce_ops = self.fuse_all_reduce
        strategy.fp16_allreduce = self.fp16_allreduce
        if self.case.pieces > 1:
            strategy.gradient_merge = True
            strategy.gradient_merge_configs = {"k_steps": self.case.pieces, "avg": False}
        if self.recompute:
            strategy.recompute = True
            strategy.recompute_configs = {
                "checkpoints": list(dict.fromkeys(self._checkpoints))[1::2] or self._checkpoints
            }
        return strategy

    def rewrites(self) -> list[rewrites.Rewrite]:
        weights = sum(layers.kind(parameter) == "weight" for parameter in self.named.values())
        asked = {
            "fuse_all_reduce": self.fuse_all_reduce,
            "gradient_merge": self.case.pieces > 1,
            "recompute": self.recompute,
        }
        return [rewrites.of_option(option, self.main, weights) for option, on in asked.items() if on]

    def step(self, batches: list[Batch], loop: Loop) -> Outcome:
        names = [name for name in self._fetched if name != "prediction"]
        outcome = Outcome(None, {LEARNING_RATE: np.array(optimizer.learning_rate(self.inner))})
        # Under gradient merge, the program itself counts the runs and updates on the last.
        results = [self._run(self.main, batch, names) for batch in batches]
        optimizer.advance(self.inner)
        means = {name: mean_loss([result[name].item() for result in results], batches) for name in names}
        outcome.loss, outcome.metrics = means.pop("loss"), means
        with loop.clock.paused():
            given = {name: self._copies[p.name] for name, p in self.named.items() if p.name in self._copies}
            outcome.tensors |= {Key("gradient", name): programs.read(copy) for name, copy in given.items()}
        return outcome

    def _run(self, program: Any, batch: Batch, names: list[str]) -> Named:
        feed = {
            "input": batch.inputs,
            "label": batch.labels,
            "scale": np.full(1, batch.scale, precision.dtype(self.case)),
        }
        fetched = self._executor.run(program, feed, [self._fetched[name].name for name in names])
        return dict(zip(names, fetched, strict=True))

    def evaluate(self, loop: Loop) -> Named:
        return self._run(self._inference, self.problem.batch(self.problem.ids(0), test=True), list(self._fetched))
