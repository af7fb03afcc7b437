"""Static programs through `fleet.distributed_optimizer`, with gradients that cross the wire whole or as float16."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from suite.capture import borrowing, layers, scopes
from suite.capture.reporter import Reporter, StepResult
from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.programs.program import apart, scored
from suite.programs.strategies import rewrites
from suite.programs.strategies.static import STATIC, Static, feed, placeholders
from suite.schema.record import Setup
from suite.trace import nests
from suite.trace.arrays import Named
from suite.trace.kinds import LEARNING_RATE, Key, Kind
from suite.trace.mesh import Position
from suite.workloads import optimizer, plan, precision
from suite.workloads.base import Batch, fed, mean_loss
from suite.workloads.model import are_classes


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

    def setup(self) -> Setup:
        if self.fuse_all_reduce and (self.case.passes > 1 or self.case.world_size == 1):
            raise UnsupportedError("Fleet fuses no all-reduce on one rank, or under gradient merge.")
        shims = self.examine()
        if self.passes:
            with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
                network = self.model_workload().network()
                self.workload.optimizer_for(network).minimize(self._forward(network))
                rewrites.try_passes(self.passes)
        arithmetic = replace(STATIC.arithmetic, wire="fp16" if self.fp16_allreduce else None)
        return replace(STATIC, arithmetic=arithmetic, shims=("static_gloo", *shims))

    def run(self, reporter: Reporter) -> None:
        rank = dist.get_rank()
        self._build(reporter)
        self.attach(reporter, Position(rank, {"dp": rank}))
        for step in reporter.steps:
            batches = self.workload.shard(step, rank)
            self.begin(reporter, step)
            reporter.end(self._step(batches, reporter))
        if reporter.task.mode == "verified":
            test = self.workload.batch(self.workload.ids(0), test=True)
            reporter.evaluated(self._run(self._inference, test, list(self._fetched)))

    def _build(self, reporter: Reporter) -> None:
        network, initial = self.static_network()
        self.main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
        objective = self._forward(network)
        self._inference = self.main.clone(for_test=True)
        strategy = self._fleet_strategy()
        fleet.init(is_collective=True, strategy=strategy)
        with contextlib.ExitStack() as stack:
            self._copies = stack.enter_context(scopes.keeping_gradients()) if reporter.verifying else {}
            fleet.distributed_optimizer(self.wrap(self.inner), strategy).minimize(objective)
        for option in self.options() if reporter.task.mode == "verified" else ():
            reporter.control.send(rewrites.of_option(option, self._without(option), self.main))
            reporter.progress()
        for rewrite in rewrites.apply_passes(self.passes):
            reporter.control.send(rewrite)
        weights = {name: array for name, array in initial.items() if layers.kind(self.named[name]) is Kind.WEIGHT}
        scopes.preset(startup, self.named, initial | apart(weights, dist.get_rank()), self.device)
        self._executor = paddle.static.Executor(self.device)
        self._executor.run(startup)

    def wrap(self, inner: Any) -> Any:
        """The optimizer that fleet is given."""
        return inner

    def _forward(self, network: paddle.nn.Layer) -> Any:
        """Add the forward pass to the default program, and return what is minimised."""
        for stage in plan.stages(network, self.case.plan) if self.recompute else []:
            stage.register_forward_post_hook(lambda layer, inputs, output: self._checkpoints.append(output.name))
        batch = self.workload.batch([0])
        x, y = placeholders(batch)
        output = nests.call(network, x)
        self._fetched = {"prediction": output, "loss": self.model_workload().definition.loss(output, y)}
        if are_classes(batch.labels):
            self._fetched["accuracy"] = paddle.static.accuracy(output, y)
        return paddle.mean(self._fetched["loss"] * paddle.static.data("scale", [1], precision.dtype(self.case)))

    def _fleet_strategy(self) -> Any:
        strategy = fleet.DistributedStrategy()
        strategy.without_graph_optimization = True
        strategy.fuse_all_reduce_ops = self.fuse_all_reduce
        strategy.fp16_allreduce = self.fp16_allreduce
        if self.case.passes > 1:
            strategy.gradient_merge = True
            strategy.gradient_merge_configs = {"k_steps": self.case.passes, "avg": False}
        if self.recompute:
            strategy.recompute = True
            strategy.recompute_configs = {
                "checkpoints": list(dict.fromkeys(self._checkpoints))[1::2] or self._checkpoints
            }
        return strategy

    def options(self) -> list[str]:
        """Those that are meant to rewrite the program."""
        asked = {
            "fuse_all_reduce": self.fuse_all_reduce,
            "gradient_merge": self.case.passes > 1,
            "recompute": self.recompute,
        }
        return [option for option, on in asked.items() if on]

    def _without(self, option: str) -> Any:
        """The program that fleet builds when only this option is off. It is never run."""
        other, main = copy.copy(self), paddle.static.Program()
        other._checkpoints = []
        with (
            paddle.static.program_guard(main, paddle.static.Program()),
            Patches("a program that is not run") as patches,
        ):
            patches.set(fleet.meta_optimizers.common.CollectiveHelper, "_init_communicator", lambda *given: None)
            network = self.model_workload().network()
            for name, each in layers.parameters(network).items():
                each.stop_gradient, each.trainable = self.named[name].stop_gradient, self.named[name].trainable
            objective, inner = other._forward(network), self.workload.optimizer_for(network)
            strategy = other._fleet_strategy()
            setattr(strategy, "fuse_all_reduce_ops" if option == "fuse_all_reduce" else option, False)
            given = inner if option == "fp16_allreduce" else self.wrap(inner)
            fleet.distributed_optimizer(given, strategy).minimize(objective)
        return main

    def _step(self, batches: list[Batch], reporter: Reporter) -> StepResult:
        names, result = [name for name in self._fetched if name != "prediction"], StepResult()
        result.tensors.add(LEARNING_RATE, np.array(optimizer.learning_rate(self.inner)))
        # Under gradient merge, the program itself counts the runs and updates on the last.
        runs = [self._run(self.main, batch, names) for batch in batches]
        optimizer.advance(self.inner)
        with reporter.clock.paused(), borrowing.allowed():
            values = {name: [run[name].item() for run in runs] for name in names}
            scored(result, batches, values.pop("loss"), fed(batches) if reporter.verifying else "")
            result.metrics = {name: mean_loss(each, batches) for name, each in values.items()}
            for name, parameter in self.named.items():
                if parameter.name in self._copies:
                    result.tensors.add(Key(Kind.GRADIENT, name), scopes.read(self._copies[parameter.name]))
        return result

    def _run(self, program: Any, batch: Batch, names: list[str]) -> Named:
        given = feed(batch) | {"scale": np.full(1, batch.scale, precision.dtype(self.case))}
        fetched = self._executor.run(program, given, [self._fetched[name].name for name in names])
        return dict(zip(names, fetched, strict=True))


@dataclass
class Fp16AllReduce(StaticFleet):
    def setup(self) -> Setup:
        if self.case.precision == "fp64":
            raise UnsupportedError("FP16AllReduceOptimizer casts only float32 gradients, so fp64 would test nothing.")
        if self.case.passes > 1 or self.recompute:
            raise UnsupportedError("Gradient merge and recompute go round FP16AllReduceOptimizer, so no cast is made.")
        setup = super().setup()
        return replace(setup, arithmetic=replace(setup.arithmetic, wire="fp16"), shims=(*setup.shims, "gloo_fp16_sum"))

    def wrap(self, inner: Any) -> Any:
        return fleet.meta_optimizers.FP16AllReduceOptimizer(inner)

    def options(self) -> list[str]:
        return ["fp16_allreduce"] if self.case.world_size > 1 else []
