"""Static programs through `fleet.distributed_optimizer`, with the evidence that each option really rewrote them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet, passes

from suite.capture import layers, scopes
from suite.capture.reporter import Reporter
from suite.errors import UnsupportedError, UsageError, suggestion
from suite.patches import Patches
from suite.programs.program import apart
from suite.programs.strategies.static import STATIC, Static, feed, placeholders, take_step
from suite.schema.record import Rewrite, Setup
from suite.trace import nests
from suite.trace.arrays import Named
from suite.trace.kinds import Kind
from suite.trace.mesh import Position
from suite.workloads import plan, precision
from suite.workloads.base import Batch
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
                try_passes(self.passes)
        arithmetic = replace(STATIC.arithmetic, wire="fp16" if self.fp16_allreduce else None)
        return replace(STATIC, arithmetic=arithmetic, shims=("static_gloo", *shims))

    def run(self, reporter: Reporter) -> None:
        rank = dist.get_rank()
        self._build(reporter)
        self.attach(reporter, Position(rank, {"dp": rank}))
        scores = [name for name in self._fetched if name != "prediction"]
        for step in reporter.steps:
            batches = self.workload.shard(step, rank)
            self.begin(reporter, step)
            take_step(reporter, self.inner, batches, lambda batch: self._run(self.main, batch, scores), self._gradients)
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
            reporter.control.send(rewrite_by(option, self._without(option), self.main))
            reporter.progress()
        for rewrite in apply_passes(self.passes):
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

    def _gradients(self) -> Named:
        kept = {name: each for name, each in self.named.items() if each.name in self._copies}
        return {name: scopes.read(self._copies[each.name]) for name, each in kept.items()}

    def _run(self, program: Any, batch: Batch, names: list[str]) -> Named:
        given = feed(batch) | {"scale": np.full(1, batch.scale, precision.dtype(self.case))}
        fetched = self._executor.run(program, given, [self._fetched[name].name for name in names])
        return dict(zip(names, fetched, strict=True))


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


ALL_REDUCE = "all_reduce", "c_allreduce_sum", "all_gather"
UPSTREAM_PASSES = "fuse_all_reduce", "fuse_elewise_add_act", "build_cinn"


def _reductions(program: Any) -> list[Any]:
    return [op for op in scopes.operators(program) if op.type in ALL_REDUCE]


def _repeated(program: Any) -> int:
    return sum(any(".subprog_" in name for name in op.output_arg_names) for op in scopes.operators(program))


def _conditional(program: Any) -> int:
    return sum(op.type == "conditional_block" for op in scopes.operators(program))


def _in_float16(program: Any) -> int:
    types = [op.block._var_recursive(op.input_arg_names[0]).dtype for op in _reductions(program)]
    return types.count(paddle.base.core.VarDesc.VarType.FP16)


COUNTED: dict[str, tuple[str, Callable[[Any], int]]] = {
    "fuse_all_reduce": ("all-reduce operators", lambda program: len(_reductions(program))),
    "gradient_merge": ("conditional blocks", _conditional),
    "recompute": ("repeated forward operators", _repeated),
    "fp16_allreduce": ("float16 exchanges", _in_float16),
}
"""By option, what it adds to a program or takes away."""


def rewrite_by(option: str, without: Any, within: Any) -> Rewrite:
    """From the program as it is built without the option, and with it."""
    what, count = COUNTED[option]
    return Rewrite(option, what, count(without), count(within))


def apply_passes(names: list[str]) -> Iterator[Rewrite]:
    """To the default programs."""
    main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    for name in names:
        before = len(scopes.operators(main))
        passes.new_pass(name).apply([main], [startup], passes.PassContext())
        yield Rewrite(name, "operators", before, len(scopes.operators(main)))


def try_passes(names: list[str]) -> None:
    """Refuse a pass that this build lacks, or that would leave the default program as it is."""
    known = {*passes.pass_base.PassBase._REGISTERED_PASSES, *UPSTREAM_PASSES}
    for name in names:
        if name not in known:
            raise UsageError(f"strategy.passes names {name}, which is no pass.{suggestion(str(name), known)}")
        if name == "fuse_all_reduce":
            raise UnsupportedError(
                "That pass needs NCCL's operators. strategy.fuse_all_reduce=true is fleet's own fusion."
            )
        try:
            rewrite = next(apply_passes([name]))
        except Exception as error:
            cause = " ".join(str(error).split())[:160]
            raise UnsupportedError(f"Paddle {paddle.__version__} cannot apply the pass {name}: {cause}") from None
        if rewrite.within == rewrite.without:
            raise UnsupportedError(f"The pass {name} finds nothing to rewrite in this model.")
